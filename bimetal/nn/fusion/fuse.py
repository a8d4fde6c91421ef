"""fuse_, and the modules that it leaves."""

import collections
import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.compiler import is_compiling

from bimetal.backends.torch_internals import are_tensors_unread
from bimetal.nn.eight_bit import EightBitLayer
from bimetal.nn.fusion.finder import Finder
from bimetal.nn.fusion.joint import JOINED_PARTS, seeming_whole
from bimetal.nn.fusion.reading import Reading
from bimetal.nn.fusion.source import Edits, edited
from bimetal.nn.fusion.steps import Gate, Projections
from bimetal.nn.fusion.watch import Watch, unfused_class
from bimetal.nn.linear import Linear

_Model = TypeVar("_Model", bound=torch.nn.Module)
_log = logging.getLogger(__name__)


class _Fusion(NamedTuple):
    watch: Watch
    steps: list[Callable[..., Any]]
    notes: list[str]


def fuse_(model: _Model) -> _Model:
    """Fuses the work around a model's `bimetal.nn.Linear` layers, in place. Returns `model`.

    Layers with one input become one GEMM, a gate with its two layers becomes a gated GEMM, and an RMS norm that feeds
    only such layers quantizes for them. What was fused is logged, printed with the model, and listed by `fusions`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is {type(model).__name__}; it must be a torch.nn.Module")
    layers = [child for module in model.modules() for child in module.children() if isinstance(child, Linear)]
    eight_bit_layers = _layers_of(model)
    if all(layer is model for layer in eight_bit_layers):
        raise ValueError(
            f"model ({type(model).__name__}) holds no bimetal.nn.Linear; call bimetal.quantize_ on it first"
        )
    for layer in eight_bit_layers:  # first, since a norm quantizes to the dtype that its layers multiply
        layer.recode_()
    holders = collections.Counter(layer.weight.data_ptr() for layer in layers)
    for module in model.modules():
        if any(isinstance(each, Linear) for each in module.modules()) and not isinstance(module, Linear):
            own = [(name, child) for name, child in module.named_children() if isinstance(child, Linear)]
            _fuse(module, shared={name for name, layer in own if holders[layer.weight.data_ptr()] > 1})
    counts = collections.Counter(re.sub(r"\.\d+\b", ".*", line) for line in fusions(model))
    _log.info("Fused %s", "".join(f"\n  {count} x {line}" for line, count in counts.items()) or "nothing")
    return model


def fusions(model: torch.nn.Module) -> list[str]:
    """A line for each fusion that is in effect."""
    fused = ((name, module) for name, module in model.named_modules() if isinstance(module, _Fused))
    return [f"{name or 'model'}: {note}" for name, module in fused for note in module._notes()]


def joined_layers(module: torch.nn.Module) -> list[Sequence[Linear]]:
    """The groups of its children that `fuse_` would make one GEMM each. It is for a module on the meta device."""
    steps = Finder(reading, ()).steps if (reading := Reading.of(module)) else []
    return [step.layers for step in steps if isinstance(step, Projections | Gate)]


def _layers_of(module: torch.nn.Module) -> list[EightBitLayer]:
    return [each for each in module.modules() if isinstance(each, EightBitLayer)]


def _fuse(module: torch.nn.Module, shared: Collection[str]) -> None:
    kind, fusion = unfused_class(module), None
    edits: Edits = ()
    has_values = not any(each.weight.is_meta for each in module.modules() if isinstance(each, Linear))
    if has_values and (reading := Reading.of(module)):
        with torch.inference_mode(False), torch.no_grad():
            found = Finder(reading, shared)
        if edits := tuple(found.edits):
            fusion = _Fusion(found.watch, found.steps, found.notes)
    if not isinstance(module, _Fused):
        if fusion is None:
            return
        module.register_load_state_dict_post_hook(_fuse_again)
    vars(module).update(_fusion=fusion, _shared_layers=shared)
    module.__class__ = _fused_class(kind, kind.forward, edits)


def _fuse_again(module: Any, _incompatible_keys: object = None) -> None:
    """Pickles name this function."""
    for layer in _layers_of(module):
        if not layer.recoded():
            layer.recode_()
    _fuse(module, module._shared_layers)


def _blank(kind: Any) -> torch.nn.Module:
    """Pickles name this function."""
    return object.__new__(_fused_class(kind, kind.forward, ()))


class _Fused(torch.nn.Module):
    """A fused module keeps its children and its state. Only its class changes, to a subclass with another forward."""

    _fusion: _Fusion | None
    _shared_layers: Collection[str]

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """`to`, `half` and the like give each layer tensors of its own again."""
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        _fuse_again(self)
        return self

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        state = super().state_dict(*arguments, **keywords)
        layers = [name for name, child in self.named_children() if isinstance(child, Linear)]
        for name, part in itertools.product(set(layers) - set(self._shared_layers), JOINED_PARTS):
            if (key := f"{keywords.get('prefix', '')}{name}.{part}") in state and not keywords.get("keep_vars"):
                state[key] = seeming_whole(state[key])
        return state

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (unfused_class(self),), {**self.__getstate__(), "_fusion": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not are_tensors_unread():
            _fuse_again(self)

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._fusion = None
        return replica

    def _notes(self) -> list[str]:
        return self._fusion.notes if self._fusion and self._fusion.watch.holds() else []

    def extra_repr(self) -> str:
        return "\n".join(filter(None, [super().extra_repr(), *(f"fused: {note}" for note in self._notes())]))


@functools.cache
def _fused_class(kind: Any, original: Any, edits: Edits) -> type[torch.nn.Module]:
    """Layers that were fused alike share it, and so what torch.compile makes of it."""
    fused = edited(original, edits) if edits else original

    @functools.wraps(original)
    def forward(self: _Fused, *arguments: Any, **keywords: Any) -> Any:
        if (fusion := self._fusion) is not None:
            if kind.forward is original and fusion.watch.holds():
                return fused(self, *arguments, **keywords)
            if not is_compiling() and not fusion.watch.has_same_members():
                self._fusion = None  # it would keep the old weights alive
        return kind.forward(self, *arguments, **keywords)

    members = {"forward": forward, "unfused_class": kind, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind.__name__, (_Fused, kind), members)
