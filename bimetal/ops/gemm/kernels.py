"""The builds of the GEMM that the ops may launch on a target."""

from collections.abc import Collection
from dataclasses import replace

import torch

from bimetal.backends.jit.kernels import Kernel
from bimetal.backends.targets import Target
from bimetal.ops.gemm.shuffle import LAYOUTS
from bimetal.tiles.config import MODES, QUANTIZING, Variant
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.selection import listed_builds


def gemm_variants(target: Target) -> list[Variant]:
    int8 = [Variant(torch.int8), Variant(torch.int8, "zero_point")]
    shuffled = [Variant(torch.int8, shuffle_rows=rows) for rows, _ in LAYOUTS]
    shuffled += [Variant(dtype, "promoted", 16) for dtype in target.fp8_types]  # compat.aiter's
    shuffled += [Variant(dtype, "block", 16) for dtype in target.fp8_types if target.vendor == "amd"]
    fp8 = [Variant.of_mode(mode, dtype) for dtype in target.fp8_types for mode in MODES if mode != "int8"]
    return [*int8, *shuffled, *fp8]


def gated_variants(target: Target) -> list[Variant]:
    fp8 = [Variant.of_mode(mode, dtype) for dtype in target.fp8_types for mode in MODES if mode != "int8"]
    quantizing = [Variant.of_mode(QUANTIZING, dtype) for dtype in target.fp8_types]
    return [*(replace(variant, gating="gated") for variant in (Variant(torch.int8), *fp8)), *quantizing]


def grouped_variants(target: Target) -> list[Variant]:
    """`grouped_gemm`'s, which are also those of `moe`'s second GEMM, and those of its first."""
    gated = gated_variants(target)
    plain = [replace(variant, gating=None, grouping="grouped") for variant in gated if variant.gating == "gated"]
    return [*plain, *(replace(variant, grouping="gathered") for variant in gated)]


def gemm_builds(target: Target, modes: Collection[str] = MODES) -> list[Loop]:
    """Each listed tile in each variant. Some share a kernel."""
    variants = (*gemm_variants(target), *gated_variants(target), *grouped_variants(target))
    return [build for variant in variants if variant.mode in modes for build in listed_builds(variant, target)]


def gemm_kernels(target: Target, modes: Collection[str]) -> list[Kernel]:
    return [kernel for build in gemm_builds(target, modes) for kernel in build.kernels]
