"""quantize_: replaces a model's linear layers with 8-bit ones."""

from collections.abc import Callable
from typing import TypeVar

import torch

from bimetal.nn.linear import Linear, check_convertible
from bimetal.nn.scheme import Scheme

_Model = TypeVar("_Model", bound=torch.nn.Module)
Filter = Callable[[str, torch.nn.Linear], bool]


def _all_but_lm_head(name: str, layer: torch.nn.Linear) -> bool:
    return name.rpartition(".")[2] != "lm_head"


def quantize_(
    model: _Model, scheme: Scheme | str = "int8", filter: Filter = _all_but_lm_head, *, fast_accum: bool = False
) -> _Model:
    """Replaces `torch.nn.Linear` layers with `bimetal.nn.Linear`, one at a time and in place. Returns `model`.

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
    for names in _chosen_layers(model, scheme, filter):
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
