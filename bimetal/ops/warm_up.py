"""Loads every kernel that a layer can need at any number of tokens, for a server that must not stop to compile."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from bimetal.backends.gpu import Gpu
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.jit.parallel import compile_ahead
from bimetal.backends.selector import find_gpu
from bimetal.backends.targets import Target
from bimetal.formats import GROUP, Format, weight_format
from bimetal.ops.core.op import all_kernels
from bimetal.tiles.config import Variant
from bimetal.tiles.groups import MoeSize
from bimetal.tiles.selection import reachable_builds

_Gemm = tuple[int, int, int, Variant, torch.dtype]  # N, K, the experts or 1, and the results' dtype


def warm_up_linear(
    weight: Tensor, scale: Tensor, out_dtype: torch.dtype, has_zero_point: bool, fast_accum: bool
) -> None:
    """Its GEMM, and the gated ones that a compiler may make of it."""
    (n, k), weights = weight.shape, weight_format(weight, scale, prefers_blocks=True)
    variant = Variant.of_operands(Format(weight.dtype, has_zero_point=has_zero_point), weights, fast_accum)
    variants = [variant]
    if variant.summation == "block" and n % (2 * GROUP) == 0:
        variants += [replace(variant, gating="gated"), replace(variant, gating="quantized")]
    elif variant.summation in ("plain", "promoted") and n % 2 == 0:
        variants += [replace(variant, gating="gated")]
    if gpu := find_gpu(weight.device):
        _load(gpu, *((n, k, 1, each, out_dtype) for each in variants))


def warm_up_moe(
    device: torch.device,
    experts: int,
    width: int,
    inner: int,
    dtype: torch.dtype,
    has_blocks: bool,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> None:
    """For `moe` with `[experts, 2 * inner, width]` as `up`. With blocks, the inputs' scales must be dynamic."""
    variant = Variant.of_operands(Format(dtype), Format(dtype, "block" if has_blocks else "token"), fast_accum)
    (up, of_up), (down, of_down) = MoeSize(experts, 1, width, inner).gemms(1, variant)
    if gpu := find_gpu(device):
        _load(gpu, (up.n, up.k, experts, of_up, torch.bfloat16), (down.n, down.k, experts, of_down, out_dtype))


def _kernels(target: Target, n: int, k: int, batch: int, variant: Variant, out_dtype: torch.dtype) -> Iterator[Kernel]:
    has_usual_rows = out_dtype.itemsize == 2 and n % 16 == 0  # then each build has its first epilogue
    for build in reachable_builds(n, k, batch, variant, target):
        yield from [build.kernel] if has_usual_rows else build.kernels


@functools.cache
def _load(gpu: Gpu, *gemms: _Gemm) -> None:
    """With all the kernels that are not GEMMs, which are few and small."""
    kernels = [kernel for gemm in gemms for kernel in _kernels(gpu.target, *gemm)]
    compile_ahead(lambda kernel: load_kernel(kernel, gpu), [*kernels, *all_kernels(gpu.target, modes=())])
