"""AMD GPUs, through hip-python and the runtime that torch uses."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Iterator
from ctypes import addressof
from typing import Any, NamedTuple

import torch

from ..errors import BackendError
from ..gpu import Geometry, Gpu, Handle, Launch
from ..kernel_args import KernelArgs
from ..targets import AMD_NAMES, find_target
from .hsaco import KernelInfo, read_code_object
from .libraries import hip_runtime

# The keys of hipModuleLaunchKernel's `extra` list.
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3


class _Module(NamedTuple):
    handle: Any
    kernels: dict[str, KernelInfo]
    image: bytes  # the runtime may go on reading it


class _Function(NamedTuple):
    handle: Any
    info: KernelInfo


class AmdGpu(Gpu):
    def __init__(self, device: torch.device) -> None:
        self._hip, self._index = hip_runtime(), device.index
        properties = self._properties()
        name, architecture = _text(properties.name), _text(properties.gcnArchName).partition(":")[0]
        if architecture not in AMD_NAMES:
            raise BackendError(f"{device} ({name}) is a {architecture}; bimetal supports {', '.join(AMD_NAMES)}")
        target = dataclasses.replace(find_target(architecture), processors=properties.multiProcessorCount)
        super().__init__(device, name or architecture, target)
        version = self._call("hipRuntimeGetVersion")
        self.vendor_library = f"hip-python, HIP {version // 10_000_000}.{version // 100_000 % 100}"

    def _properties(self) -> Any:
        try:
            return self._call("hipGetDeviceProperties", self._index)
        except TypeError:  # older hip-python fills in a struct that it is given
            properties = self._hip.hipDeviceProp_t()
            self._call("hipGetDeviceProperties", properties, self._index)
            return properties

    def _failure(self, call: str, status: Any) -> BackendError:
        # Left in place, the error would be blamed on torch's next launch.
        self._hip.hipGetLastError()
        return BackendError(f"{call} failed: {status.name} ({_text(self._hip.hipGetErrorString(status)[1])})")

    def _call(self, name: str, *arguments: object, may_be_absent: bool = False) -> Any:
        """Returns the call's results, or None for a name that `may_be_absent` and is."""
        status, *results = getattr(self._hip, name)(*arguments)
        if may_be_absent and status == self._hip.hipError_t.hipErrorNotFound:
            self._hip.hipGetLastError()
            return None
        if status:
            raise self._failure(name, status)
        return results[0] if len(results) == 1 else tuple(results)

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        previous = self._call("hipGetDevice")
        self._call("hipSetDevice", self._index)
        try:
            yield
        finally:
            self._call("hipSetDevice", previous)

    def _call_here(self, name: str, *arguments: object, **options: Any) -> Any:
        with self._as_current():
            return self._call(name, *arguments, **options)

    def load_module(self, image: bytes) -> Handle:
        code = read_code_object(image)
        if code.target != self.target.name:
            raise BackendError(f"the code object is for {code.target}; {self.name} needs one for {self.target.name}")
        return _Module(self._call_here("hipModuleLoadData", image), code.kernels, image)

    def unload_module(self, module: Handle) -> None:
        self._call_here("hipModuleUnload", module.handle)

    def find_function(self, module: Handle, name: str) -> Handle | None:
        if name not in module.kernels:
            return None
        return _Function(self._call_here("hipModuleGetFunction", module.handle, name.encode()), module.kernels[name])

    def find_global(self, module: Handle, name: str) -> tuple[int, int] | None:
        found = self._call_here("hipModuleGetGlobal", module.handle, name.encode(), may_be_absent=True)
        return None if found is None else (int(found[0]), found[1])

    def parameter(self, function: Handle, index: int) -> tuple[int, int] | None:
        info: KernelInfo = function.info
        return info.parameters[index] if index < len(info.parameters) else None

    def copy(self, to: int, source: int, size: int) -> None:
        with self._as_current():
            stream = self.current_stream()
            self._call("hipMemcpyAsync", to, source, size, self._hip.hipMemcpyKind.hipMemcpyDefault, stream)
            self._call("hipStreamSynchronize", stream)

    def prepare_launch(self, function: Handle, args: KernelArgs, geometry: Geometry) -> Launch:
        if geometry.cluster != 1:
            raise BackendError(f"{self.name} has no clusters, and the launch asks for {geometry.cluster} blocks in one")
        size = ctypes.c_size_t(ctypes.sizeof(args))
        # The runtime copies as many bytes as the kernel declares, whatever size it is told.
        if (needed := max(map(sum, function.info.parameters), default=0)) > size.value:
            raise BackendError(f"the kernel takes {needed} bytes of arguments, and was given {size.value}")
        extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, addressof(args), _BUFFER_SIZE, addressof(size), _END)
        fixed, address = (function.handle, *geometry.grid, *geometry.block, geometry.shared_bytes), addressof(extra)
        launch_kernel, current_device = self._hip.hipModuleLaunchKernel, self._hip.hipGetDevice
        already_current = (self._hip.hipError_t.hipSuccess, self._index)

        def launch(stream: int, _keep_alive: object = (args, size, extra)) -> None:
            if current_device() == already_current:
                (status,) = launch_kernel(*fixed, stream, None, address)
            else:
                with self._as_current():
                    (status,) = launch_kernel(*fixed, stream, None, address)
            if status:
                raise self._failure("hipModuleLaunchKernel", status)

        return launch


def _text(value: Any) -> str:
    """hip-python gives C strings as bytes, str or a type of its own, by version."""
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).partition("\0")[0]
