"""Which of a model's modules stay in float, and saying so."""

import collections
import fnmatch
import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from bimetal.formats import FLOAT_TYPES
from bimetal.nn.eight_bit import EightBitLayer

_LARGE_SHARE = 0.02  # of a model's weights: above its routers and short convolutions


def is_delicate(model: torch.nn.Module, name: str) -> bool:
    """Whether it is part of a router, or of one of peft's adapters. They are small, and their errors count for much."""
    for part in name.split("."):
        is_router = "router" in part or (part.endswith("gate") and hasattr(model, "experts"))
        if is_router or (part != "base_layer" and hasattr(model, "base_layer")):
            return True
        model = model.get_submodule(part)
    return False


def checked_skip(skip: Any) -> list[str]:
    patterns = [] if skip is None else [skip] if isinstance(skip, str) else skip
    if not isinstance(patterns, list | tuple | set | frozenset) or not all(isinstance(each, str) for each in patterns):
        raise TypeError(f"skip is {skip!r}; it must be a list of module names")
    return list(patterns)


def skipped(model: torch.nn.Module, skip: Iterable[str]) -> set[str]:
    """The modules that have one of these in their name, as whole parts. `*` stands for anything."""
    names, found = [name for name, _ in model.named_modules(remove_duplicate=False)], set()
    for pattern in skip:
        if not (matches := {name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            raise ValueError(f"skip has {pattern!r}; it must be part of the name of a module in {type(model).__name__}")
        found |= matches
    return found


def large_float_weights(model: torch.nn.Module, expected_modules: Collection[str]) -> str:
    """A phrase for each, with the same weight of every block as one. An embedding is not multiplied by."""
    expected = {
        id(weight)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding | EightBitLayer) or name in expected_modules
        for weight in module.parameters()
    }
    weights = {name: weight for name, weight in model.named_parameters() if not is_lazy(weight)}
    sizes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, weight in weights.items():
        if weight.dim() > 1 and weight.dtype in FLOAT_TYPES and id(weight) not in expected:
            holder = model.get_submodule(name.rpartition(".")[0])
            sizes[re.sub(r"\b\d+\b", "*", name), type(holder).__name__] += weight.numel()
    total = sum(weight.numel() for weight in weights.values())
    return "; ".join(
        f"{name} ({holder}, {size / total:.0%} of the model's weights)"
        for (name, holder), size in sizes.most_common()
        if size >= _LARGE_SHARE * total
    )
