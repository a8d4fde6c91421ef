"""bimetal.compat, against the formulas of vLLM and AITER."""

import math
import warnings

import pytest
import torch

from bimetal.compat import aiter, vllm
from tests.fused_oracle import assert_quantized, gated, rms_norm
from tests.simulation import simulate_quantize
from tests.support import (
    FNUZ,
    FP8,
    assert_gemm,
    assert_same_bits,
    random_block_problem,
    random_operand,
    random_problem,
    saturate,
)


def test_cutlass_scaled_mm(backend, dtype):
    a, b, a_scale, b_scale = random_problem(6, 48, 160, dtype, backend.device)
    bias = torch.randn(48).half().to(backend.device)
    result = vllm.cutlass_scaled_mm(a.view(2, 3, 160), b.T, a_scale, b_scale[:, None], torch.float16, bias)
    assert (result.shape, result.dtype) == ((2, 3, 48), torch.float16)
    assert_gemm(result.view(6, 48), a, b, a_scale, b_scale, bias)
    scales = a_scale[:1], b_scale[0]
    assert_gemm(vllm.cutlass_scaled_mm(a, b.T.contiguous(), *scales, torch.bfloat16), a, b, *scales)


@pytest.mark.needs("fp8")
def test_block_scales(backend):
    a, b, a_scale, b_scale = random_block_problem(5, 256, 256, device=backend.device)
    column_major = a_scale.T.contiguous().T
    for result in (
        vllm.cutlass_scaled_mm(a, b.T, column_major, b_scale.T, torch.bfloat16),
        aiter.gemm_a8w8_blockscale(a, b, a_scale, b_scale, torch.float16),
    ):
        assert_gemm(result, a, b, a_scale, b_scale, blocks=True)


@pytest.mark.parametrize("case", ["azp per token", "azp folded", "azp folded, scales per token"])
def test_cutlass_scaled_mm_azp(backend, case):
    a, b, a_scale, b_scale = random_problem(5, 48, 160, torch.int8)
    bias, sums = torch.randn(48).half(), b.sum(1, dtype=torch.int32)[None]
    # vLLM's zero points leave int8's range when a token's values all have one sign.
    azp = torch.randint(-300, 300, (5, 1), dtype=torch.int32) if case == "azp per token" else None
    a_scale, adjustment = a_scale[0] if case == "azp folded" else a_scale, sums * -77 if azp is None else sums
    given = [
        each if each is None else each.to(backend.device) for each in (a, b.T, a_scale, b_scale, adjustment, azp, bias)
    ]
    result = vllm.cutlass_scaled_mm_azp(*given[:4], torch.float16, *given[4:])
    expected = (a.double() @ b.double().T - adjustment * (1 if azp is None else azp)) * a_scale * b_scale + bias
    assert result.dtype == torch.float16
    torch.testing.assert_close(result.cpu().double(), expected, rtol=2**-11, atol=1e-5)


def test_scaled_int8_quant(backend):
    x, fixed, azp = torch.randn(2, 3, 160).bfloat16(), torch.tensor([0.013]), torch.tensor([21], dtype=torch.int32)
    on_device = [each.to(backend.device) for each in (x, fixed, azp)]

    q, scale, none = vllm.scaled_int8_quant(on_device[0])
    expected = simulate_quantize(x, torch.int8, "token")
    assert_same_bits(q, expected[0])
    assert_same_bits(scale, expected[1].view(6, 1))
    assert none is None
    assert_same_bits(vllm.scaled_int8_quant(*on_device[:2])[0], saturate(x.float() / fixed, torch.int8))
    q, scale, zero_point = vllm.scaled_int8_quant(*on_device, symmetric=False)
    assert_same_bits(q, saturate((x.float() / fixed).round() + azp, torch.int8))
    assert scale is on_device[1]
    assert zero_point is on_device[2]

    q, scale, zero_point = vllm.scaled_int8_quant(on_device[0], symmetric=False)
    lowest, highest = x.float().view(6, 160).aminmax(dim=1, keepdim=True)
    assert_same_bits(scale, (highest - lowest) / 255)
    assert_same_bits(zero_point, (-128 - lowest / scale.cpu()).round().int())
    expected = (x.view(6, 160) / scale.cpu()).round() + zero_point.cpu()
    assert_same_bits(q, saturate(expected, torch.int8).view(x.shape))


