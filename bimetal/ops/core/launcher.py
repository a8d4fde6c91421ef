"""The plan of an op on a GPU: a kernel and its packed arguments, ready for each call's pointers."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor

from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.module import Function
from bimetal.backends.kernel_args import KernelArgs
from bimetal.ops.core.generate import generate


class Launcher:
    def __init__(
        self,
        function: Function,
        args: KernelArgs,
        geometry: Geometry,
        operands: Mapping[str, object],
        allocators: Mapping[str, Callable[[], Tensor]] = {},
        returns: Sequence[str] = (),
        followers: Mapping[str, Callable[[int], None]] = {},
    ) -> None:
        """Every name is that of a field of `args`. A struct there takes a tensor as `data`, and a number as `value`.

        Args:
            args: With every field set that is the same in each call.
            operands: What a call is given, in order, as one call gave it. One that is None is left out of `args`,
                and calls may leave out those at the end.
            allocators: Make the tensors that are new in each call. torch's allocator knows streams and graphs, so it
                may hand one that is not returned out again right after the launch.
            returns: What a call returns: nothing, one tensor, or a tuple.
            followers: Told of each new address of a tensor, for the arguments that depend on it.
        """
        scope: dict[str, Any] = {"_words": memoryview(args).cast("B").cast("P"), "_lock": threading.Lock()}
        scope |= {"_launch": function.prepare(args, geometry), "_current_stream": function.gpu.current_stream}
        allocating, packing = [], []
        for name in {**operands, **allocators}:
            if name not in allocators and operands[name] is None:
                continue
            field, offset = getattr(args, name), getattr(type(args), name).offset
            is_struct = isinstance(field, KernelArgs)
            if name in allocators:
                scope[f"_new_{name}"] = allocators[name]
                allocating.append(f"{name} = _new_{name}()")
            elif not isinstance(operands[name], Tensor):
                scope[f"_struct_{name}"] = field if is_struct else args
                packing.append(f"_struct_{name}.{'value' if is_struct else name} = {name}")
                continue
            pointer_offset = offset + type(field).data.offset if is_struct else offset
            word = f"_words[{pointer_offset // ctypes.sizeof(ctypes.c_void_p)}]"
            if name in followers:  # first, so that the next call tries again if it fails
                scope[f"_follow_{name}"] = followers[name]
                packing.append(f"if (_at := {name}.data_ptr()) != {word}: _follow_{name}(_at); {word} = _at")
            else:
                packing.append(f"{word} = {name}.data_ptr()")
        lines = [*allocating, "_stream = _current_stream()", "with _lock:"]
        lines += [f" {line}" for line in (*packing, "_launch(_stream)")]
        body = "".join(f"\n {line}" for line in (*lines, f"return {', '.join(returns)}"))
        unused = list(itertools.takewhile(lambda name: operands[name] is None, reversed(list(operands))))
        parameters = [
            Parameter(name, Parameter.POSITIONAL_ONLY, default=None if name in unused else Parameter.empty)
            for name in operands
        ]
        self.run: Callable[..., Any] = generate("_launcher", parameters, body, **scope)  # quicker than calling `self`

    def __call__(self, *operands: Any) -> Any:
        return self.run(*operands)
