"""The CPU backend: the kernels' numerics in plain torch. It is for correctness, not for speed."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 128
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240}
_WEIGHT_ELEMENTS_AT_ONCE = 1 << 24  # bounds the float64 copy


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Ties go to even, and 8-bit types saturate."""
    if dtype == torch.int8:
        return values.round().clamp(-128, 127).nan_to_num(0).to(dtype)
    if dtype in LARGEST:
        # Every NaN gets the same byte, as on a GPU.
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype]).nan_to_num(torch.nan)
    return values.to(dtype)


def _sums(a: Tensor, b: Tensor, b_scale: Tensor | None) -> Tensor:
    """In float64, where int8 sums are exact. `b_scale` has block scales, if any."""
    k = b.shape[-1]
    step = max(1, _WEIGHT_ELEMENTS_AT_ONCE // (b.shape[0] * k * GROUP)) * GROUP
    parts = []
    for first in range(0, b.shape[1], step):
        rows = b[:, first : first + step].double()
        if b_scale is not None:
            scales = b_scale[:, first // GROUP : (first + step) // GROUP].double()
            rows *= scales.repeat_interleave(GROUP, 1)[:, : rows.shape[1]].repeat_interleave(GROUP, 2)[..., :k]
        parts.append((a @ rows.mT).float() + 0.0)  # a lone product may be -0, which a sum that starts at 0 is not
    return torch.cat(parts, -1)


@torch.no_grad()
def gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    *,
    block_scales: bool,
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
    if block_scales:
        y = _sums(tokens * a_scale.repeat_interleave(GROUP, 2)[..., : a.shape[2]], b, b_scale)
    else:
        y = _sums(tokens, b, None) * a_scale.float() * b_scale.float().mT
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


def _scale_for(extent: Tensor, steps: int) -> Tensor:
    scale = extent / steps
    return scale.masked_fill(scale < torch.finfo(torch.float32).tiny, 1)


@torch.no_grad()
def quantize(x: Tensor, dtype: torch.dtype, segment: tuple[int, int], scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """`x` is a matrix, and `scale` has an element for each `segment` of it."""
    (rows, cols), (height, width) = x.shape, segment
    padded = functional.pad(x.float(), (0, -cols % width, 0, -rows % height))
    segments = padded.reshape(-1, height, padded.shape[1] // width, width)
    if scale is None:
        scale = _scale_for(segments.abs().amax((1, 3)), LARGEST[dtype])
    quotients = (segments / scale.float()[:, None, :, None]).reshape(padded.shape)
    return round_to(quotients[:rows, :cols].contiguous(), dtype), scale


@torch.no_grad()
def quantize_asymmetric(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = x.float().contiguous()
    lowest, highest = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    scale = _scale_for(highest - lowest, 255)
    zero_point = (-128 - lowest / scale).round().nan_to_num(0)
    return quantize_with_zero_point(x, scale, zero_point), scale, zero_point.int()


@torch.no_grad()
def quantize_with_zero_point(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return round_to((x.float() / scale.float()).round() + zero_point, torch.int8)


def unshuffle(weight: Tensor, group_rows: int) -> Tensor:
    """`weight` is the first K columns of an [N, row length] buffer in shuffle_weight's (`group_rows`, 16) layout."""
    (n, k), length = weight.shape, weight.stride(0)
    chunks = -(-k // 16)
    sizes, strides = (n // group_rows, group_rows, chunks, 16), (group_rows * length, 16, 16 * group_rows, 1)
    return weight.as_strided(sizes, strides).reshape(n, 16 * chunks)[:, :k]
