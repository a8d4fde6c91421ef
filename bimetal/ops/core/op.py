"""What the ops share: the plan cache, and the choice between a direct call and torch's dispatcher."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_dynamo_compiling

from bimetal.tiles.selection import forget_tables

_Value = TypeVar("_Value")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_MAX_KEYS, _MAX_PLANS_PER_KEY = 4096, 8
_STATIC = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}

library = torch.library.Library("bimetal", "DEF")


class BoundedCache(dict[object, _Value]):
    """Forgets its oldest entry when full. Reading is a plain `get`, which costs less than keeping an order of use."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()

    def add(self, key: object, value: _Value) -> _Value:
        with self._lock:
            if len(self) >= self._limit and key not in self:
                del self[next(iter(self))]
            self[key] = value
        return value


_Guards = list[tuple[int, Callable[[Tensor], bool]]]  # by the argument's index
plans: BoundedCache[tuple[tuple[_Guards, Any], ...]] = BoundedCache(_MAX_KEYS)


def reload_configs() -> None:
    """Reads the tile tables, BIMETAL_CONFIGS and BIMETAL_LOOP again, and forgets every plan made from them."""
    forget_tables()
    with plans._lock:
        plans.clear()


def _after_fork() -> None:
    plans.clear()
    plans._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def find_plan(key: object, arguments: Sequence[Any]) -> Any:
    """The plan kept for `key` and arguments like these, or None.

    Arguments are alike if they have the same types, and the tensors among them the same shapes, strides, dtypes,
    devices and lazy signs. torch.compile's guards compare those far sooner than Python could read them. `key` has
    whatever else a plan depends on, and enough of the shapes that few plans share it.
    """
    for guards, plan in plans.get((key, *map(type, arguments)), ()):
        for index, is_alike in guards:  # one for each, since a guard of several fails on a tensor that is given twice
            if not is_alike(arguments[index]):
                break
        else:
            return plan
    return None


def keep_plan(key: object, arguments: Sequence[Any], plan: _Value) -> _Value:
    guards: _Guards = [
        (index, TensorGuards(value, **_STATIC).check)  # type: ignore[arg-type, call-arg]
        for index, value in enumerate(arguments)
        if isinstance(value, Tensor)
    ]
    key = (key, *map(type, arguments))
    plans.add(key, ((guards, plan), *plans.get(key, ()))[:_MAX_PLANS_PER_KEY])
    return plan


def needs_dispatcher(tensor: Any) -> bool:
    """Whether something is tracing this call. Otherwise it skips the dispatcher, which costs as much as the launch."""
    if is_dynamo_compiling() or _len_torch_dispatch_stack():
        return True
    return bool(tensor.is_meta) if type(tensor) in _PLAIN_TYPES else isinstance(tensor, Tensor)


def register_op(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines `torch.ops.bimetal.<name>`. Results carry no gradient."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"bimetal::{name}", fake, lib=library)
