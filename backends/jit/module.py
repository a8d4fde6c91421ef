"""Module: GPU code, ours or a user's, and its functions and globals on each device."""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..elf import Elf
from ..errors import BackendError
from ..gpu import Dim3, Geometry, Gpu, Handle, Launch
from ..kernel_args import Field, KernelArgs, pack_layout
from ..selector import require_gpu
from ..targets import Target
from .compiler import compile_source

Device = torch.device | str | int | None
Extent = int | Sequence[int]
Stream = torch.cuda.Stream | int | None

_INTEGERS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_FLOATS = {4: ctypes.c_float, 8: ctypes.c_double}


class Module:
    """Code that is compiled and loaded on a device when it is first used there. Threads may share one.

    Make one with `from_source`, `from_ptx`, `from_cubin`, `from_hsaco` or `from_file`.
    """

    def __init__(self, image_for: Callable[[Target], bytes]) -> None:
        if not callable(image_for):
            raise TypeError("make a Module with Module.from_source, from_ptx, from_cubin, from_hsaco or from_file")
        self._image_for = image_for
        self._loaded: dict[Gpu, Handle] = {}
        self._functions: dict[tuple[Gpu, str], Function] = {}
        self._lock = threading.RLock()
        self._closed = False

    @classmethod
    def from_source(cls, source: str, options: Sequence[str] = ()) -> "Module":
        """HIP source, for either vendor. Its kernels must be `extern "C"`. `options` go to the compiler."""
        if not isinstance(source, str):
            raise TypeError(f"source is {type(source).__name__}; it must be a str")
        if isinstance(options, str):
            raise TypeError(f"options is the str {options!r}; it must be a sequence of them")
        options = tuple(options)
        return cls(lambda target: compile_source(source, target, options))

    @classmethod
    def from_ptx(cls, ptx: str | bytes) -> "Module":
        return cls._from_image("PTX", "nvidia", ptx.encode() if isinstance(ptx, str) else bytes(ptx))

    @classmethod
    def from_cubin(cls, cubin: bytes) -> "Module":
        return cls._from_image("cubin", "nvidia", Elf(bytes(cubin), "cubin").image)

    @classmethod
    def from_hsaco(cls, hsaco: bytes) -> "Module":
        return cls._from_image("HSACO", "amd", Elf(bytes(hsaco), "hsaco").image)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Module":
        """Tells the kind from the suffix: .hip or .cu, .ptx, .cubin, .hsaco or .co."""
        path = Path(path)
        if path.suffix in (".hip", ".cu"):
            return cls.from_source(path.read_text(encoding="utf-8-sig"))
        readers = {".ptx": cls.from_ptx, ".cubin": cls.from_cubin, ".hsaco": cls.from_hsaco, ".co": cls.from_hsaco}
        if path.suffix not in readers:
            raise ValueError(f"path is {path}; its suffix must be .hip, .cu, {', '.join(readers)}")
        return readers[path.suffix](path.read_bytes())

    @classmethod
    def _from_image(cls, kind: str, vendor: str, image: bytes) -> "Module":
        def image_for(target: Target) -> bytes:
            if target.vendor != vendor:
                raise BackendError(f"this module is {kind}, which a {target.name} GPU cannot run")
            return image

        return cls(image_for)

    def _require_open(self) -> None:
        if self._closed:
            raise BackendError("this module is closed")

    def _handle(self, gpu: Gpu) -> Handle:
        with self._lock:
            self._require_open()
            if gpu not in self._loaded:
                self._loaded[gpu] = gpu.load_module(self._image_for(gpu.target))
            return self._loaded[gpu]

    def get_function(self, name: str, device: Device = None) -> "Function":
        gpu = require_gpu(device)
        with self._lock:
            if (gpu, name) not in self._functions:
                if (handle := gpu.find_function(self._handle(gpu), name)) is None:
                    raise ValueError(f'name is {name!r}; the module has no such kernel (is it extern "C"?)')
                self._functions[gpu, name] = Function(self, gpu, handle, name)
            return self._functions[gpu, name]

    def get_global(self, name: str, size: int | None = None, device: Device = None) -> "Global":
        """A `__device__` or `__constant__` variable. If `size` is given, it must have that many bytes."""
        gpu = require_gpu(device)
        if (found := gpu.find_global(self._handle(gpu), name)) is None:
            raise ValueError(f"name is {name!r}; the module has no such global")
        if size is not None and size != found[1]:
            raise ValueError(f"size is {size}, but the global {name!r} has {found[1]} bytes")
        return Global(self, gpu, *found)

    def launch(
        self,
        name: str,
        grid: Extent,
        block: Extent,
        args: Sequence[object] = (),
        shared_memory: int = 0,
        stream: Stream = None,
        device: Device = None,
    ) -> None:
        """`Function.launch`, on `device`, else on that of the first tensor in `args`, else on the current one."""
        if device is None:
            device = next((arg.device for arg in args if isinstance(arg, torch.Tensor)), None)
        self.get_function(name, device).launch(grid, block, args, shared_memory, stream)

    def close(self) -> None:
        """Waits for the devices, then unloads the code. Graphs that captured its kernels must not be replayed."""
        with self._lock:
            self._closed = True
            self._functions.clear()
            while self._loaded:
                gpu, handle = self._loaded.popitem()
                gpu.synchronize()
                gpu.unload_module(handle)

    def __enter__(self) -> "Module":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class Function:
    module: Module
    gpu: Gpu
    handle: Handle
    name: str

    def prepare(self, args: KernelArgs, geometry: Geometry) -> Launch:
        """For repeated launches with arguments that the caller packs and updates. The module must stay open."""
        return self.gpu.prepare_launch(self.handle, args, geometry)

    def launch(
        self, grid: Extent, block: Extent, args: Sequence[object] = (), shared_memory: int = 0, stream: Stream = None
    ) -> None:
        """Launches on `stream`, or torch's current one. `shared_memory` is the dynamic part, in bytes.

        An argument is a tensor or None (a pointer), an int or float (of the kernel's own width), or a ctypes value.
        """
        limit = self.gpu.target.shared_bytes
        if not 0 <= shared_memory <= limit:
            raise ValueError(f"shared_memory is {shared_memory}; {self.gpu.name} allows 0 to {limit} bytes")
        if isinstance(stream, torch.cuda.Stream):
            if stream.device != self.gpu.device:
                raise ValueError(f"stream is on {stream.device}; it must be on {self.gpu.device}")
            stream = int(stream.cuda_stream)
        geometry = Geometry(_dim3("grid", grid), _dim3("block", block), shared_memory)
        with self.module._lock:
            self.module._require_open()
            self.prepare(self._pack(args), geometry)(self.gpu.current_stream() if stream is None else stream)

    def _pack(self, args: Sequence[object]) -> KernelArgs:
        places = (self.gpu.parameter(self.handle, index) for index in itertools.count())
        parameters = [place for place in itertools.takewhile(bool, places) if place]
        if len(args) != len(parameters):
            raise TypeError(f"args has {len(args)} items; the kernel {self.name} takes {len(parameters)}")
        total = max((offset + size for offset, size in parameters), default=0)
        packed = bytearray(total)
        for index, (value, (offset, size)) in enumerate(zip(args, parameters, strict=True)):
            packed[offset : offset + size] = self._encode(f"args[{index}]", value, size)
        return pack_layout(self.name, [Field("bytes", ctypes.c_uint8 * total)]).from_buffer(packed)

    def _encode(self, label: str, value: Any, size: int) -> bytes:
        encoded = value
        if isinstance(value, torch.Tensor):
            if value.device != self.gpu.device:
                raise ValueError(f"{label} is on {value.device}; it must be on {self.gpu.device}")
            encoded = ctypes.c_void_p(value.data_ptr())
        elif value is None:
            encoded = ctypes.c_void_p()
        elif isinstance(value, int) and size in _INTEGERS:
            if not -(2 ** (8 * size - 1)) <= value < 2 ** (8 * size):
                raise ValueError(f"{label} is {value}; {self.name} has only {size} bytes for it")
            encoded = _INTEGERS[size](value)
        elif isinstance(value, float) and size in _FLOATS:
            encoded = _FLOATS[size](value)
        if (
            not isinstance(encoded, ctypes._SimpleCData | ctypes.Structure | ctypes.Array)
            or len(bytes(encoded)) != size
        ):
            raise TypeError(f"{label} is {type(value).__name__}; {self.name} takes a value of {size} bytes there")
        return bytes(encoded)


@dataclass(frozen=True)
class Global:
    module: Module
    gpu: Gpu
    address: int
    size: int

    def read(self) -> bytes:
        self.module._require_open()
        buffer = ctypes.create_string_buffer(self.size)
        self.gpu.copy(ctypes.addressof(buffer), self.address, self.size)
        return buffer.raw

    def write(self, data: bytes) -> None:
        self.module._require_open()
        if len(data := bytes(data)) != self.size:
            raise ValueError(f"data has {len(data)} bytes; the global has {self.size}")
        buffer = ctypes.create_string_buffer(data, self.size)
        self.gpu.copy(self.address, ctypes.addressof(buffer), self.size)


def _dim3(name: str, extent: Extent) -> Dim3:
    sizes = tuple(extent) if isinstance(extent, Sequence) else (extent,)
    if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int) and 0 < size < 2**31 for size in sizes):
        raise ValueError(f"{name} is {extent!r}; it must be one to three positive integers")
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z
