"""What `bimetal check` runs of AITER's calls."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.amd.aiter_manifest import AiterGemm, listed_objects
from bimetal.backends.amd.aiter_objects import is_present
from bimetal.backends.targets import Target
from bimetal.formats import count_groups
from bimetal.ops.aiter.a8w8 import gemm_a8w8_asm
from bimetal.ops.aiter.asm import gemm_asm
from bimetal.ops.core.cases import ROUNDING, Case, Inputs, check_cases
from bimetal.ops.gemm.shuffle import shuffle_weight
from bimetal.tiles.aiter import PRESENT_LAYOUT, WEIGHT_LAYOUT

_TOLERANCE = 2 * ROUNDING  # the objects round in their own ways


def _earlier_call(split_k: int, inputs: Inputs) -> list[Tensor]:
    a, b, a_scale, b_scale = inputs.problem(70, 256, 512, torch.int8)
    b, out = shuffle_weight(b, WEIGHT_LAYOUT), inputs.filled(70, 256, dtype=torch.bfloat16)
    return [gemm_a8w8_asm(a, b, a_scale, b_scale, out, inputs.normal(256), splitK=split_k)]


def _present_call(gemm: AiterGemm, inputs: Inputs) -> list[Tensor]:
    """Whole and, if it can be, split."""
    m, n, k = gemm.tile[0] + 5, 2 * gemm.tile[1], 4 * gemm.least_slice_k
    a, b, a_scale, b_scale = inputs.problem(m, n, k, gemm.dtype)
    if gemm.a_scale_order == "km":
        groups, blocks = count_groups(k), count_groups(n)
        a_scale = inputs.scale(groups, m).T
        b_scale = inputs.scale(blocks, groups) if gemm.b_scale_order == "nk" else inputs.scale(groups, blocks).T
    operands = a, shuffle_weight(b, PRESENT_LAYOUT), a_scale, b_scale
    bias = inputs.normal(n) if "bias" in gemm.arguments else None
    return [
        gemm_asm(*operands, inputs.filled(m, n, dtype=gemm.out_dtype), bias, gemm.symbol, slices)
        for slices in range(1, min(gemm.slices[1], 2) + 1)
    ]


@check_cases
def _cases(target: Target) -> Iterator[Case]:
    for split_k in (0, 2):
        yield Case("gemm_a8w8_asm", f"splitK={split_k}", functools.partial(_earlier_call, split_k), _TOLERANCE)
    for gemm in listed_objects():
        if (gemm.arch, gemm.weight_layout) == (target.name, PRESENT_LAYOUT) and is_present(gemm):
            yield Case("AITER's objects", gemm.file, functools.partial(_present_call, gemm), _TOLERANCE)
