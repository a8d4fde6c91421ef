"""A model's own code was written for float layers: it multiplies by `layer.weight`, casts to its dtype, or scales it.

So to that code, and only to it, a layer that took a float layer's place shows the float weight that it stands for.
"""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from bimetal.backends.torch_internals import callers, constant_in_a_trace, version_of

_OURS = (f"{Path(__file__).parents[1]}{os.sep}", torch.nn.modules.module.__file__)
_MOVERS = re.compile(r"[/\\](torch|accelerate|transformers)[/\\]")  # their other classes load, offload or shard weights
_DESCRIPTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point}
_DESCRIPTIONS |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "requires_grad")}


@constant_in_a_trace
def is_asked_by_a_model(is_traced: bool) -> bool:
    """Whether `weight` is read by a module's method, directly or through helpers, none of which knows of scales."""
    for code, type_of in callers(is_traced):
        if code.co_filename.startswith(_OURS) or "weight_scale" in code.co_names:
            return False
        first = code.co_varnames[0] if code.co_argcount else ""
        is_method = first in ("self", "cls")
        if (is_method or (first and "forward" in code.co_name)) and issubclass(type_of(first), torch.nn.Module):
            return code.co_name != "__init__"
        if is_method and _MOVERS.search(code.co_filename):
            return False
    return is_traced  # a trace may have begun below the method


def dequantized(layer: Any) -> Tensor:
    weight: Tensor = layer.scheme.dequantize(*layer.operands()[:2]).to(layer.float_dtype)
    return weight.T if layer.was_transposed else weight


def _store(layer: Any, weight: Tensor) -> None:
    if layer.was_transposed:  # peft takes the layer for a torch.nn.Linear, and would add an adapter the wrong way round
        raise RuntimeError("the weight of a quantized Conv1D cannot be written; change it before quantizing")
    for held, new in zip(layer.operands()[:2], layer.scheme.quantize(weight), strict=True):
        held.copy_(new)


class FloatWeight(Tensor):
    """Holds nothing, so its dtype and shape are free. An op gets it dequantized, and what it writes is quantized."""

    _is_hf_initialized = True  # or transformers would fill it with random numbers
    layer: Any

    @classmethod
    def of(cls, layer: Any) -> "FloatWeight":
        shape = layer.operands()[0].shape[:: -1 if layer.was_transposed else 1]
        weight = torch.empty(shape, dtype=layer.float_dtype, device="meta").as_subclass(cls)
        weight.layer = layer
        return weight

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.layer.operands()[0].device  # type: ignore[no-any-return]

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value.detach())

    def detach(self) -> Tensor:
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        made = []

        def materialize(value: Any) -> Any:
            if not isinstance(value, FloatWeight):
                return value
            with torch.inference_mode(False):  # in which writes are not counted
                weight = dequantized(value.layer)
            made.append((value.layer, weight, version_of(weight)))
            return weight

        args, kwargs = map_aggregate((args, kwargs or {}), materialize)
        result = func(*args, **kwargs)
        for layer, weight, version in made:
            if version_of(weight) != version and not weight.is_meta:
                _store(layer, weight)
        return result
