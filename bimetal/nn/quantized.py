"""A layer's input, once it is quantized."""

from typing import Any

import torch
from torch import Tensor


class Quantized:
    """A fused module passes one to its layers in place of the float tensor, and it describes itself as that would."""

    def __init__(
        self, q: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype, source: Tensor | None = None
    ) -> None:
        """`source` is a tensor that it was computed from, if that needs a gradient."""
        self.q, self.scale, self.zero_point, self.dtype, self.source = q, scale, zero_point, dtype, source

    @property
    def shape(self) -> torch.Size:
        return self.q.shape

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def ndim(self) -> int:
        return self.q.ndim

    def dim(self) -> int:
        return self.q.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.q.shape if dim is None else self.q.shape[dim]
