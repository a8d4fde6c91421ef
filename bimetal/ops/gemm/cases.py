"""What `bimetal check` runs of the GEMMs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.kernel_args import dtype_name
from bimetal.backends.targets import Target
from bimetal.formats import FLOAT_TYPES, GATES, GROUP, count_groups
from bimetal.ops.core.cases import FILLER, ROUNDING, STEP, Case, Inputs, check_cases, dequantized
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.gated import gated_gemm, gated_gemm_quantize
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.ops.gemm.linear import conv1x1, linear
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.gemm.shuffle import shuffle_weight
from bimetal.tiles.loops.loop import Loop

_SELECTING = {"plain": (None, 1.0), "activated": ("relu", 1.0), "general": (None, 0.5)}  # activation and alpha


def _tile(build: Loop, inputs: Inputs) -> list[Tensor]:
    """In each epilogue, whole and split, with a tail in every direction. The output's surroundings are a result too."""
    tile, variant = build.tile, build.variant
    m, n, k = tile.m + 5, 2 * tile.n + 32, (tile.stages + 2) * tile.k + 32
    a, b, a_scale, b_scale = inputs.problem(m, n, k, variant.dtype)
    if build.has_block_scales:
        a_scale, b_scale = inputs.scale(m, count_groups(k)), inputs.scale(count_groups(n), count_groups(k))
    if variant.shuffle_rows:
        b = shuffle_weight(b, (variant.shuffle_rows, 16))
    bias, zero_point = inputs.normal(n), inputs.integers(m) if variant.summation == "zero_point" else None
    runs = [(*_SELECTING[epilogue], split_k) for epilogue in build.epilogues for split_k in (1, 3)]
    buffers = inputs.filled(len(runs), m + 2, n + 16, dtype=torch.bfloat16)
    for buffer, (activation, alpha, split_k) in zip(buffers, runs, strict=True):
        config = dataclasses.replace(tile, split_k=min(split_k, build.max_split_k))
        options = Options(buffer.dtype, activation, variant.mode == "fp8_fast", config, variant.shuffle_rows)
        operands = Operands(a, b, a_scale, b_scale, bias, buffer[1:-1, 8:-8], None, zero_point, alpha)
        plan_gemm(operands, options)(*operands)
    outputs = buffers[:, 1:-1, 8:-8].clone()
    buffers[:, 1:-1, 8:-8] = FILLER
    return [outputs, buffers.view(torch.int16)]


def _gated_tile(build: Loop, inputs: Inputs) -> list[Tensor]:
    """The same for a gated build. A bias keeps the gates and ups from 0, where a product magnifies their errors."""
    tile, variant = build.tile, build.variant
    m, n, k = tile.m + 5, 6 * GROUP if build.has_block_scales else 2 * tile.n + 32, (tile.stages + 2) * tile.k + 32
    a, b, a_scale, b_scale = inputs.problem(m, n, k, variant.dtype)
    if build.has_block_scales:
        a_scale, b_scale = inputs.scale(m, count_groups(k)), inputs.scale(count_groups(n), count_groups(k))
    operands, results = (a, b, a_scale / k**0.5 * 8, b_scale, 3 + inputs.normal(n).tanh()), []
    for (epilogue, split_k), gate in zip(itertools.product(build.epilogues, (1, 3)), itertools.cycle(GATES)):
        config = dataclasses.replace(tile, split_k=min(split_k, build.max_split_k))
        options: dict[str, Any] = {"activation": gate, "fast_accum": variant.mode == "fp8_fast", "config": config}
        if epilogue == "quantized":
            results += dequantized(*gated_gemm_quantize(*operands, **options))
        else:
            results.append(gated_gemm(*operands, out_scale=0.5 if epilogue == "general" else None, **options))
    return results


def tile_case(build: Loop, run: Callable[[Loop, Inputs], list[Tensor]]) -> Case:
    variant = build.variant
    group = f"tiles, {variant.mode}"
    group += ", zero points" * (variant.summation == "zero_point")
    group += f", shuffled by {variant.shuffle_rows}" * (variant.shuffle_rows > 0)
    group += ", fnuz" * (variant.dtype == torch.float8_e4m3fnuz)
    group += f", {variant.gating}" if variant.gating else ""
    group += f", {variant.grouping}" * build.is_grouped
    is_exact = variant.dtype == torch.int8 and not variant.gating
    tolerance = 0 if is_exact else STEP if variant.gating == "quantized" else ROUNDING
    return Case(group, str(build.tile), functools.partial(run, build), tolerance, build.kernels)