@pytest.mark.parametrize(("cols", "kind"), [(160, torch.bfloat16), (37, torch.float16), (20008, torch.float32)])
def test_an_asymmetric_range_need_not_include_zero(backend, cols, kind):
    x = (torch.rand(6, cols) + torch.tensor([3, -40, -0.5, 0, 0, 0])[:, None]).to(kind)
    x[3], x[4], x[5, 7] = 0.3, 0, torch.nan
    q, scale, zero_point = (each.cpu() for each in vllm.scaled_int8_quant(x.to(backend.device), symmetric=False))
    lowest, highest = x[:3].float().aminmax(dim=1, keepdim=True)
    assert_same_bits(scale[:3], (highest - lowest) / 255)
    assert_same_bits(zero_point[:3], (-128 - lowest / scale[:3]).round().int())
    assert_same_bits(q[:3], saturate((x[:3] / scale[:3]).round() + zero_point[:3], torch.int8))
    assert zero_point[0] < -128 < 127 < zero_point[1]
    torch.testing.assert_close(((q - zero_point) * scale)[3:5], x[3:5].float())  # vLLM divides these by zero
    assert scale[5].isnan()


LARGEST = {FP8: 448, FNUZ: 224}


def saturated(values, dtype):
    return values.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype)


def fp8_of(backend):
    return FNUZ if backend.gpu and backend.gpu.target.name == "gfx942" else FP8


@pytest.mark.needs("fp8")
def test_scaled_fp8_quant_dynamic(backend):
    x, dtype = torch.randn(5, 160) * torch.arange(1, 6)[:, None], fp8_of(backend)
    given = x.to(backend.device)
    output = torch.empty_like(given, dtype=dtype)
    q, scale = vllm.scaled_fp8_quant(given, output=output)
    assert q is output
    assert_same_bits(scale, x.abs().max().view(1) / LARGEST[dtype])
    assert_same_bits(q, saturated(x / scale.cpu(), dtype))

    limit = torch.tensor([7.0])
    q, scale = vllm.scaled_fp8_quant(given, None, 17, limit.to(backend.device), use_per_token_if_dynamic=True)
    assert (q.shape, scale.shape) == ((17, 160), (17, 1))
    expected = x.abs().amax(1, keepdim=True).minimum(limit) / LARGEST[dtype]
    torch.testing.assert_close(scale[:5].cpu(), expected, rtol=2**-23, atol=0)
    assert_same_bits(q[:5], saturated(x / scale[:5].cpu(), dtype))


