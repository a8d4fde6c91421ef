"""quantize_: replaces a model's linear layers and experts with 8-bit ones."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from bimetal.backends.torch_internals import hooks_of
from bimetal.nn.choosing import checked_skip, is_delicate, large_float_weights, skipped
from bimetal.nn.eight_bit import EightBitLayer, check_convertible
from bimetal.nn.experts import Experts
from bimetal.nn.layouts import REPARAMETRIZING_HOOKS, Layout, layout_of
from bimetal.nn.linear import Linear
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_flag

_Model = TypeVar("_Model", bound=torch.nn.Module)
Filter = Callable[[str, torch.nn.Linear], bool]


def _all_but_lm_head(name: str, layer: torch.nn.Linear) -> bool:
    return name.removesuffix(".base_layer").rpartition(".")[2] != "lm_head"


def quantize_(
    model: _Model,
    scheme: Scheme | str = "int8",
    filter: Filter = _all_but_lm_head,
    *,
    skip: Sequence[str] | None = None,
    experts: bool | None = None,
    fast_accum: bool = False,
) -> _Model:
    """Replaces linear layers and experts with `bimetal.nn`'s, one at a time and in place. Returns `model`.

    Warns of large weights that it leaves in float unasked.

    Args:
        scheme: `"int8"`, `"fp8"`, `"fp8_block"` or a `bimetal.nn.Scheme`.
        filter: Given each `torch.nn.Linear` and its name, says whether to replace it; no other linear layer then is.
            By default all are, but for `lm_head`, routers and adapters.
        skip: Names of modules to leave in float, or parts of names.
        experts: Whether to replace the experts of a transformers model. By default they are if there is no `filter`.
        fast_accum: As for `gemm`.
    """
    scheme = Scheme.of(scheme)
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        needed = "a module that holds layers (for one layer, use bimetal.nn.Linear.from_float)"
        raise TypeError(f"model is {type(model).__name__}; it must be {needed}")
    if not callable(filter):
        raise TypeError(f"filter is {type(filter).__name__}; it must be a function of a name and a layer")
    if experts is not None:
        check_flag("experts", experts)
    left_out, has_filter = skipped(model, checked_skip(skip)), filter is not _all_but_lm_head

    def verdict(name: str, module: Any, layout: Layout) -> bool | None:
        """None if the caller has not said."""
        if name in left_out:
            return False
        if layout.activation and name.endswith(".base_layer"):  # peft adds to their weights in every call
            return None
        if layout.activation:
            return None if experts is None and has_filter else experts is not False
        if has_filter:
            return bool(filter(name, module)) if isinstance(module, torch.nn.Linear) else None
        return filter(name, module) and not is_delicate(model, name)

    # A shared layer has several names. Holding the layers themselves would keep their weights alive.
    chosen, decided = dict[int, list[str]](), set(left_out)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (layout := layout_of(module)) and (is_wanted := verdict(name, module, layout)) is not None:
            decided.add(name)
            if is_wanted:
                _check_replaceable(name, module, layout, scheme)
                chosen.setdefault(id(module), []).append(name)
    del module
    if not chosen:
        raise ValueError(f"model ({type(model).__name__}) has no torch.nn.Linear that the filter accepts; it needs one")
    if left := large_float_weights(model, decided):
        warnings.warn(f"quantize_ leaves in float: {left}", stacklevel=2)
    for names in chosen.values():
        layer = _replacement(model.get_submodule(names[0]), scheme, fast_accum)
        for name in names:
            model.set_submodule(name, layer)
    return model


def empty_replacement(name: str, module: Any, layout: Layout, scheme: Scheme) -> EightBitLayer:
    try:
        return (Experts if layout.activation else Linear)._like(module, layout, scheme)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _check_replaceable(name: str, module: Any, layout: Layout, scheme: Scheme) -> None:
    if hasattr(module, "_hf_hook") and any(tensor.is_meta for tensor in module.parameters()):
        needed = "quantize before offloading, or while loading with bimetal.BimetalConfig"
        raise ValueError(f"{name} is offloaded; its weight must be in memory, so {needed}")
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        raise ValueError(f"{name} has had its forward replaced; it must run its own, or be skipped")
    check_convertible(name, module, layout, scheme)
    empty_replacement(name, module, layout, scheme)


def _replacement(module: Any, scheme: Scheme, fast_accum: bool) -> EightBitLayer:
    kind = Experts if hasattr(module, "gate_up_proj") else Linear
    layer = kind.from_float(module, scheme, fast_accum=fast_accum)
    # The dictionaries themselves move over, so that a hook's handle still removes it.
    for name, hooks in hooks_of(module).items():
        kept = {key: hook for key, hook in hooks.items() if not isinstance(hook, REPARAMETRIZING_HOOKS)}
        vars(layer)[name] = hooks if len(kept) == len(hooks) else type(hooks)(kept)
    if hasattr(module, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, module._hf_hook)
    return layer
