"""Asymmetric quantization with a scale and zero point that were fixed ahead of time."""

import torch
from torch import Tensor

from bimetal.ops.quantize import quantize


def quantize_with_zero_point(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """int8 `q = round(x / scale) + zero_point`, saturated. `scale` and `zero_point` have one element."""
    # The quantizer takes no given zero point. Shifting x by zero_point * scale instead would round differently.
    steps = (x.detach().float() / scale.reshape(())).round() + zero_point.reshape(())
    return quantize(steps, torch.int8, "tensor", 1.0)[0]