@pytest.mark.needs("fp8")
def test_scaled_fp8_quant_static(backend):
    x = torch.randn(4, 256)
    cases = [((), None, (1, 1)), ((4,), (1, -1), (4, 1)), ((256,), (-1, 1), (1, 256)), ((4, 2), None, (4, 2))]
    for shape, group_shape, (rows, cols) in [*cases, ((2, 4), (2, 64), (2, 4))]:
        scale = torch.rand(shape) / 100 + 0.002
        q, _ = vllm.scaled_fp8_quant(x.to(backend.device), scale.to(backend.device), group_shape=group_shape)
        spread = torch.kron(scale.view(rows, cols), torch.ones(4 // rows, 256 // cols))
        assert_same_bits(q, saturated(x / spread, fp8_of(backend)))


def test_aiter_gemms(backend, dtype):
    dtype = dtype if dtype == torch.int8 else fp8_of(backend)
    a, _, a_scale, b_scale = random_problem(5, 48, 160, dtype, backend.device)
    padded, bias = random_operand((48, 192), dtype, backend.device), torch.randn(1, 48).to(backend.device)
    b, rest = padded[:, :160].contiguous(), (a_scale, b_scale[:, None], bias)
    assert_gemm(aiter.gemm_a8w8(a, b, *rest, splitK=2), a, b, *rest)
    for weight in (b, padded):
        result = aiter.gemm_a8w8_bpreshuffle(a, aiter.shuffle_weight(weight), *rest, torch.float16)
        assert result.dtype == torch.float16
        assert_gemm(result, a, b, *rest)


def test_aiters_present_asm_call(backend):
    a, b, a_scale, b_scale = random_problem(5, 64, 160, torch.int8, backend.device)
    bias, out = torch.randn(1, 64).to(backend.device), torch.empty(5, 64, device=backend.device)
    by_16, by_32 = (aiter.shuffle_weight(b, (rows, 16)) for rows in (16, 32))
    unknown_16, unknown_32 = (torch.nn.Parameter(each.clone(), requires_grad=False) for each in (by_16, by_32))
    for weight, arguments, keywords, has_bias in [
        (unknown_16, ("", bias), {"bpreshuffle": True, "splitK": None}, True),
        (unknown_16, (None, bias, True, 4), {}, True),
        (unknown_16, (), {"kernelName": "any", "bias": bias}, True),
        (unknown_16, (), {}, False),
        (b, ("", None, False), {}, False),
        (unknown_32, (bias,), {}, True),
        (unknown_32, (None, 128, 128), {"splitK": 1}, False),
        (unknown_32, (), {"bias": bias, "pad_a": 0}, True),
        *((known, (), {"bias": bias, "splitK": 2}, True) for known in (by_16, by_32)),
        *((known, (None,), {}, False) for known in (by_16, by_32)),
    ]:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert aiter.gemm_a8w8_asm(a, weight, a_scale, b_scale, out.fill_(torch.nan), *arguments, **keywords) is out
        assert_gemm(out, a, b, a_scale, b_scale, bias if has_bias else None)
    aiter.gemm_a8w8_asm(XQ=a, WQ=unknown_16, x_scale=a_scale, w_scale=b_scale, Out=out.fill_(torch.nan))
    assert_gemm(out, a, b, a_scale, b_scale)
    with pytest.warns(UserWarning, match=r"taken to be \(32, 16\)"):
        aiter.gemm_a8w8_asm(a, unknown_32, a_scale, b_scale, out.fill_(torch.nan), bias=bias)
    assert_gemm(out, a, b, a_scale, b_scale, bias)
    with pytest.raises(ValueError, match=r"WQ was shuffled with layout \(32, 16\)"):
        aiter.gemm_a8w8_asm(a, by_32, a_scale, b_scale, out, "")


def test_shuffle_weight_pads_k_and_refuses_what_it_lacks(backend, dtype):
    a, b, a_scale, b_scale = random_problem(5, 48, 80, dtype, backend.device)
    padded = aiter.shuffle_weight(x=b, pad_k_to=64)
    assert (padded.shape, padded.aiter_original_k, padded.aiter_padded_k) == ((48, 128), 80, 128)
    assert_gemm(aiter.gemm_a8w8_bpreshuffle(a, padded, a_scale, b_scale), a, b, a_scale, b_scale)
    for name in ("use_int4", "is_guinterleave", "gate_up"):
        with pytest.raises(ValueError, match=f"{name} is True"):
            aiter.shuffle_weight(b, **{name: True})


@pytest.mark.needs("native")
def test_they_trace_as_one_graph(backend, dtype):
    dtype = dtype if dtype == torch.int8 else fp8_of(backend)
    _, b, _, b_scale = random_problem(1, 48, 160, dtype, backend.device)
    shuffled, x = aiter.shuffle_weight(b), torch.randn(5, 160).to(backend.device)

    def run(x):
        q, scale = (vllm.scaled_int8_quant if dtype == torch.int8 else vllm.scaled_fp8_quant)(x)[:2]
        plain = vllm.cutlass_scaled_mm(q, b.T, scale, b_scale, torch.bfloat16)
        out = aiter.gemm_a8w8_asm(q, shuffled, scale, b_scale, torch.empty_like(plain), "")
        return plain, out, aiter.gemm_a8w8_bpreshuffle(q, shuffled, scale, b_scale)

    torch.compiler.reset()
    for actual, expected in zip(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x), strict=True):
        assert_same_bits(actual, expected)


A, B, ONE, X = (
    random_operand((4, 64), torch.int8),
    random_operand((32, 64), torch.int8),
    torch.ones(1),
    torch.ones(4, 8),
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vllm.cutlass_scaled_mm(A, B, ONE, ONE, torch.half), r"b has shape \[32, 64\]; it must be \[K, N\]"),
        (lambda: vllm.cutlass_scaled_mm(A, B.T, torch.ones(3), ONE, torch.half), r"scale_a has shape \[3\]"),
        (lambda: vllm.cutlass_scaled_mm(A, B.T, ONE, ONE, torch.half, ONE), "bias has shape .* of size 32"),
        (lambda: vllm.cutlass_scaled_mm_azp(A, B.T, ONE, ONE, torch.half, ONE.int()), "azp_adj has shape"),
        (lambda: vllm.scaled_int8_quant(X, ONE, symmetric=False), "azp must be given"),
        (lambda: vllm.scaled_fp8_quant(X[0]), r"input has shape \[8\]"),
        (lambda: vllm.scaled_fp8_quant(X, torch.ones(4)), "unless group_shape is given"),
        (lambda: vllm.scaled_fp8_quant(X, torch.ones(3, 1)), r"scale has shape \[3, 1\]"),
        (lambda: vllm.scaled_fp8_quant(X, None, 9, output=X.to(FP8)), "with output it must be None"),
        (lambda: aiter.gemm_a8w8(A, B.T, ONE, ONE), "WQ has shape .* as in XQ"),
        (lambda: aiter.gemm_a8w8(A, aiter.shuffle_weight(B), ONE, ONE), "WQ was shuffled"),
        (lambda: aiter.gemm_a8w8_bpreshuffle(A, aiter.shuffle_weight(B, (32, 16)), ONE, ONE), "WQ was shuffled"),
        (lambda: aiter.gemm_a8w8_blockscale(A, B, ONE, ONE, isBpreshuffled=True), "isBpreshuffled is True"),
    ],
)
def test_errors_use_the_callers_names(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_vllms_fused_quantizers(backend):
    x, weight = (torch.randn(shape).to(backend.device, torch.bfloat16) for shape in ((2, 3, 512), (512,)))
    for dtype in backend.operand_types:
        largest = 224 if dtype == FNUZ else None
        for limit in (None, 1.5) if dtype != torch.int8 else (None,):
            bound = limit and torch.tensor([limit], device=x.device)
            wanted = {"largest": largest, "limit": limit or math.inf}
            q, scale = vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-5, dtype, bound, total := x.flip(0))
            assert (q.shape, scale.shape) == (x.shape, (6, 1))
            assert_same_bits(total, x + x.flip(0))
            assert_quantized((q, scale.view(2, 3, 1)), rms_norm(total, weight, 1e-5), dtype, **wanted)
            q, scale = vllm.rms_norm_per_block_quant(x, weight, 1e-5, dtype, [1, 128], bound)
            assert_quantized((q.view(6, 512), scale), rms_norm(x, weight, 1e-5).view(6, 512), dtype, "group", **wanted)
            assert_quantized(
                vllm.silu_and_mul_per_block_quant(x[0], 128, dtype, bound), gated(x[0]), dtype, "group", **wanted
            )


