"""Rounding to each type, as the kernels do it."""

import torch
from torch import Tensor

LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240}


def round_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Ties go to even, and 8-bit types saturate."""
    if dtype == torch.int8:
        return values.round().clamp(-128, 127).nan_to_num(0).to(dtype)
    if dtype in LARGEST:
        # Every NaN gets the same byte, as on a GPU.
        values = values.clamp(-LARGEST[dtype], LARGEST[dtype]).nan_to_num(torch.nan)
    return values.to(dtype)
