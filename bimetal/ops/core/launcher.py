"""The plan of an op on a GPU: a kernel and its packed arguments, ready for each call's pointers."""

import ctypes
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.module import Function
from bimetal.backends.kernel_args import KernelArgs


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
            operands: What a call is given, in order, as one call gave it. One that is None is left out of `args`.
            allocators: Make the tensors that are new in each call. torch's allocator knows streams and graphs, so it
                may hand one that is not returned out again right after the launch.
            returns: What a call returns: nothing, one tensor, or a tuple.
            followers: Told of each new address of a tensor, for the arguments that depend on it.
        """
        indices = {name: index for index, name in enumerate(operands)}
        indices |= {name: index for index, name in enumerate(allocators, len(operands))}
        self._pointers: list[tuple[int, int, Callable[[int], None] | None]] = []
        self._numbers: list[tuple[int, KernelArgs, str]] = []
        for name, index in indices.items():
            if name in allocators or isinstance(operands[name], Tensor):
                field, offset = getattr(args, name), getattr(type(args), name).offset
                offset += type(field).data.offset if isinstance(field, KernelArgs) else 0
                self._pointers.append((index, offset // ctypes.sizeof(ctypes.c_void_p), followers.get(name)))
            elif operands[name] is not None:
                field = getattr(args, name)
                self._numbers.append((index, field, "value") if isinstance(field, KernelArgs) else (index, args, name))
        self._words = memoryview(args).cast("B").cast("P")
        self._allocators, self._lock = list(allocators.values()), threading.Lock()
        self._results = operator.itemgetter(*map(indices.get, returns)) if returns else lambda _: None
        self._launch, self._current_stream = function.prepare(args, geometry), function.gpu.current_stream

    def __call__(self, *operands: Any) -> Any:
        for allocate in self._allocators:
            operands += (allocate(),)
        stream, words = self._current_stream(), self._words
        with self._lock:
            for index, word, follow in self._pointers:
                if (address := operands[index].data_ptr()) != words[word]:
                    if follow:
                        follow(address)  # first, so that the next call tries again if it fails
                    words[word] = address
            for index, struct, name in self._numbers:
                setattr(struct, name, operands[index])
            self._launch(stream)
        return self._results(operands)
