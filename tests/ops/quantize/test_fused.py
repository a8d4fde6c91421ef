"""rms_norm_quantize and gated_quantize, against float64."""

import math
from unittest import mock

import pytest
import torch

import bimetal
from tests.fused_oracle import GATES, assert_quantized, gated, rms_norm
from tests.ops.quantize.test_quantize import activations
from tests.support import FNUZ, FP8, Guarded, assert_same_bits, embedded, random_scale

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
# Less than a run, a partial group, several warps, several pieces, and more than a block holds in either build.
SHAPES = [(1, 1), (3, 17), (5, 392), (2, 3, 4096), (2, 10944), (2, 20008), (2, 40001)]


def norm_weight(k, device, kind=torch.bfloat16):
    return (1 + torch.randn(k) / 2).to(device, kind)


def both_ops(device, *shape, kind=torch.bfloat16, weight_device=None):
    """Each as a function of x and the quantizer's arguments, with its formula and an x that gives `shape`."""
    weight = norm_weight(shape[-1], weight_device or device)

    def norm(x, *arguments):
        return bimetal.rms_norm_quantize(x, weight, 1e-6, *arguments)

    def gate(x, *arguments):
        return bimetal.gated_quantize(x, "silu", *arguments)

    yield norm, lambda x: rms_norm(x, weight), activations(*shape, kind=kind, device=device)
    yield gate, gated, activations(*shape[:-1], 2 * shape[-1], kind=kind, device=device)


