"""What `bimetal check` runs. A case makes the same inputs on the CPU each time, and calls the ops on a given device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import bimetal
from bimetal.backends.jit.kernels import Kernel
from bimetal.backends.kernel_args import dtype_name
from bimetal.backends.targets import Target
from bimetal.ops.core.checks import FLOAT_TYPES
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.ops.gemm.plan import run_gemm
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.quantize.scaled import GRANULARITIES
from bimetal.ops.quantize.zero_point import quantize_with_zero_point
from bimetal.tiles.loops.loop import GROUP, Build
from bimetal.tiles.rounding import ceil_div

_FILLER = 77  # in an output, and around it, before the call
_ROUNDING = 2**-6  # covers the order of FP8 sums, approximate activations, and one step of a bfloat16
_FP8_STEP = 2**-3


class Inputs:
    def __init__(self, device: torch.device) -> None:
        self.device, self._random = device, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._random).to(dtype).to(self.device)

    def integers(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(-128, 128, shape, generator=self._random, dtype=dtype).to(self.device)

    def operand(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if dtype == torch.int8:
            return self.integers(*shape, dtype=dtype)
        return (40 * torch.randn(shape, generator=self._random)).clamp(-240, 240).to(dtype).to(self.device)

    def scale(self, *shape: int) -> Tensor:
        return ((torch.rand(shape, generator=self._random) + 0.5) / 256).to(self.device)

    def problem(self, m: int, n: int, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.operand(m, k, dtype=dtype), self.operand(n, k, dtype=dtype), self.scale(m, 1), self.scale(n)

    def filled(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.full(shape, _FILLER, dtype=dtype, device=self.device)


class Case(NamedTuple):
    group: str
    name: str
    run: Callable[[Inputs], Sequence[Tensor]]
    tolerance: float = 0  # of an element plus the typical element; 0 asks for the same bits
    kernel: Kernel | None = None  # where it is known, so that it can be compiled ahead


def _tile(build: Build, inputs: Inputs) -> list[Tensor]:
    """With a tail in every direction, whole and split. The output's surroundings are part of the result."""
    tile, variant = build.tile, build.variant
    m, n, k = tile.m + 5, 2 * tile.n + 32, (tile.stages + 2) * tile.k + 32
    a, b, a_scale, b_scale = inputs.problem(m, n, k, variant.dtype)
    if variant.summation == "block":
        a_scale, b_scale = inputs.scale(m, ceil_div(k, GROUP)), inputs.scale(ceil_div(n, GROUP), ceil_div(k, GROUP))
    if variant.shuffle_rows:
        b = bimetal.shuffle_weight(b, (variant.shuffle_rows, 16))
    bias, zero_point = inputs.normal(n), inputs.integers(m) if variant.summation == "zero_point" else None
    buffers = inputs.filled(2, m + 2, n + 16, dtype=torch.bfloat16)
    for buffer, split_k in zip(buffers, (1, min(3, build.max_split_k)), strict=True):
        config = dataclasses.replace(tile, split_k=split_k)
        options = Options(fast_accum=variant.mode == "fp8_fast", config=config, shuffle_rows=variant.shuffle_rows)
        run_gemm(Operands(a, b, a_scale, b_scale, bias, zero_point, None, buffer[1:-1, 8:-8], 1.0, 0.0), options)
    outputs = buffers[:, 1:-1, 8:-8].clone()
    buffers[:, 1:-1, 8:-8] = _FILLER
    return [outputs, buffers.view(torch.int16)]


def _tile_cases(target: Target) -> Iterator[Case]:
    for build in gemm_builds(target):
        variant = build.variant
        group = f"tiles, {variant.mode}"
        group += ", zero points" * (variant.summation == "zero_point")
        group += f", shuffled by {variant.shuffle_rows}" * (variant.shuffle_rows > 0)
        group += ", fnuz" * (variant.dtype == torch.float8_e4m3fnuz)
        tolerance = 0 if variant.dtype == torch.int8 else _ROUNDING
        yield Case(group, str(build.tile), functools.partial(_tile, build), tolerance, build.kernel)


def _epilogue(options: dict[str, Any], inputs: Inputs) -> list[Tensor]:
    return [bimetal.gemm(*inputs.problem(19, 75, 201, torch.int8), inputs.normal(75), **options)]


def _accumulating_batch(inputs: Inputs) -> list[Tensor]:
    a, b = inputs.operand(3, 7, 96, dtype=torch.int8), inputs.operand(3, 40, 96, dtype=torch.int8)
    return [bimetal.gemm(a, b, 0.01, 0.02, out=inputs.normal(3, 7, 40), alpha=0.5, beta=-2.0)]


def _decode_steps(inputs: Inputs) -> list[Tensor]:
    """Split-K through one workspace with new sums each time, which shows up a missing fence or a stale cache."""
    _, b, a_scale, b_scale = inputs.problem(4, 1024, 4096, torch.int8)
    return [bimetal.gemm(a, b, a_scale, b_scale) for a in inputs.operand(12, 4, 4096, dtype=torch.int8)]


def _graph_replay(inputs: Inputs) -> list[Tensor]:
    """A launch that missed torch's stream would not be captured, and would leave the first input's result."""
    a, *rest = inputs.problem(4, 512, 4096, torch.int8)
    later = inputs.operand(*a.shape, dtype=torch.int8)
    call = functools.partial(bimetal.gemm, a, *rest)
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
    out = bimetal.gemm(a, b, 1.0, 1.0, out_dtype=torch.float32)
    return [out.isnan(), out.nan_to_num() + 0.0]  # NaN's payload and zero's sign may differ


