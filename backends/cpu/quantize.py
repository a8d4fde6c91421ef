"""The quantizers on the CPU."""

import torch
from torch import Tensor
from torch.nn import functional

from .numbers import LARGEST, round_to


def _scale_for(extent: Tensor, steps: int) -> Tensor:
    scale = extent / steps
    return scale.masked_fill(scale < torch.finfo(torch.float32).tiny, 1)


@torch.no_grad()
def quantize(
    x: Tensor,
    dtype: torch.dtype,
    segment: tuple[int, int],
    scale: Tensor | None,
    largest: int | None = None,
    peak_limit: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` is a matrix, and `scale` has an element for each `segment` of it."""
    (rows, cols), (height, width) = x.shape, segment
    padded = functional.pad(x.float(), (0, -cols % width, 0, -rows % height))
    segments = padded.reshape(-1, height, padded.shape[1] // width, width)
    if scale is None:
        peaks = segments.abs().amax((1, 3))
        scale = _scale_for(
            peaks if peak_limit is None else peaks.minimum(peak_limit.reshape(())), largest or LARGEST[dtype]
        )
    quotients = (segments / scale.float()[:, None, :, None]).reshape(padded.shape)
    quotients = quotients.clamp(-largest, largest) if largest else quotients
    return round_to(quotients[:rows, :cols].contiguous(), dtype), scale


@torch.no_grad()
def quantize_asymmetric(x: Tensor, spans_zero: bool) -> tuple[Tensor, Tensor, Tensor]:
    x = x.float().contiguous()
    least, most = x.aminmax(dim=1, keepdim=True)
    lowest, highest = least.clamp(max=0), most.clamp(min=0)
    if not spans_zero:
        is_wide = most - least > 2**-13 * (highest - lowest)
        lowest, highest = least.where(is_wide, lowest), most.where(is_wide, highest)
    scale = _scale_for(highest - lowest, 255)
    zero_point = (-128 - lowest / scale).round().nan_to_num(0)
    return quantize_with_zero_point(x, scale, zero_point), scale, zero_point.int()


@torch.no_grad()
def quantize_with_zero_point(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return round_to((x.float() / scale.float()).round() + zero_point, torch.int8)