@pytest.mark.parametrize("granularity", ["token", "group"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dynamic_scales(backend, granularity, shape):
    for op, formula, x in both_ops(backend.device, *shape):
        for dtype in dict.fromkeys((FP8, *backend.operand_types)):
            assert_quantized(op(x, dtype, granularity), formula(x), dtype, granularity)


@pytest.mark.parametrize("kind", FLOATS[1:], ids=str)
def test_other_input_types(backend, kind):
    for cols in (133, 392, 20008):
        for op, formula, x in both_ops(backend.device, 2, cols, kind=kind):
            assert_quantized(op(x), formula(x), torch.int8)


def test_given_scales_saturate(backend, dtype):
    device = backend.device
    for op, formula, x in both_ops(device, 2, 3, 2440):
        for granularity, given in (
            ("token", 0.003),
            ("tensor", random_scale((1,), device, torch.bfloat16)),
            ("token", random_scale((2, 3), device)),
            ("token", random_scale((3, 2, 1), device).transpose(0, 1)),
            ("group", random_scale((2, 3, 20), device, torch.float16)),
        ):
            assert formula(x).abs().max() > 448 * 0.006
            assert_quantized(op(x, dtype, granularity, given), formula(x), dtype, granularity, given)


@pytest.mark.parametrize("activation", GATES)
def test_gates(backend, dtype, activation):
    x = (5 * torch.randn(7, 2 * 392)).to(backend.device, torch.bfloat16)
    x[0, :6] = torch.tensor([-100, 100, -7.5, 7.5, 0, -3e4])
    for granularity in ("token", "group"):
        result = bimetal.gated_quantize(x, activation, dtype, granularity)
        assert_quantized(result, gated(x, activation), dtype, granularity)


@pytest.mark.parametrize("weight_kind", FLOATS, ids=str)
def test_eps_and_the_weight(backend, weight_kind):
    for cols in (264, 133):
        x, weight = activations(5, cols, device=backend.device) / 100, norm_weight(cols, backend.device, weight_kind)
        for eps, offset in ((1e-6, 0.0), (1e-3, 1.0), (0, -2), (1e-5, 1.0)):
            result = bimetal.rms_norm_quantize(x, weight, eps, weight_offset=offset)
            assert_quantized(result, rms_norm(x, weight, eps, offset), torch.int8)


@pytest.mark.parametrize("kind", FLOATS, ids=str)
@pytest.mark.parametrize(("cols", "pad"), [(392, 8), (133, 3), (20008, 0)])
def test_the_residual_is_updated_once_and_is_what_is_normalized(backend, kind, cols, pad):
    x, earlier = (activations(3, cols, kind=kind, device=backend.device) for _ in range(2))
    weight, before = norm_weight(cols, backend.device), x.clone()
    for granularity in ("token", "group"):
        residual = Guarded(x.shape, kind, backend.device, pad)
        version = residual.tensor.copy_(earlier)._version
        result = bimetal.rms_norm_quantize(x, weight, granularity=granularity, residual=residual.tensor)
        assert_same_bits(residual.check(), (x.cpu().double() + earlier.cpu().double()).to(kind))
        assert_quantized(result, rms_norm(residual.tensor, weight), torch.int8, granularity)
        assert residual.tensor._version > version
    assert_same_bits(x, before)


def test_a_float16_residual_saturates(backend):
    x, residual = (torch.zeros(2, 16, dtype=torch.float16, device=backend.device) for _ in range(2))
    x[0, :3], residual[0, :3] = torch.tensor([480, 1000, -6e4]), torch.tensor([65024, 65024, -6e4])
    x[1, 0] = math.inf
    weight = norm_weight(16, backend.device)
    q, scale = bimetal.rms_norm_quantize(x, weight, residual=residual)
    assert residual[:, :3].tolist() == [[65504, 65504, -65504], [math.inf, 0, 0]]
    assert_quantized((q[:1], scale[:1]), rms_norm(residual[:1], weight), torch.int8)


def views_of(x):
    yield embedded(x, pad=8)
    yield embedded(x, pad=3, offset=1)
    yield torch.stack([x, x], -1)[..., 0]
    if x.dim() > 1:
        yield x.transpose(0, -1).contiguous().transpose(0, -1)
        yield x.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("cols", [392, 20008])
def test_views_give_the_same_bits(backend, cols):
    for op, _, x in both_ops(backend.device, 2, 2, cols):
        for view in (*views_of(x), x[:1].expand_as(x)):
            for actual, wanted in zip(op(view), op(view.contiguous().clone()), strict=True):
                assert_same_bits(actual, wanted)


def test_views_of_the_weight_and_the_residual(backend):
    x, earlier = (activations(2, 3, 392, device=backend.device) for _ in range(2))
    weight = norm_weight(392, backend.device)
    q, scale = bimetal.rms_norm_quantize(x, weight, residual=(total := earlier.clone()))
    pairs = [(view, earlier.clone()) for view in views_of(weight)] + [(weight, view) for view in views_of(earlier)]
    for weights, residual in pairs:
        results = *bimetal.rms_norm_quantize(x, weights, residual=residual), residual
        for actual, wanted in zip(results, (q, scale, total), strict=True):
            assert_same_bits(actual, wanted)


def test_a_token_has_the_same_bits_in_any_batch(backend):
    for op, _, x in both_ops(backend.device, 9 if backend.is_emulated else 700, 4104):
        for rows in (slice(0, 1), slice(3, 8)):
            for alone, among_others in zip(op(x[rows]), op(x), strict=True):
                assert_same_bits(alone, among_others[rows])


@pytest.mark.parametrize("granularity", ["token", "group"])
def test_zeros_nan_and_infinity_stay_in_their_rows(backend, dtype, granularity):
    for op, formula, x in both_ops(backend.device, 6, 392):
        x[1], x[2, 5], x[3, 300], x[4, -1] = 0, math.nan, math.inf, math.nan
        q, scale = op(x, dtype, granularity)
        sound = [0, 1, 5]
        assert_quantized((q.cpu().float()[sound].to(dtype), scale[sound]), formula(x[sound]), dtype, granularity)
        assert not scale[2:5].isfinite().all(-1).any()
    zeros = torch.zeros(1, 16, device=backend.device)
    q, scale = bimetal.rms_norm_quantize(zeros, zeros[0] + 1, 0, dtype, granularity)
    assert (q.cpu().float().tolist(), scale.item()) == (zeros.tolist(), 1)


@pytest.mark.needs("gpu")
def test_nothing_is_written_outside_the_results(backend, monkeypatch):
    made = []

    def guarded_allocator(shape, dtype):
        return lambda: made.append(Guarded(shape, dtype, backend.device)) or made[-1].tensor

    monkeypatch.setattr(backend.gpu, "allocator", guarded_allocator)
    for cols in (133, 392, 2056):
        for op, formula, x in both_ops(backend.device, 3, cols):
            for granularity in ("token", "group"):
                assert_quantized(op(x, torch.int8, granularity), formula(x), torch.int8, granularity)
    assert len([each.check() for each in made]) == 24


@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (2, 0, 8)], ids=str)
def test_empty_inputs_launch_nothing(backend, shape, monkeypatch):
    if backend.gpu:
        monkeypatch.setattr(backend.gpu, "prepare_launch", mock.Mock(side_effect=AssertionError))
    for op, _, x in both_ops(backend.device, *shape):
        q, scale = op(x)
        assert (q.shape, scale.shape) == (shape, (*shape[:-1], 1))