def _gemm_cases(target: Target) -> Iterator[Case]:
    for dtype in (*FLOAT_TYPES, torch.int8, torch.float8_e4m3fn):
        options = {"out_dtype": dtype, "out_scale": 20.0, "activation": "relu"}
        yield Case("gemm", f"relu into {dtype_name(dtype)}", functools.partial(_epilogue, options))
    for activation in ("gelu", "silu"):
        yield Case("gemm", activation, functools.partial(_epilogue, {"activation": activation}), _ROUNDING)
    yield Case("gemm", "batch with alpha and beta", _accumulating_batch)
    yield Case("gemm", "repeated split-K", _decode_steps)
    yield Case("gemm", "graph replay", _graph_replay)
    for dtype in target.fp8_types:
        yield Case("gemm", f"every {dtype_name(dtype)} byte", functools.partial(_every_fp8_byte, dtype))


def _quantize(dtype: torch.dtype, granularity: str, inputs: Inputs) -> list[Tensor]:
    """Each input type, with rows that are aligned and rows that are not."""
    xs = [inputs.normal(131, cols, dtype=x_dtype) for x_dtype in FLOAT_TYPES for cols in (264, 133)]
    if granularity == "asymmetric":
        results = [result for x in xs for result in bimetal.quantize_asymmetric(x)]
        scale, zero_point = (result.flatten()[0] for result in results[1:3])
        return [*results, quantize_with_zero_point(xs[0], scale, zero_point)]
    return [result for x in xs for result in bimetal.quantize(x, dtype, granularity)]


def _linear(dtype: torch.dtype, inputs: Inputs) -> list[Tensor]:
    x, weight = inputs.normal(2, 9, 384, dtype=torch.bfloat16), inputs.operand(200, 384, dtype=dtype)
    return [bimetal.linear(x, weight, inputs.scale(200), inputs.normal(200))]


def _conv1x1(inputs: Inputs) -> list[Tensor]:
    x, weight = (inputs.operand(*shape, dtype=torch.float8_e4m3fn) for shape in ((2, 48, 5, 7), (40, 48)))
    return [bimetal.conv1x1(x, weight, inputs.normal(40), 0.01, 0.01, 4.0, "relu")]


def _a8w8(split_k: int, inputs: Inputs) -> list[Tensor]:
    a, b, a_scale, b_scale = inputs.problem(70, 256, 512, torch.int8)
    b, out = bimetal.shuffle_weight(b, (32, 16)), inputs.filled(70, 256, dtype=torch.bfloat16)
    return [bimetal.gemm_a8w8_asm(a, b, a_scale, b_scale, out, inputs.normal(256), splitK=split_k)]


def _merge(inputs: Inputs) -> list[Tensor]:
    lengths = [5, 0, 0, 3, 0], [0, 9, 0, 0, 2], [5, 1, 0, 3, 2], [0, 5, 6, 6, 9, 11]
    encoder, decoder, this_time, starts = (torch.tensor(v, dtype=torch.int32, device=inputs.device) for v in lengths)
    results = []
    for head_dim in (64, 6, 5):  # which are copied in units of 16, 4 and 2 bytes
        into, source = inputs.normal(2, 11, 3 * head_dim, dtype=torch.bfloat16)
        merged = bimetal.merge_prefill_decode_output(into, source, encoder, decoder, this_time, starts, 3, head_dim, 5)
        results.append(merged)
    return results


def _rng_state(inputs: Inputs) -> list[Tensor]:
    state, seed, offset = (inputs.integers(size, dtype=torch.int64).abs() for size in (2, 1, 1))
    return [bimetal.populate_rng_state(state, seed, 100, 300, bimetal.AttentionBackend.FP8, offset=offset), offset]


def _segments(inputs: Inputs) -> list[Tensor]:
    return [torch.tensor(bimetal.num_segments(inputs.integers(3001)))]


def all_cases(target: Target) -> Iterator[Case]:
    yield from _tile_cases(target)
    yield from _gemm_cases(target)
    for dtype in dict.fromkeys((torch.int8, torch.float8_e4m3fn, *target.fp8_types)):
        for granularity in GRANULARITIES:
            run = functools.partial(_quantize, dtype, granularity)
            yield Case("quantize", f"{dtype_name(dtype)} by {granularity}", run)
    yield Case("quantize", "asymmetric", functools.partial(_quantize, torch.int8, "asymmetric"))
    for dtype in (torch.int8, *target.fp8_types):
        tolerance = 0 if dtype == torch.int8 else _ROUNDING
        yield Case("linear", dtype_name(dtype), functools.partial(_linear, dtype), tolerance)
    if target.fp8_types:
        yield Case("conv1x1", "relu", _conv1x1, _FP8_STEP)
    for split_k in (0, 2):  # AITER's objects, where they run, round in their own way
        yield Case("gemm_a8w8_asm", f"splitK={split_k}", functools.partial(_a8w8, split_k), 2 * _ROUNDING)
    yield Case("attention helpers", "merge_prefill_decode_output", _merge)
    yield Case("attention helpers", "populate_rng_state", _rng_state)
    yield Case("attention helpers", "num_segments", _segments)
