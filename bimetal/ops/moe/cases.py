"""What `bimetal check` runs of the grouped GEMM and the MoE layer."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.kernel_args import dtype_name
from bimetal.backends.targets import Target
from bimetal.formats import FLOAT_TYPES, GROUP, Format
from bimetal.ops.core.cases import STEP, Case, Inputs, check_cases, dequantized
from bimetal.ops.gemm.cases import tile_case
from bimetal.ops.gemm.gated import plan_gated_quantize, quantizing_options
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.moe.bands import choose_tile
from bimetal.ops.moe.grouped import plan_cut
from bimetal.ops.moe.layer import moe
from bimetal.tiles.loops.loop import Loop


def _tile(build: Loop, inputs: Inputs) -> list[Tensor]:
    """In each epilogue, whole and split. One group is empty, one is short, and one needs a second tile."""
    tile, variant = build.tile, build.variant
    offsets = torch.tensor([3, 3, tile.m + 8], device=inputs.device)
    m, k = tile.m + 8, (tile.stages + 1) * tile.k + 32
    n = 4 * GROUP if build.has_block_scales else tile.n + 32
    a, b = inputs.operand(m, k, dtype=variant.dtype), inputs.operand(3, n, k, dtype=variant.dtype)
    weights = Format(variant.dtype, "block" if build.has_block_scales else "token")
    a_scale, b_scale = (
        inputs.scale(*weights.for_inputs().scale_shape(a.shape), about=1 / 32 / k**0.5),
        inputs.scale(*weights.scale_shape(b.shape)),
    )
    sources = inputs.integers(m) % m if variant.grouping == "gathered" else None
    # The bias keeps gates and ups from 0, where a product magnifies their errors.
    operands = Operands(a, b, a_scale, b_scale, inputs.scale(3, n, about=4), bands=offsets, sources=sources)
    results = []
    for epilogue, split_k in itertools.product(build.epilogues, (1, 3)):
        config = dataclasses.replace(tile, split_k=min(split_k, build.max_split_k))
        options = Options(
            torch.float32 if epilogue == "general" else torch.bfloat16, None, variant.mode == "fp8_fast", config
        )
        options = options._replace(activation="silu", gating="gated") if variant.gating else options
        if epilogue == "quantized":
            options = quantizing_options(operands, options, weights.for_inputs())
        options, table = choose_tile(operands, options)
        given = operands._replace(bands=plan_cut(offsets, m, table)(offsets))
        if epilogue == "quantized":
            results += dequantized(*plan_gated_quantize(operands, options, weights.for_inputs())(*given))
        else:
            results.append(plan_gemm(operands, options)(*given))
    return results


def _layer(weights: Format, width: int, kind: torch.dtype, inputs: Inputs) -> list[Tensor]:
    """With ids that name no expert, and enough slots for several blocks to sort. Then one token, which is not sorted.

    The bias makes the intermediate's values alike, so that rounding one of them the other way changes little.
    """
    tokens, top, experts = 700, 2, 60
    up, down = (inputs.operand(5, *shape, dtype=weights.dtype) for shape in ((2 * GROUP, width), (width, GROUP)))
    up_scale, down_scale = (inputs.scale(*weights.scale_shape(each.shape), about=2**-11) for each in (up, down))
    x, ids = inputs.normal(tokens, width, dtype=kind), inputs.integers(tokens, top) % experts - 1
    shares, bias = inputs.scale(tokens, top, about=0.5), inputs.scale(5, 2 * GROUP, about=4)
    is_routed = ((ids >= 0) & (ids < 5)).any(1)
    each, first = (
        moe(x[part], up, up_scale, down, down_scale, ids[part], shares[part], up_bias=bias)
        for part in (slice(None), is_routed.nonzero()[0])
    )
    return [each[is_routed], each[~is_routed], first]


@check_cases
def _cases(target: Target) -> Iterator[Case]:
    for build in gemm_builds(target):
        if build.is_grouped:
            yield tile_case(build, _tile)
    for dtype in (torch.int8, *target.fp8_types):
        weights, width = (Format(dtype), 100) if dtype == torch.int8 else (Format(dtype, "block"), 256)
        yield Case("moe", dtype_name(dtype), functools.partial(_layer, weights, width, torch.bfloat16), STEP)
    for kind, width in itertools.product(FLOAT_TYPES, (64, 20)):
        run = functools.partial(_layer, Format(torch.int8), width, kind)
        yield Case("moe", f"{dtype_name(kind)}, {width} wide", run, STEP)
