"""The quantizers, bit for bit against float64, and linear on top of them."""

import math

import pytest
import torch

import bimetal
from bimetal.ops.quantize.zero_point import quantize_with_zero_point
from tests.support import FNUZ, FP8, assert_gemm, assert_same_bits, embedded, random_scale, saturate

LARGEST = {torch.int8: 127, FP8: 448, FNUZ: 240}
GRANULARITIES = ["tensor", "token", "group", "block"]


def divided(x, y):
    """Rounding a float64 quotient again gives the correctly rounded float32 one."""
    return (x.double() / torch.as_tensor(y).double()).float()


def expected(x, kind, granularity, scale=None):
    x = x.cpu().float()
    rows, cols = x.shape
    height, width = {"tensor": (rows, cols), "token": (1, cols), "group": (1, 128), "block": (128, 128)}[granularity]
    if scale is None:
        peaks = torch.tensor([[piece.abs().max() for piece in band.split(width, 1)] for band in x.split(height)])
        scale = torch.where(peaks == 0, 1, divided(peaks, LARGEST[kind]))
    scale = scale.cpu().reshape(math.ceil(rows / height), -1)
    spread = scale[torch.arange(rows) // height][:, torch.arange(cols) // width]
    return saturate(divided(x, spread), kind), scale.flatten() if granularity == "tensor" else scale


def activations(*shape, kind=torch.bfloat16, device="cpu"):
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp()).to(kind).to(device)


def assert_quantizes(x, kind, granularity):
    for actual, wanted in zip(bimetal.quantize(x, kind, granularity), expected(x, kind, granularity), strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (1, 4096), (130, 392), (2, 40008), (700, 8)])
def test_dynamic_scales(backend, granularity, shape):
    for kind in (torch.int8, FP8):
        assert_quantizes(activations(*shape, device=backend.device), kind, granularity)


@pytest.mark.needs("hardware")
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_large_inputs(backend, granularity):
    assert_quantizes(activations(1030, 10944, device=backend.device), FP8, granularity)


@pytest.mark.needs("hardware")
def test_offsets_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs a GPU with 12 GiB free")
    x = torch.randn(524289, 4096, dtype=torch.bfloat16, device=backend.device)
    for actual, wanted in zip(bimetal.quantize(x), expected(x[-3:], torch.int8, "token"), strict=True):
        assert_same_bits(actual[-3:], wanted)


@pytest.mark.needs("fnuz")
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_e4m3fnuz(backend, granularity):
    assert_quantizes(activations(130, 392, device=backend.device), FNUZ, granularity)


@pytest.mark.parametrize("kind", [torch.float32, torch.float16])
def test_input_types(backend, kind):
    assert_quantizes(activations(33, 1024, kind=kind, device=backend.device), torch.int8, "token")


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 128), (37, 384)])
def test_whole_groups(backend, kind, shape):
    """These have a build of their own."""
    x = activations(*shape, kind=kind, device=backend.device)
    x[-1, -128:] *= 1e-30
    for view, out in ((x, FP8), (embedded(x, pad=8), torch.int8)):
        assert_quantizes(view, out, "group")


@pytest.mark.parametrize("magnitude", [1e-33, 1e-15, 1e19, 1e35])
def test_scales_near_the_ends_of_float32(backend, magnitude):
    assert_quantizes(activations(33, 256, kind=torch.float32, device=backend.device) * magnitude, FP8, "token")


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_given_scales_are_used_as_they_are(backend, granularity):
    x = activations(130, 392, device=backend.device)
    x[5, 5], x[6, 6], x[7, 7], x[8, 8] = torch.inf, -torch.inf, 3e38, -0.0
    shape = bimetal.quantize(x, granularity=granularity)[1].shape
    for kind, scale_type in ((torch.int8, torch.float32), (FP8, torch.bfloat16)):
        scale = random_scale(shape, backend.device, scale_type)
        q, returned = bimetal.quantize(x, kind, granularity, scale)
        assert returned is scale
        assert_same_bits(q, expected(x, kind, granularity, scale)[0])


def test_a_number_as_the_scale_and_ties_to_even(backend):
    x = torch.arange(-600, 600, device=backend.device).float().view(3, 400) * 1.5
    q, scale = bimetal.quantize(x, scale=3.0)
    assert scale.tolist() == [3.0]
    assert_same_bits(q, expected(x, torch.int8, "tensor", scale)[0])


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_views(backend, granularity):
    x = activations(130, 392, device=backend.device)
    for view in (embedded(x, pad=8), embedded(x, pad=1), embedded(x, offset=1), x.t(), x[:, ::2], x[:1].expand_as(x)):
        assert_quantizes(view, torch.int8, granularity)


