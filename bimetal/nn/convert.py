"""quantize_: replaces a model's linear layers with 8-bit ones."""

import collections
import re
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.nn.parameter import is_lazy

from bimetal.formats import FLOAT_TYPES
from bimetal.nn.linear import Linear, check_convertible
from bimetal.nn.scheme import Scheme

_Model = TypeVar("_Model", bound=torch.nn.Module)
Filter = Callable[[str, torch.nn.Linear], bool]
_LARGE_SHARE = 0.02  # of a model's weights: above its routers and short convolutions


def _all_but_lm_head(name: str, layer: torch.nn.Linear) -> bool:
    return name.rpartition(".")[2] != "lm_head"


def quantize_(
    model: _Model, scheme: Scheme | str = "int8", filter: Filter = _all_but_lm_head, *, fast_accum: bool = False
) -> _Model:
    """Replaces `torch.nn.Linear` layers with `bimetal.nn.Linear`, one at a time and in place. Returns `model`.

    Warns of large weights that it cannot convert.

    Args:
        scheme: `"int8"`, `"fp8"`, `"fp8_block"` or a `bimetal.nn.Scheme`.
        filter: Given a layer's name and the layer, says whether to replace it. By default all but `lm_head` are.
        fast_accum: As for `gemm`.
    """
    scheme = Scheme.of(scheme)
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        needed = "a module that holds layers (for one layer, use bimetal.nn.Linear.from_float)"
        raise TypeError(f"model is {type(model).__name__}; it must be {needed}")
    if not callable(filter):
        raise TypeError(f"filter is {type(filter).__name__}; it must be a function of a name and a layer")
    chosen = _chosen_layers(model, scheme, filter)
    if left := _large_unconvertible_weights(model):
        warnings.warn(f"quantize_ converts only torch.nn.Linear, and leaves in float: {'; '.join(left)}", stacklevel=2)
    for names in chosen:
        layer = Linear.from_float(model.get_submodule(names[0]), scheme, fast_accum=fast_accum)  # type: ignore[arg-type]
        for name in names:
            model.set_submodule(name, layer)
    return model


def _chosen_layers(model: torch.nn.Module, scheme: Scheme, filter: Filter) -> list[list[str]]:
    """Each layer's names: a shared one has several. Holding the layers themselves would keep their weights alive."""
    names: dict[int, list[str]] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        # A subclass may compute something else, or have a parent that reads its weight, as MultiheadAttention does.
        if type(layer) is torch.nn.Linear and filter(name, layer):
            check_convertible(name, layer, scheme)
            names.setdefault(id(layer), []).append(name)
    if not names:
        raise ValueError(f"model ({type(model).__name__}) has no torch.nn.Linear that the filter accepts; it needs one")
    return list(names.values())


def _large_unconvertible_weights(model: torch.nn.Module) -> list[str]:
    """A phrase for each, with the same weight of every block counted as one. An embedding is not multiplied by."""
    expected = {
        id(weight)
        for module in model.modules()
        if type(module) is torch.nn.Linear or isinstance(module, torch.nn.Embedding)
        for weight in module.parameters()
    }
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, weight in model.named_parameters():
        if not is_lazy(weight) and weight.dim() > 1 and weight.dtype in FLOAT_TYPES and id(weight) not in expected:
            holder = model.get_submodule(name.rpartition(".")[0])
            sizes[re.sub(r"\b\d+\b", "*", name), type(holder).__name__] += weight.numel()
    tensors = (*model.parameters(), *(module.weight for module in model.modules() if isinstance(module, Linear)))
    total = sum(tensor.numel() for tensor in tensors if not is_lazy(tensor))
    return [
        f"{name} ({holder}, {size / total:.0%} of the model's weights)"
        for (name, holder), size in sizes.most_common()
        if size >= _LARGE_SHARE * total
    ]
