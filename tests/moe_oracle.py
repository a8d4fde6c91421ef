"""Random experts and routing, and what a grouped GEMM and a MoE layer must give, in float64."""

import dataclasses
import itertools
import math

import torch

from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.moe.bands import choose_tile
from bimetal.ops.moe.grouped import plan_cut
from tests.fused_oracle import LARGEST, assert_quantized, gated_product
from tests.support import (
    POISON,
    Guarded,
    assert_gemm,
    assert_rounds,
    product_and_error,
    random_operand,
    random_scale,
    run_gemm,
    saturate,
)


def random_experts(experts, n, k, dtype, scales="channel"):
    """A weight and its scales, which keep a row's length."""
    blocks = math.ceil(n / 128), math.ceil(k / 128)
    shape = {"tensor": (1,), "expert": (experts,), "channel": (experts, n, 1), "block": (experts, *blocks)}[scales]
    return random_operand((experts, n, k), dtype), random_scale(shape) * 4 / max(k, 1) ** 0.5


def random_groups(sizes, n, k, dtype, scales="channel", spare_rows=0):
    """`grouped_gemm`'s arguments, up to the bias."""
    rows, (b, b_scale) = sum(sizes) + spare_rows, random_experts(len(sizes), n, k, dtype, scales)
    a_scale = random_scale((rows, math.ceil(k / 128) if scales == "block" else 1)) * 4
    offsets = torch.tensor(sizes).cumsum(0).int()
    return random_operand((rows, k), dtype), b, a_scale, b_scale, offsets, torch.randn(len(sizes), n)


def random_layer(tokens, top, experts, width, inner, dtype, scales="channel", kind=torch.bfloat16):
    """`moe`'s arguments, by name."""
    up, up_scale = random_experts(experts, 2 * inner, width, dtype, scales)
    down, down_scale = random_experts(experts, width, inner, dtype, scales)
    ids, weights = torch.randint(experts, (tokens, top)), torch.rand(tokens, top)
    weights = {"up": up, "up_scale": up_scale, "down": down, "down_scale": down_scale, "topk_weights": weights}
    return {"x": torch.randn(tokens, width).to(kind), "topk_ids": ids, **weights}


def on(device, values):
    if isinstance(values, dict):
        return dict(zip(values, on(device, list(values.values())), strict=True))
    return [value.to(device) if torch.is_tensor(value) else value for value in values]


def _own(value, expert):
    return value[expert] if torch.is_tensor(value) and (value.dim() > 1 or len(value) > 1) else value


def _has_blocks(weight, scale):
    return torch.is_tensor(scale) and scale.dim() == 3 and scale.shape[1] != weight.shape[1]


def each_group(a, b, a_scale, b_scale, offsets, bias=None):
    """The rows of each group that has any, and the arguments of its own `gemm`."""
    ends = itertools.accumulate((min(end, len(a)) for end in offsets.tolist()), max, initial=0)
    for expert, (first, end) in enumerate(itertools.pairwise(ends)):
        if first < end:
            rows = slice(first, end)
            scale = a_scale[rows] if torch.is_tensor(a_scale) and a_scale.numel() > 1 else a_scale
            yield rows, (a[rows], b[expert], scale, _own(b_scale, expert), _own(bias, expert))


def assert_grouped_gemm(out, *problem, fast_accum=False):
    """Rows past the last group must still be poison."""
    out, problem, end = out.cpu(), on("cpu", problem), 0
    for rows, own in each_group(*problem):
        assert_gemm(out[rows], *own, blocks=_has_blocks(problem[1], problem[3]), fast_accum=fast_accum)
        end = rows.stop
    assert (out[end:].contiguous().view(torch.uint8) == POISON).all()


