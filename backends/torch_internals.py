"""Every private API of torch that the ops and layers use. Each has a public way round, or a safe answer without it."""

import functools
import math
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function")


def _private(name: str, otherwise: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return otherwise


def _cuda_refuses_this_child() -> bool:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return "forked" in str(error)
    return False


# Without it, every call is taken to be traced, and goes through the dispatcher.
count_dispatch_modes: Callable[[], int] = _private("torch._C:_len_torch_dispatch_stack", lambda: 1)
current_device: Callable[[], int] = _private("torch._C:_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "torch._C:_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
increment_versions: Callable[[Sequence[Tensor]], None] = _private(
    "torch._C:_increment_version", torch.autograd.graph.increment_version
)
is_any_autocast_enabled: Callable[[], bool] = _private("torch._C:_is_any_autocast_enabled", lambda: True)
is_in_bad_fork: Callable[[], bool] = _private("torch.cuda:_is_in_bad_fork", _cuda_refuses_this_child)
_empty_on_current_device = _private("torch._C:_dynamo.guards._empty_strided_cuda")
_TensorGuards = _private("torch._C:_dynamo.guards.TensorGuards")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_KEYWORD_HOOKS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
# Without these, every module is taken to have hooks, and so nothing is fused.
_shows_hooks = all(hasattr(torch.nn.Module(), name) for name in (*_HOOKS, *_KEYWORD_HOOKS))
_global_hooks = [_private(f"torch.nn.modules.module:_global{name}", [None]) for name in _HOOKS]


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """`torch.empty`, through the entry that compiled models use where it can: that takes a third of the time."""
    empty = functools.partial(torch.empty, tuple(shape), dtype=dtype, device=device)
    if _empty_on_current_device is None or device.type != "cuda":
        return empty
    strides, index = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), device.index
    quick = functools.partial(_empty_on_current_device, tuple(shape), strides, dtype)
    if torch.cuda.device_count() == 1:  # as each process of a server sees it
        return quick
    return lambda: quick() if current_device() == index else empty()


def _traits(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg()


def likeness_test(*samples: Tensor) -> Callable[..., bool]:
    """Whether other tensors have the dtypes, devices, shapes, strides and lazy signs of these."""
    if _TensorGuards is None:
        wanted = list(map(_traits, samples))
        return lambda *tensors: list(map(_traits, tensors)) == wanted
    if len(set(map(id, samples))) < len(samples):  # a guard of several fails on a tensor that is given twice
        tests = list(map(likeness_test, samples))
        return lambda *tensors: all(test(tensor) for test, tensor in zip(tests, tensors, strict=True))
    return _TensorGuards(*samples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def graph_pass_base() -> Any:
    """Inductor runs any callable as a pass, but caches only what it compiles with one of this class."""
    return _private("torch._inductor.custom_graph_pass:CustomGraphPass", object)


def has_hooks(module: torch.nn.Module) -> bool:
    return not _shows_hooks or bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_hooks_on_keywords(module: torch.nn.Module) -> bool:
    """Other hooks see only its positional arguments."""
    return not _shows_hooks or bool(module._forward_hooks_with_kwargs or module._forward_pre_hooks_with_kwargs)


def has_global_hooks() -> bool:
    return any(map(len, _global_hooks))


def hooks_of(module: torch.nn.Module) -> dict[str, dict[int, Any]]:
    """The dictionaries that say what runs around its forward, by attribute."""
    return {name: hooks for name, hooks in vars(module).items() if name.startswith("_forward_") and "hooks" in name}


def constant_in_a_trace(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which takes seconds to import."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def callers(is_traced: bool) -> Iterator[tuple[CodeType, Callable[[str], type]]]:
    """From the caller's caller's caller outwards: its code, and a function that gives the type of one of its locals.

    torch.compile has a stack of its own, in which a `constant_in_a_trace` has no frame.
    """
    frame: Any = sys._getframe(3)
    if is_traced:
        tracer = _private("torch._dynamo.symbolic_convert:InstructionTranslator")
        frame = tracer and tracer.current_tx().output.current_tx.parent

    def type_of(name: str) -> Any:
        if not is_traced:
            return type(frame.f_locals.get(name))
        try:
            kind = frame.symbolic_locals[name].python_type()
        except (KeyError, NotImplementedError):
            kind = CellType
        return torch.nn.Module if kind is CellType else kind  # it is dead or captured, and most likely a module

    while frame is not None:
        yield frame.f_code, type_of
        frame = frame.parent if is_traced else frame.f_back


def are_tensors_unread() -> bool:
    """From a file in its legacy format, `torch.load` reads their values only after every `__setstate__` has run."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dictionaries that its attributes are in."""
    return module._modules, module._parameters, module._buffers, vars(module)


def version_of(tensor: Tensor) -> int:
    """Rises when it is written. A tensor that was made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version
