"""Plans. A planner checks a call and does all that it can ahead; its plan then serves every call that is alike.

A planner's parameters are operands or settings. Operands are those that take a tensor or a float, and any others named
as `varying`. The plan is given them, in their order, and must keep none. Calls are alike if they agree in:

- the type of each argument, and the value of each setting;
- each tensor's shape, strides, dtype, device and offset from 16 bytes;
- whether each float is its default.
"""

import functools
import inspect
import os
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any, TypeVar, get_args

from torch import Tensor

from bimetal.backends.torch_internals import likeness_test
from bimetal.ops.core.generate import generate, listed
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.memory import check_storage, guarding_writes, has_own_memory
from bimetal.tiles.selection import forget_tables

_Result = TypeVar("_Result")
Plan = Callable[..., _Result]

_MAX_KEYS, _MAX_PLANS_PER_KEY = 4096, 8
# There is one such function for each op and set of types, so in a key it stands for both.
# Its own names start with an underscore, to leave such as `key` to the op's parameters.
_RUN = """
    try:
        _key = _run, {first}.shape, {first}.get_device(), {key}
        _kept = _plans.get(_key, ())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        _make_plan({arguments})  # says which argument is not what it should be
        raise
    for _are_alike, _plan in _kept:
        if _are_alike({tensors}):
            return _plan({operands})
    return _keep(_key, _make_plan({arguments}), {tensors})({operands})
"""
# A freed tensor has its offset for an address, which no GPU's is.
_ADDRESS = "_at & 15 if (_at := {}.data_ptr()) > 0xFFFFFFFF else (_at & 15, not _at)"

# Each with the test of its tensors, which compares them far sooner than Python could read them into a key.
plans: OrderedDict[object, tuple[tuple[Callable[..., bool], Plan[Any]], ...]] = OrderedDict()


def _keep(key: object, plan: Plan[Any], *tensors: Tensor) -> Plan[Any]:
    """Each step is atomic, and a race can only cost a plan, so there is no lock for a fork to inherit."""
    plans[key] = (likeness_test(*tensors), plan), *plans.get(key, ())[: _MAX_PLANS_PER_KEY - 1]
    if len(plans) > _MAX_KEYS:
        plans.popitem(last=False)
    return plan


def reload_configs() -> None:
    """Reads the tile tables, BIMETAL_CONFIGS and BIMETAL_LOOP again, and forgets every plan made from them."""
    forget_tables()
    plans.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=plans.clear)


def _may_wrap(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def takes(parameter: inspect.Parameter, kind: type) -> bool:
    return parameter.annotation is kind or kind in get_args(parameter.annotation)


def planned(
    planner: Callable[..., Plan[_Result]],
    dispatch: Callable[..., _Result],
    writes: Collection[str] = (),
    varying: Collection[str] = (),
) -> Callable[..., Callable[..., _Result]]:
    """Given the types of a call's arguments, this gives a function that finds or makes its plan, and runs it.

    That takes all arguments by position, a tensor first. It leaves a call with a tensor that has no memory of its own
    to `dispatch`, through which torch unwraps it.
    """
    parameters = inspect.signature(planner).parameters
    operands = [
        name for name, each in parameters.items() if takes(each, Tensor) or takes(each, float) or name in varying
    ]
    values = [name for name in parameters if name not in operands]
    values += [f"{name} == {each.default}" for name, each in parameters.items() if type(each.default) is float]
    positional = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in parameters]

    def make_plan(*arguments: Any) -> Plan[_Result]:
        given = dict(zip(parameters, arguments, strict=True))
        for name, value in given.items():
            if isinstance(value, Tensor):
                check_storage(name, value)
        plan: Any = planner(**given)
        plan = plan.run if isinstance(plan, Launcher) else plan
        return guarding_writes(plan, {name: given[name] for name in operands}, writes)

    @functools.cache
    def for_types(*types: type) -> Any:
        tensors = [name for name, kind in zip(parameters, types, strict=True) if issubclass(kind, Tensor)]
        key = [*values, *map(_ADDRESS.format, tensors)]
        key += [f"{name}.numel()" for name in tensors[1:2]]  # so that few plans share a key
        key += [f"{name}.is_nested" for name in tensors[1:]]  # which would abort the test of likeness
        lists = {"arguments": listed(parameters), "operands": listed(operands), "tensors": listed(tensors)}
        body = _RUN.format(first=positional[0].name, key=listed(key), **lists)
        run = generate("_run", positional, body, _make_plan=make_plan, _plans=plans, _keep=_keep)
        wrappers = [index for index, kind in enumerate(types) if issubclass(kind, Tensor) and _may_wrap(kind)]
        if wrappers:
            return lambda *given: (run if all(has_own_memory(given[i]) for i in wrappers) else dispatch)(*given)
        return run

    return for_types
