"""Which modules of a model become 8-bit layers, given a checkpoint."""

import collections
import dataclasses
import functools
import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from bimetal.checkpoints.compressed_tensors import unsupported
from bimetal.checkpoints.files import Shards
from bimetal.checkpoints.methods import Method
from bimetal.checkpoints.naming import Route
from bimetal.checkpoints.places import HARMLESS, Places, owner_of
from bimetal.nn.choosing import is_delicate, large_float_weights, skipped
from bimetal.nn.convert import empty_replacement
from bimetal.nn.eight_bit import EightBitLayer
from bimetal.nn.scheme import Scheme


def check_something_is_asked(method: Method | None, scheme: Scheme | None) -> None:
    if method is None and scheme is None:
        raise ValueError("it has no quantization_config; pass scheme='int8', 'fp8' or 'fp8_block' to quantize it")


def check_nothing_is_missing(names: Collection[str]) -> None:
    if names:
        raise ValueError(f"the tensor {min(names)} is missing")


def _saturate(limit: float, layer: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pickles name this function."""
    return arguments[0].clamp(-limit, limit), *arguments[1:]


class Plan:
    """Making one checks the checkpoint against a model on the meta device, and gives that model empty 8-bit layers.

    The stored tensors say which layers are 8-bit already: lists of ignored layers are in their writer's names, and
    often leave out the head. `method` is None for a checkpoint in floats.
    """

    def __init__(
        self,
        model: Any,
        shards: Shards,
        conversions: list[Any],
        method: Method | None,
        scheme: Scheme | None,
        skip: Iterable[str],
        fast_accum: bool,
    ) -> None:
        self._model, self._method, self._scheme = model, method, scheme
        self._places = places = Places(model, shards, conversions)
        left_out = skipped(model, skip) | (set() if method else self._usually_left_out())
        schemes = {name: each for route in places.routes for name, each in self._choose(route, left_out).items()}
        if not schemes:
            raise ValueError(f"no torch.nn.Linear of {type(model).__name__} is to be quantized; at least one must be")
        for name, layer_scheme in schemes.items():
            model.set_submodule(name, self._empty_layer(name, layer_scheme, fast_accum))

        places.check()
        if method is None and (left := large_float_weights(model, left_out)):
            warnings.warn(f"bimetal leaves in float: {left}", stacklevel=2)

        # The routes that are ours to load, by their first target; and for each stored tensor in them, that target.
        self.routes = {route.targets[0]: route for route in places.routes if any(map(places.layer_of, route.targets))}
        self.claimed = {
            name: target
            for target, route in self.routes.items()
            for source in route.sources
            for name in places.stored(source).names.values()
        }
        unused = {name for name in places.unplaced if re.search(HARMLESS, name)}
        self.rest = shards.tensors.keys() - unused - self.claimed.keys()  # for transformers to load, or to report

    def load(self, target: str, device: torch.device) -> dict[str, Tensor]:
        return self._places.load(self.routes[target], device)

    def _usually_left_out(self) -> set[str]:
        """The head, routers, and layers whose weight is tied to another."""
        counts = collections.Counter(map(id, self._places.state.values()))
        ties = getattr(self._model, "all_tied_weights_keys", {})
        tied = {
            owner_of(name)
            for name, each in self._places.state.items()
            if counts[id(each)] > 1 or name in (*ties, *ties.values())
            if self._places.is_weight(name)
        }
        head = self._model.get_output_embeddings()
        return tied | {
            name
            for name in self._places.layouts
            if self._places.modules[name] is head or is_delicate(self._model, name)
        }

    def _choose(self, route: Route, left_out: set[str]) -> dict[str, Scheme]:
        owners = [owner_of(target) for target in route.targets if self._places.is_weight(target)]
        if self._method is None:
            return {owner: self._scheme for owner in owners if owner not in left_out and self._scheme}
        schemes = {name: self._stored_scheme(name, owner_of(route.targets[0])) for name in route.sources}
        if not (scheme := next(filter(None, schemes.values()), None)):
            return {}
        first, holder = min(route.sources), type(self._places.modules[owner_of(route.targets[0])]).__name__
        if len(owners) < len(route.targets):
            raise unsupported(f"a quantized {holder} ({first.removesuffix('.weight')})")
        if len(set(schemes.values())) > 1:
            raise unsupported(f"different schemes in the parts of {route.targets[0]}")
        if left_out.intersection(owners):
            raise ValueError(f"skip has {owners[0]}, which is stored in 8 bits; it must be stored in floats")
        self._places.stored_schemes |= dict.fromkeys(route.sources, scheme)
        if self._scheme and self._scheme.dtype != scheme.dtype:
            if scheme.dtype == torch.int8:
                raise ValueError("it is already quantized; scheme must be None or 'int8'")
            scheme = self._scheme
        elif scheme.weights == "tensor" and len(route.sources) > 1:
            scheme = dataclasses.replace(scheme, weights="channel")
        return dict.fromkeys(owners, scheme)

    def _stored_scheme(self, name: str, owner: str) -> Scheme | None:
        assert self._method
        stored, module = self._places.stored(name), self._places.modules[owner]
        is_embedding = isinstance(module, torch.nn.Embedding)
        if stored.parts["weight"].dim() < 2 or not (stored.is_8_bit or is_embedding):
            return None
        kinds = [kind.__name__ for kind in type(module).__mro__] + ["Linear"] * (not is_embedding)
        return self._method.scheme_for([name.removesuffix(".weight"), owner], kinds, stored)

    def _empty_layer(self, name: str, scheme: Scheme, fast_accum: bool) -> EightBitLayer:
        if scheme.inputs == "static" and scheme is self._scheme:
            raise ValueError("the scheme's inputs are 'static', which needs calibration; they must be measured")
        model, layer = (
            self._model,
            empty_replacement(name, self._places.modules[name], self._places.layouts[name], scheme),
        )
        layer.fast_accum = fast_accum
        in_fp32 = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        in_fp32 += (model._keep_in_fp32_modules or ()) if layer.float_dtype == torch.float16 else ()
        if any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in in_fp32):
            layer.float()
        if self._method and self._method.input_limit:
            layer.register_forward_pre_hook(functools.partial(_saturate, self._method.input_limit))
        ties = getattr(model, "all_tied_weights_keys", {})
        for target in [target for target, source in ties.items() if f"{name}.weight" in (target, source)]:
            del ties[target]
        return layer

    def hide(self, state: dict[str, Tensor]) -> None:
        """Removes what `load` gives from the model's state_dict."""
        targets = {target for route in self.routes.values() for target in route.targets}
        scales = filter(self._places.layer_of, dict(self._model.named_buffers(remove_duplicate=False)))
        for name in state.keys() & {*targets, *scales}:
            del state[name]
