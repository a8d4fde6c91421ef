"""Plans. A planner checks a call and does all that it can ahead; its plan then serves every call that is alike.

A planner's parameters are operands or settings. Operands are those that take a tensor or a float, and any others named
as `varying`. The plan is given them, in their order, and must keep none. Calls are alike if they agree in:

- the type of each argument, and the value of each setting;
- each tensor's shape, strides, dtype, device and offset from 16 bytes;
- whether each float is its default.
"""

import functools
import inspect
import operator
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar, get_args

from torch import Tensor

from bimetal.backends.torch_internals import likeness_test
from bimetal.ops.core.overlap import guarding_writes
from bimetal.tiles.selection import forget_tables

_Result = TypeVar("_Result")
Plan = Callable[..., _Result]
Arguments = tuple[Any, ...]  # one for each of the planner's parameters

_MAX_KEYS, _MAX_PLANS_PER_KEY = 4096, 8


@functools.lru_cache(maxsize=_MAX_KEYS)
def plans_under(*key: object) -> list[tuple[Callable[..., bool], Plan[Any]]]:
    """Each with the test of its tensors, which compares them far sooner than Python could read them into a key."""
    return []


def reload_configs() -> None:
    """Reads the tile tables, BIMETAL_CONFIGS and BIMETAL_LOOP again, and forgets every plan made from them."""
    forget_tables()
    plans_under.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=plans_under.cache_clear)


def takes(parameter: inspect.Parameter, kind: type) -> bool:
    return parameter.annotation is kind or kind in get_args(parameter.annotation)


def _picker(are_picked: Iterable[bool]) -> Callable[[Arguments], Arguments]:
    indices = [index for index, is_picked in enumerate(are_picked) if is_picked]
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def planned(
    planner: Callable[..., Plan[_Result]], writes: Collection[str] = (), varying: Collection[str] = ()
) -> Callable[[Arguments], _Result]:
    """A function that finds or makes the plan for its arguments, and runs it. The first argument is a tensor."""
    parameters = inspect.signature(planner).parameters
    are_operands = [takes(each, Tensor) or takes(each, float) or each.name in varying for each in parameters.values()]
    operands_of, settings_of = _picker(are_operands), _picker(not is_operand for is_operand in are_operands)
    floats_of = _picker(type(each.default) is float for each in parameters.values())
    defaults = floats_of(tuple(each.default for each in parameters.values()))

    @functools.cache
    def tensor_picker(*types: type) -> Callable[[Arguments], Arguments]:
        """There is one for each op and set of types, so it stands for them in a key."""
        return _picker(issubclass(kind, Tensor) for kind in types)

    def make_plan(arguments: Arguments) -> Plan[_Result]:
        plan = planner(**dict(zip(parameters, arguments, strict=True)))
        samples = dict(operands_of(tuple(zip(parameters, arguments, strict=True))))
        return guarding_writes(plan, samples, writes)

    def run(arguments: Arguments) -> _Result:
        try:
            first, tensors_of = arguments[0], tensor_picker(*map(type, arguments))
            tensors = tensors_of(arguments)
            key = [tensor.numel() << 4 | tensor.data_ptr() & 15 for tensor in tensors]
            if defaults:
                key += map(operator.eq, floats_of(arguments), defaults)
            plans = plans_under(tensors_of, first.shape, first.get_device(), settings_of(arguments), *key)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            make_plan(arguments)  # says which argument is not what it should be
            raise
        plan: Plan[_Result]
        for are_alike, plan in plans:
            if are_alike(*tensors):
                return plan(*operands_of(arguments))
        plan = make_plan(arguments)
        plans[:] = (likeness_test(*tensors), plan), *plans[: _MAX_PLANS_PER_KEY - 1]
        return plan(*operands_of(arguments))

    return run
