"""gemm's shapes, scales and outputs."""

import pytest
import torch

import bimetal
from tests.support import (
    FNUZ,
    FP8,
    Guarded,
    assert_gemm,
    assert_same_bits,
    random_block_problem,
    random_operand,
    random_problem,
    random_scale,
)

SHAPES = [(1, 1, 1), (1, 256, 512), (16, 96, 17), (17, 130, 1040), (4, 72, 10944), (65, 257, 144), (300, 200, 400)]


def run_guarded(backend, shape, *arguments, dtype=torch.bfloat16, **options):
    out = Guarded(shape, dtype, backend.device)
    assert bimetal.gemm(*arguments, out=out.tensor, **options) is out.tensor
    return out.check()


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_any_shape(backend, dtype, m, n, k):
    problem = random_problem(m, n, k, dtype, backend.device)
    assert_gemm(run_guarded(backend, (m, n), *problem), *problem)


@pytest.mark.needs("hardware")
@pytest.mark.parametrize(("m", "n", "k"), [(3, 50257, 768), (47, 4096, 4096), (777, 3584, 1024), (3000, 4104, 528)])
def test_model_sized_shapes(backend, dtype, m, n, k):
    problem = random_problem(m, n, k, dtype, backend.device)
    assert_gemm(run_guarded(backend, (m, n), *problem), *problem)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_output_types(backend, dtype, out_dtype):
    problem = random_problem(40, 136, 256, dtype, backend.device)
    result = bimetal.gemm(*problem, out_dtype=out_dtype)
    assert (result.dtype, result.device, result.is_contiguous()) == (out_dtype, backend.device, True)
    assert_gemm(result, *problem)


@pytest.mark.parametrize("a_form", [None, (), (1,), (1, 1), (40,), (40, 1)])
def test_scale_forms_mix_freely(backend, a_form):
    a, b, _, _ = random_problem(40, 136, 256, torch.int8, backend.device)
    a_scale = 0.013 if a_form is None else random_scale(a_form, backend.device)
    for b_form in [None, (), (1,), (136,), (136, 1), (1, 136)]:
        b_scale = 0.007 if b_form is None else random_scale(b_form, backend.device)
        assert_gemm(bimetal.gemm(a, b, a_scale, b_scale), a, b, a_scale, b_scale)


def test_a_number_may_change_between_calls(backend):
    a, b, _, _ = random_problem(40, 136, 256, torch.int8, backend.device)
    for scale in (0.5, 0.003):
        assert_gemm(bimetal.gemm(a, b, scale, 2 * scale, alpha=scale), a, b, scale, 2 * scale, alpha=scale)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16])
def test_coefficient_types(backend, kind):
    a, b, a_scale, b_scale = random_problem(40, 136, 256, torch.int8, backend.device)
    problem = a, b, a_scale.to(kind), b_scale.to(kind), torch.randn(136, device=backend.device).to(kind)
    assert_gemm(bimetal.gemm(*problem), *problem)


@pytest.mark.parametrize("tokens", [(), (2, 20), (2, 1, 4, 5)])
def test_leading_dimensions(backend, tokens):
    _, b, _, b_scale = random_problem(1, 136, 256, torch.int8, backend.device)
    a = random_operand((*tokens, 256), torch.int8, backend.device)
    for a_scale in (random_scale(tokens, backend.device), random_scale((*tokens, 1), backend.device)):
        assert_gemm(run_guarded(backend, (*tokens, 136), a, b, a_scale, b_scale), a, b, a_scale, b_scale)


@pytest.mark.parametrize("shared", [None, "a", "expanded a", "b", "expanded b"])
def test_batches(backend, dtype, shared):
    a, b = random_operand((3, 40, 256), dtype, backend.device), random_operand((3, 136, 256), dtype, backend.device)
    a = {"a": a[0], "expanded a": a[:1].expand_as(a)}.get(shared, a)
    b = {"b": b[:1], "expanded b": b[:1].expand_as(b)}.get(shared, b)
    a_scale, b_scale = random_scale(a.shape[:-1], backend.device), random_scale((3, 136), backend.device)
    problem = a, b, a_scale, b_scale, torch.randn(3, 1, 136, device=backend.device)
    assert_gemm(run_guarded(backend, (3, 40, 136), *problem), *problem)


@pytest.mark.parametrize(("m", "n"), [(0, 8), (8, 0)])
def test_empty_outputs(backend, m, n):
    assert bimetal.gemm(*random_problem(m, n, 32, torch.int8, backend.device)).shape == (m, n)


def test_an_empty_sum_still_gets_its_bias(backend):
    bias = torch.randn(136, device=backend.device)
    result = bimetal.gemm(*random_problem(40, 136, 0, torch.int8, backend.device), bias, out_dtype=torch.float32)
    assert torch.equal(result, bias.expand(40, 136))


@pytest.mark.parametrize(("k", "zero_point"), [(131071, None), (65793, 127)])
def test_the_longest_int8_sum_is_exact(backend, k, zero_point):
    a = torch.full((1, k), -128, dtype=torch.int8, device=backend.device)
    b = torch.full((3, k), -128, dtype=torch.int8, device=backend.device)
    result = bimetal.gemm(a, b, 1.0, 1.0, a_zero_point=zero_point, out_dtype=torch.float32)
    assert result.tolist() == [[torch.tensor(k * (128 + (zero_point or 0)) * 128).float().item()] * 3]


