"""The fused ops' formulas in float64, and what a result must be to agree with one."""

import dataclasses
import math

import torch

import bimetal
from tests.support import FNUZ, FP8, assert_rounds, product_and_error, random_block_problem, random_problem

GATES = ["silu", "gelu", "swiglu_oai"]
LARGEST = {torch.int8: 127, FP8: 448, FNUZ: 240}
FP32_ERROR = 2**-17  # of a few roundings, and of the hardware's exponential, reciprocal and root


def rms_norm(h, weight, eps=1e-6, offset=0.0):
    h = h.cpu().double()
    return h / ((h * h).mean(-1, keepdim=True) + eps).sqrt() * (weight.cpu().double() + offset)


def _activated(gate, activation):
    if activation == "gelu":
        return gate * torch.special.expit(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))
    if activation == "swiglu_oai":
        gate = gate.clamp(max=7)
    return gate / (1 + torch.exp(-gate * {"silu": 1, "swiglu_oai": 1.702}[activation]))


def gated(x, activation="silu", error=None):
    """With the `error` of each element of `x`, also that of each result."""
    gate, up = x.cpu().double().chunk(2, -1)
    gate, up = _activated(gate, activation), up.clamp(-7, 7) + 1 if activation == "swiglu_oai" else up
    if error is None:
        return gate * up
    of_gate, of_up = error.chunk(2, -1)
    return gate * up, 1.13 * of_gate * (up.abs() + of_up) + gate.abs() * of_up  # no gate is steeper than 1.13


def gated_product(a, b, a_scale, b_scale, bias=None, activation="silu", **arithmetic):
    y, error = product_and_error(a, b, a_scale, b_scale, **arithmetic)
    y = y if bias is None else y + bias.cpu().double().unsqueeze(-2)
    result, error = gated(y, activation, error + 2**-22 * y.abs())
    return result, error + FP32_ERROR * result.abs() + 1e-7


def assert_gated_gemm(actual, *problem, out_scale=1.0, **options):
    result, error = gated_product(*problem, **options)
    assert_rounds(actual, result * float(out_scale), error * float(out_scale))


def _by_segment(values, width):
    padded = torch.nn.functional.pad(values, (0, -values.shape[-1] % width))
    return padded.unflatten(-1, (-1, width)).amax(-1)


def assert_quantized(result, expected, dtype, granularity="token", given=None, error=0.0, largest=None, limit=math.inf):
    """The scale is the formula's, or the `given` one, and each code is the nearest to its quotient."""
    (q, scale), cols, largest = result, expected.shape[-1], largest or LARGEST[dtype]
    error = error + FP32_ERROR * expected.abs()
    width = 128 if granularity == "group" else cols
    assert (q.dtype, q.is_contiguous()) == (dtype, True)
    if given is None:
        peaks, slack = _by_segment(expected.abs(), width).clamp(max=limit), _by_segment(error, width)
        assert (scale.dtype, scale.shape) == (torch.float32, peaks.shape)
        wanted = (peaks / largest).where(peaks > 0, 1)
        assert ((scale.cpu() - wanted).abs() <= slack / largest).all()
    elif torch.is_tensor(given):
        assert scale is given
    else:
        assert scale.tolist() == torch.tensor([given]).tolist()
    scale = scale.cpu().double()
    if scale.numel() > 1:
        scale = scale.reshape(*expected.shape[:-1], -1)[..., torch.arange(cols) // width]
    quotients = expected / scale.reshape(()) if scale.numel() == 1 else expected / scale
    quotients = quotients if dtype == torch.int8 else quotients.clamp(-largest, largest)
    assert_rounds(q, quotients, (error / scale).reshape(quotients.shape))


def check_gated_build(build, device, m, i, k, split_k=1, out_dtype=torch.bfloat16, activation="silu"):
    """One launch of it. With block scales, `i` is rounded up to whole blocks."""
    variant, blocks, fast = build.variant, build.has_block_scales, build.variant.mode == "fp8_fast"
    n = 2 * (i + -i % 128 * blocks)
    problem = *(random_block_problem if blocks else random_problem)(m, n, k, variant.dtype), torch.randn(n)
    config = dataclasses.replace(build.tile, split_k=min(split_k, build.max_split_k))
    operands, options = [tensor.to(device) for tensor in problem], {"activation": activation, "fast_accum": fast}
    expected, error = gated_product(*problem, blocks=blocks, **options)
    if variant.gating == "quantized":
        result = bimetal.gated_gemm_quantize(*operands, config=config, **options)
        assert_quantized(result, expected, variant.dtype, "group", error=error)
    else:
        assert_rounds(bimetal.gated_gemm(*operands, out_dtype=out_dtype, config=config, **options), expected, error)