@pytest.mark.parametrize("granularity", ["token", "group", "block"])
@pytest.mark.parametrize("rows", [128, 130])
def test_leading_dimensions(backend, granularity, rows):
    x = activations(2, 140, 136, device=backend.device)[:, :rows]
    q, scale = bimetal.quantize(x, FP8, granularity)
    for index, matrix in enumerate(x):
        for actual, wanted in zip((q[index], scale[index]), expected(matrix, FP8, granularity), strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("shape", [(3, 256), (0, 256), (3, 0)])
def test_zeros_and_nothing(backend, granularity, shape):
    q, scale = bimetal.quantize(torch.zeros(shape, device=backend.device), FP8, granularity)
    assert q.shape == shape
    assert not q.float().any()
    assert (scale.isfinite() & (scale > 0)).all()


@pytest.mark.parametrize("shape", [(5, 17), (33, 1024), (5, 40008)])
def test_asymmetric(backend, shape):
    x = activations(*shape, device=backend.device) + 1
    x[0], x[1], x[2] = 0, x[1].abs(), -x[2].abs()
    q, scale, zero_point = bimetal.quantize_asymmetric(x)
    x = x.cpu().float()
    lowest, highest = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    wanted_scale = torch.where(highest == lowest, 1, divided(highest - lowest, 255))
    wanted_zero = (-128 - divided(lowest, wanted_scale)).round()
    assert_same_bits(scale, wanted_scale)
    assert_same_bits(zero_point, wanted_zero.int())
    assert_same_bits(q, saturate(divided(x, wanted_scale).round() + wanted_zero, torch.int8))
    assert (((q.cpu() - wanted_zero) * wanted_scale - x).abs() <= 0.51 * wanted_scale).all()


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 9000), (2, 19, 1032), (5, 77), (0, 16)])
def test_a_given_zero_point(backend, shape, kind):
    x, scale = activations(*shape, kind=kind), torch.tensor([0.013]).to(kind)
    x[..., :4] = torch.tensor([torch.inf, -torch.inf, 6e4, -6e4])
    for zero_point in torch.tensor([-128, 37], dtype=torch.int32):
        q = quantize_with_zero_point(*(tensor.to(backend.device) for tensor in (x, scale, zero_point)))
        assert_same_bits(q, saturate(divided(x, scale).round() + zero_point, torch.int8))


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16])
def test_a_bad_value_reaches_its_own_scale(backend, kind):
    x = activations(5, 1024, kind=kind)
    x[1, 700], x[2, 3], x[3, 1023] = torch.nan, torch.inf, -torch.inf
    x.view(torch.int8)[4, 8:12] = -1  # NaN with its sign set
    for quantize in (bimetal.quantize, bimetal.quantize_asymmetric):
        assert quantize(x.to(backend.device))[1].isfinite().flatten().tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("input_scale", [None, 0.05])
def test_linear(backend, dtype, input_scale):
    x, bias = activations(40, 256, device=backend.device), torch.randn(136, device=backend.device)
    weight, weight_scale = bimetal.quantize(activations(136, 256, device=backend.device), dtype)
    result = bimetal.linear(x.view(2, 20, 256), weight, weight_scale, bias, activation="relu", input_scale=input_scale)
    q, scale = expected(x, dtype, "tensor", torch.tensor(input_scale)) if input_scale else expected(x, dtype, "token")
    assert (result.shape, result.dtype) == ((2, 20, 136), x.dtype)
    assert_gemm(result.view(40, 136), q, weight, scale, weight_scale, bias, activation="relu")


@pytest.mark.needs("fp8")
@pytest.mark.parametrize(("n", "k"), [(300, 400), (32, 4096)])
def test_linear_quantizes_by_group_for_block_scales(backend, n, k):
    x = activations(17, k, kind=torch.float16, device=backend.device)
    weight, weight_scale = bimetal.quantize(activations(n, k, device=backend.device), FP8, "block")
    q, scale = expected(x, FP8, "group")
    assert_gemm(bimetal.linear(x, weight, weight_scale), q, weight, scale, weight_scale, blocks=True)
