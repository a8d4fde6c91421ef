"""Where a stored tensor goes in a model, and back, by transformers' own tables.

From version 5 these are renamings, and converters that split, stack or transpose. Before, they were only renamings.
"""

import copy
import importlib.util
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor


class Route(NamedTuple):
    """The stored tensors that one converter turns into tensors of the model, or one that only gets another name."""

    targets: list[str]
    sources: dict[str, str]  # each one's pattern in the converter
    converter: Any = None

    @property
    def is_in_pieces(self) -> bool:
        return self.converter is not None and _stacks_experts(self.converter)

    @property
    def transposition(self) -> Any:
        operations = self.converter.operations if self.converter else []
        return operations[0] if [type(each).__name__ for each in operations] == ["Transpose"] else None

    def convert(self, model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Empties `tensors`, so that each is freed once it is used."""
        if self.converter is None:
            return {self.targets[0]: tensors.popitem()[1]}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.targets[0], name, pattern, tensors.pop(name))
        results = converter.convert(self.targets[0], model=model, config=model.config)
        results = results[0] if isinstance(results, tuple) else results
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def has_conversions() -> bool:
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


def conversions_of(model: Any) -> list[Any]:
    if not has_conversions():
        return []
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def is_converter(conversion: Any) -> bool:
    return hasattr(conversion, "operations")


def _stacks_experts(converter: Any) -> bool:
    """Which are stored one by one, each as three linear layers."""
    return "experts.*" in converter.source_patterns[0]


def own_stackers(model: Any) -> list[Any]:
    """The converters by which transformers reads this model's experts, if they are published one by one."""
    return [each for each in conversions_of(model) if is_converter(each) and _stacks_experts(each)]


def usual_stackers() -> list[Any]:
    """For any model's experts, stored one by one under the names that llm-compressor gives them."""
    from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

    stackers = []
    for part, suffix in (("weight", ""), ("bias", "_bias")):
        gate, up, down = (f".experts.*.{name}_proj.{part}" for name in ("gate", "up", "down"))
        stackers += [
            WeightConverter(
                [gate, up], f".experts.gate_up_proj{suffix}", operations=[MergeModulelist(0), Concatenate(1)]
            ),
            WeightConverter(down, f".experts.down_proj{suffix}", operations=[MergeModulelist(0)]),
        ]
    return stackers


def renamed(name: str, conversions: Iterable[Any]) -> str:
    for renaming in conversions:
        name = name if is_converter(renaming) else renaming.rename_source_key(name)[0]
    return name


def _candidates(model: Any, name: str, renamings: list[Any], converters: list[Any]) -> Iterator[tuple[str, str, Any]]:
    """Names that the model may have for a stored tensor, each with the pattern and the converter that lead there."""
    target = renamed(name, renamings)
    for converter in converters:
        converted, pattern = converter.rename_source_key(target)
        if pattern:
            yield converted, pattern, converter
    yield target, "", None
    yield name, "", None
    for old, new in getattr(model, "_checkpoint_conversion_mapping", {}).items():  # before version 5
        yield re.sub(old, new, name), "", None


def routes(model: Any, names: Collection[str], conversions: list[Any]) -> list[Route]:
    """Those that end in the model, in its order."""
    found: dict[str, Route | None] = dict.fromkeys(model.state_dict())
    converters = [*filter(is_converter, conversions), *(usual_stackers() if has_conversions() else [])]
    prefix = f"{model.base_model_prefix}."
    for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name)):
        matches = (
            (place, pattern, converter)
            for target, pattern, converter in _candidates(model, name, conversions, converters)
            for place in (target.removeprefix(prefix), prefix + target, target)
            if place in found
        )
        for place, pattern, converter in itertools.islice(matches, 1):
            outputs = converter.target_patterns if converter else [place]
            route = found[place] or Route([place.replace(outputs[0], output) for output in outputs], {}, converter)
            if route.sources and None in (converter, route.converter):
                raise ValueError(
                    f"{min(route.sources)} and {name} are both stored; only one may be, as both are {place}"
                )
            found[place], route.sources[name] = route, pattern
    return list(filter(None, found.values()))
