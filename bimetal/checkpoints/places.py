"""A checkpoint's tensors beside their places in a model: checking that they fit, and reading those of our layers."""

import collections
import re
from typing import Any

import torch
from torch import Tensor

from bimetal.checkpoints.files import Shards
from bimetal.checkpoints.naming import Route, routes
from bimetal.checkpoints.stored import Parts, Stored, for_layer, quantized
from bimetal.nn.eight_bit import EightBitLayer
from bimetal.nn.host_memory import return_freed_memory
from bimetal.nn.layouts import Layout, layout_of
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.refusals import one_of, shape_error

# What only an 8-bit KV cache or attention would use, and fbgemm's copy of a setting in its config.
HARMLESS = r"\.((k|v|q|kv|prob)_(scale|zero_point|bias)|(prob_)?output_(scale|zero_point)|input_scale_ub)$"


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


class Places:
    """It is made while the model is in floats, on the meta device, and remembers it so."""

    def __init__(self, model: Any, shards: Shards, conversions: list[Any]) -> None:
        self._model, self._shards = model, shards
        self.modules, self.state = dict(model.named_modules(remove_duplicate=False)), model.state_dict(keep_vars=True)
        self.layouts = {name: layout for name, module in self.modules.items() if (layout := layout_of(module))}
        self.routes = routes(model, shards.tensors, conversions)
        self.unplaced = shards.tensors.keys() - {name for route in self.routes for name in route.sources}
        self.stored_schemes: dict[str, Scheme] = {}  # of each stored weight that is in 8 bits

    def stored(self, name: str) -> Stored:
        return Stored.find(self._shards.tensors, name)

    def is_weight(self, target: str) -> bool:
        owner, _, part = target.rpartition(".")
        return owner in self.layouts and part in self.layouts[owner].weight_names

    def layer_of(self, target: str) -> EightBitLayer | None:
        """If the tensor is ours to read. transformers reads a linear layer's bias."""
        layer = self._model.get_submodule(owner_of(target))
        return layer if isinstance(layer, EightBitLayer) and not target.endswith(".bias") else None

    def check(self) -> None:
        """transformers would cast 8-bit codes to floats, and pass over a tensor that changes a layer's result."""
        tensors, layers, companions = self._shards.tensors, set(), set[str]()
        for route in self.routes:
            like, counts = self.state[route.targets[0]], collections.Counter(route.sources.values())
            for pattern in route.converter.source_patterns if route.is_in_pieces else ():
                if counts[pattern] < len(like):
                    missing = f"{len(like) - counts[pattern]} of the {len(like)} tensors {pattern}"
                    raise ValueError(f"{missing} are missing, for {route.targets[0]}")
            for name in route.sources:
                if self.is_weight(route.targets[0]):
                    self.stored(name).check(self._shards.read, self.stored_schemes.get(name))
                    companions.update(self.stored(name).names.values())
                    layers.add(owner_of(name))
                elif like.is_floating_point() and tensors[name].itemsize == 1 and tensors[name].dim() > 1:
                    given = one_of([tensors[name].dtype])
                    raise ValueError(f"{name} is {given}; by the config it must be {one_of([like.dtype])}")
                if route.converter is None and tensors[name].shape != like.shape:
                    raise shape_error(name, tensors[name], str(list(like.shape)))
        for name in sorted(self.unplaced - companions):
            if owner_of(name) in layers and not re.search(HARMLESS, name):
                part = name.rpartition(".")[2]
                raise ValueError(f"{name} is stored, but by the config that layer has no {part}")

    def load(self, route: Route, device: torch.device) -> dict[str, Tensor]:
        """What a route gives the model, by name. No float weight outlives the call."""
        state = {}
        for name, parts in self._read(route, device).items():
            like, (owner, _, part) = self.state[name], name.rpartition(".")
            if (layer := self.layer_of(name)) is None:  # it is stored together with one of ours
                state[name] = parts["weight"].to(device, like.dtype, copy=True)
                continue
            held = layer.state_dict()
            if parts["weight"].shape != held[part].shape:
                raise shape_error(f"the stored {name}", parts["weight"], str(list(held[part].shape)))
            if self.is_weight(name):
                parts = quantized(parts, layer.scheme, layer.float_dtype or like.dtype, device)
                parts = for_layer(name, parts, layer.scheme)
            for each, tensor in parts.items():
                key = each if part == "weight" else f"{part}_{each}".replace("_weight", "")
                state[f"{owner}.{key}"] = tensor.to(device, held[key].dtype).contiguous()
        return state

    def _read(self, route: Route, device: torch.device) -> dict[str, Parts]:
        """For each target, in our layers' layout if it is ours."""
        first, read = route.targets[0], self._shards.read
        like, stored = self.state[first], self._shards.tensors[min(route.sources)]
        layout = Layout() if route.is_in_pieces else self.layouts.get(owner_of(first), Layout())
        flips = bool(route.transposition) and not (route.transposition.check_dims and stored.shape == like.shape)

        by_part: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for name in route.sources:
            parts = self.stored(name).read(read, self.stored_schemes.get(name), layout.is_transposed != flips)
            if route.is_in_pieces and self.is_weight(first) and (layer := self.layer_of(first)):
                parts = quantized(parts, layer.scheme, like.dtype, device)  # so that no stack of floats is made
            for part, tensor in parts.items():
                by_part[part][name] = tensor
            return_freed_memory()

        results: dict[str, Parts] = collections.defaultdict(dict)
        for part, tensors in by_part.items():
            way = route._replace(converter=None) if route.transposition and part != "weight" else route
            for name, tensor in way.convert(self._model, tensors).items():
                arrange = layout.arranged if part == "weight" else layout.ordered
                results[name][part] = arrange(name.rpartition(".")[2], tensor) if self.layer_of(name) else tensor
        return results