@check_cases
def _tile_cases(target: Target) -> list[Case]:
    dense = [build for build in gemm_builds(target) if not build.is_grouped]
    return [tile_case(build, _gated_tile if build.variant.gating else _tile) for build in dense]


def _epilogue(options: dict[str, Any], inputs: Inputs) -> list[Tensor]:
    return [gemm(*inputs.problem(19, 75, 201, torch.int8), inputs.normal(75), **options)]


def _accumulating_batch(inputs: Inputs) -> list[Tensor]:
    a, b = inputs.operand(3, 7, 96, dtype=torch.int8), inputs.operand(3, 40, 96, dtype=torch.int8)
    return [gemm(a, b, 0.01, 0.02, out=inputs.normal(3, 7, 40), alpha=0.5, beta=-2.0)]


def _decode_steps(inputs: Inputs) -> list[Tensor]:
    """Split-K through one workspace with new sums each time, which shows up a missing fence or a stale cache."""
    _, b, a_scale, b_scale = inputs.problem(4, 1024, 4096, torch.int8)
    return [gemm(a, b, a_scale, b_scale) for a in inputs.operand(12, 4, 4096, dtype=torch.int8)]


def _graph_replay(inputs: Inputs) -> list[Tensor]:
    """A launch that missed torch's stream would not be captured, and would leave the first input's result."""
    a, *rest = inputs.problem(4, 512, 4096, torch.int8)
    later = inputs.operand(*a.shape, dtype=torch.int8)
    call = functools.partial(gemm, a, *rest)
    if inputs.device.type == "cpu":
        a.copy_(later)
        return [call()]
    with torch.cuda.device(inputs.device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            out = call()
        a.copy_(later)
        graph.replay()
        return [out.cpu()]


def _every_fp8_byte(dtype: torch.dtype, inputs: Inputs) -> list[Tensor]:
    a = torch.zeros(256, 16, dtype=torch.uint8)
    a[:, 3] = torch.arange(256)
    a, b = a.view(dtype).to(inputs.device), torch.ones(16, 16).to(dtype).to(inputs.device)
    out = gemm(a, b, 1.0, 1.0, out_dtype=torch.float32)
    return [out.isnan(), out.nan_to_num() + 0.0]  # NaN's payload and zero's sign may differ


def _linear(dtype: torch.dtype, inputs: Inputs) -> list[Tensor]:
    x, weight = inputs.normal(2, 9, 384, dtype=torch.bfloat16), inputs.operand(200, 384, dtype=dtype)
    return [linear(x, weight, inputs.scale(200), inputs.normal(200))]


def _conv1x1(inputs: Inputs) -> list[Tensor]:
    x, weight = (inputs.operand(*shape, dtype=torch.float8_e4m3fn) for shape in ((2, 48, 5, 7), (40, 48)))
    return [conv1x1(x, weight, inputs.normal(40), 0.01, 0.01, 4.0, "relu")]


@check_cases
def _gemm_cases(target: Target) -> Iterator[Case]:
    for dtype in (*FLOAT_TYPES, torch.int8, torch.float8_e4m3fn):
        options = {"out_dtype": dtype, "out_scale": 20.0, "activation": "relu"}
        yield Case("gemm", f"relu into {dtype_name(dtype)}", functools.partial(_epilogue, options))
    for activation in ("gelu", "silu"):
        yield Case("gemm", activation, functools.partial(_epilogue, {"activation": activation}), ROUNDING)
    yield Case("gemm", "batch with alpha and beta", _accumulating_batch)
    yield Case("gemm", "repeated split-K", _decode_steps)
    yield Case("gemm", "graph replay", _graph_replay)
    for dtype in target.fp8_types:
        yield Case("gemm", f"every {dtype_name(dtype)} byte", functools.partial(_every_fp8_byte, dtype))
    for dtype in (torch.int8, *target.fp8_types):
        yield Case("linear", dtype_name(dtype), functools.partial(_linear, dtype), ROUNDING * (dtype != torch.int8))
    if target.fp8_types:
        yield Case("conv1x1", "relu", _conv1x1, STEP)