def test_a_row_is_the_same_alone_as_in_any_batch(backend):
    a, b, a_scale, b_scale = random_problem(257, 32, 4096, torch.int8, backend.device)
    whole = bimetal.gemm(a, b, a_scale, b_scale)
    assert_gemm(whole, a, b, a_scale, b_scale)
    for m in (1, 16, 17, 64, 65, 255, 256):
        assert_same_bits(bimetal.gemm(a[:m], b, a_scale[:m], b_scale), whole[:m])


@pytest.mark.needs("hardware")
def test_int8_has_the_bits_of_the_cpu_backend(backend):
    problem = (*random_problem(200, 1000, 2048, torch.int8), torch.randn(1000))
    for out_dtype in (torch.bfloat16, torch.float16, torch.float32, torch.int8, FP8):
        options = {"out_dtype": out_dtype, "alpha": 1.7, "activation": "relu", "out_scale": 3.3}
        on_gpu = bimetal.gemm(*(tensor.to(backend.device) for tensor in problem), **options)
        assert_same_bits(on_gpu, bimetal.gemm(*problem, **options))


@pytest.mark.needs("fp8")
def test_fast_accumulation(backend):
    problem = random_problem(40, 136, 1024, FP8, backend.device)
    assert_gemm(bimetal.gemm(*problem, fast_accum=True, out_dtype=torch.float32), *problem, fast_accum=True)


@pytest.mark.needs("fp8")
def test_long_positive_fp8_sums_keep_their_precision(backend):
    """Left in NVIDIA's matrix units, these sums are off by a fifth."""
    m = 2048 if backend.device.type == "cuda" else 2  # enough tiles that K is not split
    a, b = ((torch.rand(rows, 14336) * 100).to(FP8).to(backend.device) for rows in (m, m))
    result = bimetal.gemm(a, b, 1.0, 1.0, out_dtype=torch.float32)[:2].cpu()
    assert ((result / (a[:2].cpu().double() @ b.cpu().double().T) - 1).abs() < 1e-3).all()


def assert_every_byte_has_its_value(backend, kind):
    """Each byte is alone in its row, on either side, so a NaN has nowhere else to go."""
    values = torch.zeros(256, 16, dtype=torch.uint8)
    values[torch.arange(256), torch.arange(256) % 16] = torch.arange(256).byte()
    values, ones = values.view(kind).to(backend.device), torch.ones(3, 16).to(kind).to(backend.device)
    expected = torch.arange(256).byte().view(kind).float()[:, None].expand(256, 3)
    for a, b, wanted in ((values, ones, expected), (ones, values, expected.T)):
        result = bimetal.gemm(a, b, 1.0, 1.0, out_dtype=torch.float32).cpu()
        torch.testing.assert_close(result, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.needs("fp8")
def test_every_e4m3fn_byte(backend):
    assert_every_byte_has_its_value(backend, FP8)


@pytest.mark.needs("fnuz")
def test_every_e4m3fnuz_byte(backend):
    assert_every_byte_has_its_value(backend, FNUZ)


@pytest.mark.needs("fp8")
@pytest.mark.parametrize(("m", "n", "k"), [(1, 130, 64), (17, 300, 1360), (4, 72, 12800), (300, 200, 400)])
def test_block_scales(backend, m, n, k):
    problem = random_block_problem(m, n, k, device=backend.device)
    assert_gemm(run_guarded(backend, (m, n), *problem), *problem, blocks=True)


@pytest.mark.needs("fp8")
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16])
def test_batched_block_scales_in_any_type_and_order(backend, kind):
    a, b = random_operand((2, 17, 400), FP8, backend.device), random_operand((2, 300, 400), FP8, backend.device)
    problem = a, b, random_scale((2, 4, 17), backend.device, kind).mT, random_scale((2, 4, 3), backend.device, kind).mT
    assert_gemm(bimetal.gemm(*problem), *problem, blocks=True)


@pytest.mark.needs("fp8")
def test_a_scale_decides_between_channels_and_blocks(backend):
    a, b, groups, b_scale = random_block_problem(5, 32, 4096, device=backend.device)
    assert b_scale.shape == (1, 32)
    assert_gemm(bimetal.gemm(a, b, groups, b_scale), a, b, groups, b_scale, blocks=True)
    assert_gemm(bimetal.gemm(a, b, groups[:, :1], b_scale), a, b, groups[:, :1], b_scale)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 72, 4112), (70, 136, 200)])
def test_zero_points(backend, m, n, k):
    problem = random_problem(m, n, k, torch.int8, backend.device)
    per_token = torch.randint(-128, 128, (m, 1), dtype=torch.int32, device=backend.device)
    for zero_point in (per_token, per_token[:, 0], per_token[0], -77):
        result = run_guarded(backend, (m, n), *problem, a_zero_point=zero_point)
        assert_gemm(result, *problem, a_zero_point=zero_point)