def test_vllms_layouts_of_scales():
    x, weight = torch.randn(2, 3, 512), torch.randn(512)
    plain = vllm.rms_norm_per_block_quant(x, weight, 1e-5, FP8, [1, 128])[1]
    for alignment, shape, strides in ((0, (6, 4), (1, 6)), (4, (2, 3, 4), (16, 1, 4))):
        scale = vllm.rms_norm_per_block_quant(x, weight, 1e-5, FP8, [1, 128], None, None, True, alignment)[1]
        assert (scale.shape, scale.stride()) == (shape, strides)
        assert torch.equal(scale.reshape(6, 4), plain)
    assert vllm.silu_and_mul_per_block_quant(x[0], 128, FP8, is_scale_transposed=True)[1].stride() == (1, 3)


def test_the_fused_quantizers_refuse_in_vllms_words():
    x, weight, residual = torch.ones(3, 256), torch.ones(256), torch.ones(3, 256)
    for arguments, error, message in (
        ((x, weight, -1.0, FP8, [1, 128], None), ValueError, "epsilon is -1.0"),
        ((x, weight, 1e-5, torch.half, [1, 128], None), TypeError, "quant_dtype is float16"),
        ((x, weight, 1e-5, FP8, [1, 64], None), ValueError, r"group_size is \[1, 64\]; it must be \[1, 128\]"),
        ((x, weight, 1e-5, FP8, [1, 128], weight), ValueError, "scale_ub has shape"),
        ((x, weight[1:], 1e-5, FP8, [1, 128], None), ValueError, "as the rows of input are"),
    ):
        with pytest.raises(error, match=message):
            vllm.rms_norm_per_block_quant(*arguments, residual)
    assert (residual == 1).all()
    with pytest.raises(ValueError, match="group_size is 64; it must be 128"):
        vllm.silu_and_mul_per_block_quant(x, 64, FP8)
