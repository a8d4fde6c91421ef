"""Tensors that fusing makes from a layer's own."""

import functools

import torch
from torch import Tensor


class Derived:
    """A captured graph goes on reading their memory, so when they are made again it is in the same place."""

    def __init__(self) -> None:
        self._last: dict[str, Tensor] = {}

    @functools.cached_property
    def of_joint(self) -> "Derived":
        """For the joint that begins with this layer, and that is itself made anew."""
        return Derived()

    def keep(self, key: str, new: Tensor) -> Tensor:
        last = self._last.get(key)
        if last is None or (last.shape, last.dtype, last.device) != (new.shape, new.dtype, new.device):
            self._last[key] = new
            return new
        with torch.inference_mode(last.is_inference()):
            return last.copy_(new)