@pytest.mark.needs("hardware")
def test_offsets_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs a GPU with 24 GiB free")
    x, residual = (torch.randn(524289, 4096, dtype=torch.bfloat16, device=backend.device) for _ in range(2))
    weight, total = norm_weight(4096, backend.device), x[-3:] + residual[-3:]
    q, scale = bimetal.rms_norm_quantize(x, weight, residual=residual)
    assert_same_bits(residual[-3:], total)
    assert_quantized((q[-3:], scale[-3:]), rms_norm(total, weight), torch.int8)
    q, scale = bimetal.gated_quantize(x, granularity="group")
    assert_quantized((q[-3:], scale[-3:]), gated(x[-3:]), torch.int8, "group")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": torch.ones(63)}, ValueError, r"weight has shape \[63\]; it must be \[64\]"),
        ({"weight": torch.ones(64).int()}, TypeError, "weight's dtype is int32"),
        ({"weight": None}, TypeError, "weight is NoneType"),
        ({"x": torch.ones(4, 64).half()}, TypeError, "residual's dtype is float32; it must be float16"),
        ({"x": torch.ones(2, 2, 64)}, ValueError, r"residual has shape \[4, 64\]; it must be \[2, 2, 64\]"),
        ({"x": torch.ones(())}, ValueError, r"x has shape \[\]"),
        ({"eps": -1e-6}, ValueError, "eps is -1e-06; it must be finite, and 0 or more"),
        ({"eps": math.nan}, ValueError, "eps is nan"),
        ({"eps": 1e-50}, ValueError, "eps is 1e-50; it must be within float32's range"),
        ({"eps": "1e-6"}, TypeError, "eps is str"),
        ({"weight_offset": math.inf}, ValueError, "weight_offset is inf; it must be finite"),
        ({"weight_offset": None}, TypeError, "weight_offset is NoneType"),
        ({"dtype": torch.float16}, TypeError, "dtype is float16"),
        ({"granularity": "tensor"}, ValueError, "granularity is 'tensor'; it must be 'token' or 'group'"),
        ({"granularity": "block", "scale": 1.0}, ValueError, "granularity is 'block'"),
        ({"scale": 0.0}, ValueError, "scale is 0.0; it must be positive"),
        ({"scale": torch.ones(3)}, ValueError, r"scale has shape \[3\]"),
    ],
    ids=str,
)
def test_bad_input_leaves_the_residual_alone(backend, changes, error, message):
    sound = {
        "x": torch.ones(4, 64),
        "weight": torch.ones(64),
        "residual": torch.ones(4, 64),
        "eps": 1e-5,
        "scale": None,
    }
    for arguments in (sound, sound | {"scale": 0.5}):  # their plans must not let the bad call through
        bimetal.rms_norm_quantize(
            **{k: v.to(backend.device, copy=True) if torch.is_tensor(v) else v for k, v in arguments.items()}
        )
    given = {
        name: value.to(backend.device) if torch.is_tensor(value) else value for name, value in (sound | changes).items()
    }
    with pytest.raises(error, match=message):
        bimetal.rms_norm_quantize(**given)
    assert (given["residual"] == 1).all()


def test_the_residual_may_not_overlap(backend):
    x, weight = torch.ones(4, 64, device=backend.device), torch.ones(64, device=backend.device)
    with pytest.raises(ValueError, match="residual shares memory with x"):
        bimetal.rms_norm_quantize(x, weight, residual=x)
    with pytest.raises(ValueError, match=r"residual has strides \(0, 1\)"):
        bimetal.rms_norm_quantize(x, weight, residual=weight.clone().expand(4, 64))
    assert (x == 1).all()


def test_bad_gates(backend):
    x = torch.ones(4, 64, device=backend.device)
    with pytest.raises(ValueError, match=r"x has shape \[4, 63\]; it must be \[..., 2I\]"):
        bimetal.gated_quantize(x[:, 1:])
    with pytest.raises(ValueError, match="activation is 'relu'; it must be 'silu', 'gelu' or 'swiglu_oai'"):
        bimetal.gated_quantize(x, "relu")
    with pytest.raises(ValueError, match=r"scale is -1"):
        bimetal.gated_quantize(x, scale=-1)
    if backend.gpu and FNUZ not in backend.operand_types:
        with pytest.raises(TypeError, match="dtype is float8_e4m3fnuz"):
            bimetal.gated_quantize(x, dtype=FNUZ)
