"""The GEMM on the CPU."""

import torch
from torch import Tensor

_WEIGHT_ELEMENTS_AT_ONCE = 1 << 24  # bounds the float64 copy


def _sums(a: Tensor, b: Tensor, b_scale: Tensor | None = None, block: int = 1) -> Tensor:
    """In float64, where int8 sums are exact. `b_scale` has a scale for each square `block`, if any."""
    k = b.shape[-1]
    step = max(1, _WEIGHT_ELEMENTS_AT_ONCE // (b.shape[0] * k * block)) * block
    parts = []
    for first in range(0, b.shape[1], step):
        rows = b[:, first : first + step].double()
        if b_scale is not None:
            scales = b_scale[:, first // block : (first + step) // block].double()
            rows *= scales.repeat_interleave(block, 1)[:, : rows.shape[1]].repeat_interleave(block, 2)[..., :k]
        parts.append((a @ rows.mT).float() + 0.0)  # a lone product may be -0, which a sum that starts at 0 is not
    return torch.cat(parts, -1)


def product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, zero_point: Tensor | None, block: int) -> Tensor:
    """Every tensor has three dimensions, any of which may be 1: batch, rows of `a` or `b`, and K or its groups.

    `block` is the side of a block of scales, or 0.
    """
    tokens = a.double() if zero_point is None else a.double() - zero_point
    if block:
        return _sums(tokens * a_scale.repeat_interleave(block, 2)[..., : a.shape[2]], b, b_scale, block)
    return _sums(tokens, b) * a_scale.float() * b_scale.float().mT


def unshuffle(weight: Tensor, group_rows: int) -> Tensor:
    """`weight` is the first K columns of an [N, row length] buffer in shuffle_weight's (`group_rows`, 16) layout."""
    (n, k), length = weight.shape, weight.stride(0)
    chunks = -(-k // 16)
    sizes, strides = (n // group_rows, group_rows, chunks, 16), (group_rows * length, 16, 16 * group_rows, 1)
    return weight.as_strided(sizes, strides).reshape(n, 16 * chunks)[:, :k]
