"""How an op is declared. docs/architecture.md has an example."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from bimetal.backends.jit.kernels import Kernel
from bimetal.backends.targets import Target
from bimetal.backends.torch_internals import count_dispatch_modes
from bimetal.ops.core.generate import generate, listed
from bimetal.ops.core.plans import Plan, planned
from bimetal.ops.core.schema import define_op
from bimetal.tiles.config import MODES

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
KernelList = Callable[[Target, Collection[str]], Iterable[Kernel]]  # given the modes of GEMM that are wanted

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_kernel_lists: list[KernelList] = []


def needs_dispatcher(tensor: Any) -> bool:
    """Whether something is tracing this call. Otherwise it skips the dispatcher, which costs as much as the launch."""
    if is_dynamo_compiling() or count_dispatch_modes():
        return True
    return bool(tensor.is_meta) if type(tensor) in _PLAIN_TYPES else isinstance(tensor, Tensor)


def all_kernels(target: Target, modes: Collection[str] = MODES) -> list[Kernel]:
    """Every kernel that the ops may launch on a target. `modes` limits the GEMMs only."""
    return list(dict.fromkeys(kernel for kernels in _kernel_lists for kernel in kernels(target, modes)))


def _converting(parameter: inspect.Parameter) -> str:
    name = parameter.name
    return f"{name} = " + f"None if {name} is None else " * (parameter.default is None) + f"convert_{name}({name}); "


def declare(
    fake: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    kernels: KernelList | None = None,
    writes: Sequence[str] = (),
    varying: Collection[str] = (),
    converts: Mapping[str, Callable[[Any], Any]] = {},
    echoes: str | None = None,
) -> Callable[[Callable[_Parameters, Plan[_Result]]], Callable[_Parameters, _Result]]:
    """Turns a planner (see plans.py) into the function that runs its plans, and defines its torch op (see schema.py).

    Args:
        fake: Takes the arguments by name, and returns empty results. An op that returns what it writes has none.
        name: Of the torch op, if it is not the planner's.
        kernels: Lists what the plans may launch, for bundles and for `bimetal check`.
        writes: The arguments that it changes.
        varying: The integers that are operands, and so need no plan for each value.
        converts: What an argument goes through in every call, traced or not. It may refuse the argument, and its
            return type is the schema's.
        echoes: An argument that is also the last result, when it is a tensor.
    """

    def decorate(planner: Any) -> Any:
        signature = inspect.signature(planner)
        parameters, result = signature.parameters.values(), get_args(signature.return_annotation)[-1]
        scope: dict[str, Any] = {f"convert_{name}": convert for name, convert in converts.items()}
        scope["for_types"] = planned(planner, lambda *given: dispatch(*given), writes, varying)
        converting = "".join(_converting(signature.parameters[name]) for name in converts)
        arguments = listed(signature.parameters)
        run = f"for_types({listed(f'type({name})' for name in signature.parameters)})"
        direct = generate(planner.__name__, parameters, f"{converting}return {run}({arguments})", **scope)

        types = {name: convert.__annotations__["return"] for name, convert in converts.items()}
        converted = [each.replace(annotation=types.get(each.name, each.annotation)) for each in parameters]
        dispatch = define_op(name or planner.__name__, converted, result, direct, fake, writes, echoes)
        body = f"{converting}return (dispatch if is_traced({converted[0].name}) else {run})({arguments})"
        function = generate(planner.__name__, parameters, body, dispatch=dispatch, is_traced=needs_dispatcher, **scope)
        function.__module__, function.__doc__ = planner.__module__, planner.__doc__
        function.__annotations__ = planner.__annotations__ | {"return": result}
        _kernel_lists.extend([kernels] if kernels else [])
        return function

    return decorate
