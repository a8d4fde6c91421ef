"""The GEMM on the CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from .numbers import round_to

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


@torch.no_grad()
def gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    *,
    block: int | None,
    a_zero_point: Tensor | None,
    alpha: float,
    bias: Tensor | None,
    beta: float,
    previous: Tensor | None,
    activation: str | None,
    out_scale: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """Every tensor has three dimensions, any of which may be 1: batch, rows of `a` or `b`, and K or its groups."""
    tokens = a.double() if a_zero_point is None else a.double() - a_zero_point
    if block:
        y = _sums(tokens * a_scale.repeat_interleave(block, 2)[..., : a.shape[2]], b, b_scale, block)
    else:
        y = _sums(tokens, b) * a_scale.float() * b_scale.float().mT
    y *= alpha
    if bias is not None:
        y += bias.float().mT
    if previous is not None:
        y += previous.float() * beta
    if activation == "gelu":
        # The tanh form, written so that it does not cancel for negative y.
        y *= torch.sigmoid((8 / torch.pi) ** 0.5 * (y + 0.044715 * y**3))
    elif activation == "silu":
        y = functional.silu(y)
    elif activation == "relu":
        y = y.masked_fill(y < 0, 0)
    return round_to(y if out_scale is None else y * out_scale.float(), out_dtype)


def unshuffle(weight: Tensor, group_rows: int) -> Tensor:
    """`weight` is the first K columns of an [N, row length] buffer in shuffle_weight's (`group_rows`, 16) layout."""
    (n, k), length = weight.shape, weight.stride(0)
    chunks = -(-k // 16)
    sizes, strides = (n // group_rows, group_rows, chunks, 16), (group_rows * length, 16, 16 * group_rows, 1)
    return weight.as_strided(sizes, strides).reshape(n, 16 * chunks)[:, :k]
