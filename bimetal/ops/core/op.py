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
    return list(dict.fromkeys(kernel for listed in _kernel_lists for kernel in listed(target, modes)))


def _with_signature(planner: Any, callee: str, converts: Mapping[str, Any], **scope: object) -> Any:
    """A function with `planner`'s parameters, which hands the expression `callee` its arguments as one tuple.

    It is generated, as a dataclass's methods are, because Python binds arguments ten times as fast as `inspect` does.
    """
    parameters = inspect.signature(planner).parameters
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters.values()])
    arguments = "".join(f"convert_{name}({name}), " if name in converts else f"{name}, " for name in parameters)
    scope |= {f"convert_{name}": convert for name, convert in converts.items()}
    exec(f"def {planner.__name__}{bare}: return ({callee})(({arguments}))", scope)
    function = scope[planner.__name__]
    for attribute in ("__module__", "__doc__", "__defaults__", "__kwdefaults__"):
        setattr(function, attribute, getattr(planner, attribute))
    return function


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
        signature, run = inspect.signature(planner), planned(planner, writes, varying)
        result = get_args(signature.return_annotation)[-1]
        types = {name: convert.__annotations__["return"] for name, convert in converts.items()}
        parameters = [
            each.replace(annotation=types.get(each.name, each.annotation)) for each in signature.parameters.values()
        ]
        direct = _with_signature(planner, "run", converts, run=run)
        converted = inspect.Signature(parameters, return_annotation=result)
        dispatch = define_op(name or planner.__name__, converted, direct, fake, writes, echoes)
        callee = f"dispatch if is_traced({parameters[0].name}) else run"
        function = _with_signature(planner, callee, converts, run=run, dispatch=dispatch, is_traced=needs_dispatcher)
        function.__annotations__ = planner.__annotations__ | {"return": result}
        _kernel_lists.extend([kernels] if kernels else [])
        return function

    return decorate