def check_grouped_build(build, device, sizes, n, k, split_k=1, out_dtype=torch.bfloat16):
    """One launch of it, with rows after the last group. A gated `n` is rounded up to what its scales need."""
    variant, blocks, fast = build.variant, build.has_block_scales, build.variant.mode == "fp8_fast"
    n = n + -n % (256 if blocks else 2) * bool(variant.gating)
    a, *rest = random_groups(sizes, n, k, variant.dtype, "block" if blocks else "channel", spare_rows=2)
    b, a_scale, b_scale, offsets, bias = on(device, rest)
    sources = torch.randint(7, (len(a),)).int() if variant.gating else None
    operands = Operands(*on(device, [a[:7] if variant.gating else a]), b, a_scale, b_scale, bias, bands=offsets)
    config = dataclasses.replace(build.tile, split_k=min(split_k, build.max_split_k))
    options = Options(out_dtype, variant.gating and "silu", fast, config, gating=variant.gating)
    out = Guarded((len(a), n // build.halves), out_dtype, device)
    if variant.gating == "quantized":
        options = options._replace(out_dtype=variant.dtype)
    else:
        operands = operands._replace(out=out.tensor)
    operands = operands._replace(sources=on(device, [sources])[0])
    options, table = choose_tile(operands, options)
    result = run_gemm(operands._replace(bands=plan_cut(offsets, len(a), table)(offsets)), options)
    if not variant.gating:
        return assert_grouped_gemm(out.check(), a, *rest, fast_accum=fast)
    for rows, own in each_group(a.view(torch.int8)[sources].view(a.dtype), *rest):
        expected, error = gated_product(*own, blocks=blocks, fast_accum=fast)
        if variant.gating == "quantized":
            assert_quantized([each[rows] for each in result], expected, variant.dtype, "group", error=error)
        else:
            assert_rounds(out.check()[rows], expected, error)
    return None


def _spread_peaks(magnitudes, by_group):
    cols = magnitudes.shape[1]
    width = 128 if by_group else cols
    peaks = torch.nn.functional.pad(magnitudes, (0, -cols % width)).unflatten(1, (-1, width)).amax(-1)
    return peaks, torch.arange(cols) // width


def _quantized(x, dtype, by_group, given):
    peaks, group_of = _spread_peaks(x.float().abs(), by_group)
    scale = (peaks / LARGEST[dtype]).where(peaks > 0, 1) if given is None else torch.full_like(peaks, float(given))
    return saturate(x.float() / scale[:, group_of], dtype), scale


def _quantized_range(least, most, dtype, by_group, given):
    """The middle and half width of what values in this range can be after quantizing."""
    nearest, group_of = _spread_peaks(torch.maximum(least, -most).clamp(min=0), by_group)
    peaks = nearest, _spread_peaks(torch.maximum(most, -least), by_group)[0]
    scales = [peak[:, group_of].clamp(min=1e-30) / LARGEST[dtype] for peak in peaks]
    scales = scales if given is None else [torch.tensor(float(given)).double()] * 2
    scales = scales[0] * (1 - 2**-20), scales[1] * (1 + 2**-20)
    codes = [saturate((value / scale).float(), dtype).double() for value in (least, most) for scale in scales]
    values = torch.stack([code * scale for code in codes for scale in scales])
    return (values.amax(0) + values.amin(0)) / 2, (values.amax(0) - values.amin(0)) / 2


def _expert_output(x, expert, layer, fast_accum):
    """And its error. A value of the intermediate that is near a boundary may round either way."""
    up, down, dtype = layer["up"], layer["down"], layer["up"].dtype
    up_blocks, down_blocks = _has_blocks(up, layer["up_scale"]), _has_blocks(down, layer["down_scale"])
    q, scale = _quantized(x, dtype, up_blocks, layer.get("up_input_scale"))
    own = q, up[expert], scale, _own(layer["up_scale"], expert), _own(layer.get("up_bias"), expert)
    h, error = gated_product(*own, layer.get("activation", "silu"), blocks=up_blocks, fast_accum=fast_accum)
    least, most = ((h + sign * error).to(torch.float64 if down_blocks else torch.bfloat16).double() for sign in (-1, 1))
    h, error = _quantized_range(least, most, dtype, down_blocks, layer.get("down_input_scale"))

    ones, down_scale = torch.ones(len(h), math.ceil(h.shape[1] / 128) if down_blocks else 1), layer["down_scale"]
    scales = {"a_scale": ones, "b_scale": _own(down_scale, expert), "blocks": down_blocks, "fast_accum": fast_accum}
    y, rounding = product_and_error(h, down[expert], **scales)
    error = product_and_error(error, down[expert].double().abs(), **scales)[0] + rounding / (
        2**11 if dtype == torch.int8 else 1
    )
    y = y if layer.get("down_bias") is None else y + layer["down_bias"][expert]
    return y, error + (y.abs() + error) * max(torch.finfo(x.dtype).eps / 2, 2**-21) + 1e-7


def assert_moe(actual, layer):
    """Returns the error that it allowed, as a share of the result."""
    layer = on("cpu", layer)
    x, ids, weights = (layer[name].reshape(-1, layer[name].shape[-1]) for name in ("x", "topk_ids", "topk_weights"))
    if (expert_map := layer.get("expert_map")) is not None:
        local = dict(enumerate(expert_map.tolist()))
        ids = torch.tensor([[local.get(each, -1) for each in row] for row in ids.tolist()])
    total, allowed = torch.zeros(2, *x.shape, dtype=torch.float64)
    for expert in (each for each in ids.unique().tolist() if 0 <= each < len(layer["up"])):
        tokens, choices = (ids == expert).nonzero().T
        rows, factors = x[tokens], weights[tokens, choices, None].float()
        if layer.get("weights_on_input"):
            rows, factors = (rows.float() * factors).to(x.dtype), torch.ones_like(factors)
        y, error = _expert_output(rows, expert, layer, layer.get("fast_accum", False))
        total.index_add_(0, tokens, y * factors)
        allowed.index_add_(0, tokens, (error + 2**-20 * y.abs()) * factors.abs())
    assert (actual.dtype, actual.shape) == (x.dtype, layer["x"].shape)
    assert_rounds(actual.reshape(x.shape), total, allowed)
    return allowed.norm() / total.norm()
