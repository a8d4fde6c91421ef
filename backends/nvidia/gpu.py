"""NVIDIA GPUs, through cuda-bindings and in the context that torch uses."""

import ctypes
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import BackendError
from ..gpu import Geometry, Gpu, Handle, Launch
from ..kernel_args import KernelArgs
from ..targets import find_target
from ..torch_internals import current_device

try:
    from cuda.bindings import driver
except ImportError as error:
    raise BackendError(
        f"NVIDIA GPUs need the cuda-bindings package: pip install 'cuda-bindings=={str(torch.version.cuda)[:2]}.*'"
    ) from error

_Status = driver.CUresult
_TENSOR_MAP_BYTES = 128


def _failure(call: str, status: Any) -> BackendError:
    _, text = driver.cuGetErrorString(status)
    return BackendError(f"{call} failed: {status.name} ({(text or b'').decode()})")


def _call(name: str, *arguments: object, absent: Any = None) -> Any:
    """Returns the call's results, or None if its status is `absent`."""
    status, *results = getattr(driver, name)(*arguments)
    if status == absent:
        return None
    if status:
        raise _failure(name, status)
    return results[0] if len(results) == 1 else tuple(results)


class NvidiaGpu(Gpu):
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        target = dataclasses.replace(
            find_target(f"sm_{properties.major}{properties.minor}"),
            shared_bytes=properties.shared_memory_per_block_optin,  # type: ignore[attr-defined]
            processors=properties.multi_processor_count,
        )
        super().__init__(device, properties.name, target)
        self._can_overlap = properties.major >= 9
        _call("cuInit", 0)
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device.index))
        version = _call("cuDriverGetVersion")
        self.vendor_library = f"cuda-bindings, driver for CUDA {version // 1000}.{version % 1000 // 10}"

    def _call_here(self, name: str, *arguments: object, absent: Any = None) -> Any:
        """In this device's context, whichever the thread has."""
        _call("cuCtxPushCurrent", self._context)
        try:
            return _call(name, *arguments, absent=absent)
        finally:
            _call("cuCtxPopCurrent")

    def load_module(self, image: bytes) -> Handle:
        return self._call_here("cuModuleLoadData", image + b"\0")  # PTX is a C string

    def unload_module(self, module: Handle) -> None:
        self._call_here("cuModuleUnload", module)

    def find_function(self, module: Handle, name: str) -> Handle | None:
        return self._call_here("cuModuleGetFunction", module, name.encode(), absent=_Status.CUDA_ERROR_NOT_FOUND)

    def find_global(self, module: Handle, name: str) -> tuple[int, int] | None:
        found = self._call_here("cuModuleGetGlobal", module, name.encode(), absent=_Status.CUDA_ERROR_NOT_FOUND)
        return None if found is None else (int(found[0]), found[1])

    def parameter(self, function: Handle, index: int) -> tuple[int, int] | None:
        found = self._call_here("cuFuncGetParamInfo", function, index, absent=_Status.CUDA_ERROR_INVALID_VALUE)
        # The driver's offsets include the padding that aligns the first parameter within constant memory.
        return None if found is None else (found[0] - self._call_here("cuFuncGetParamInfo", function, 0)[0], found[1])

    def _parameter_addresses(self, function: Handle, args: KernelArgs) -> "ctypes.Array[ctypes.c_void_p]":
        addresses: list[int] = []
        end = 0
        while end < ctypes.sizeof(args) and (place := self.parameter(function, len(addresses))):
            addresses.append(ctypes.addressof(args) + place[0])
            end = sum(place)
        return (ctypes.c_void_p * len(addresses))(*addresses)

    def copy(self, to: int, source: int, size: int) -> None:
        self._call_here("cuMemcpyAsync", to, source, size, self.current_stream())
        self._call_here("cuStreamSynchronize", self.current_stream())

    def _launch_config(self, geometry: Geometry) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
        config.sharedMemBytes = geometry.shared_bytes
        attributes = []
        if geometry.cluster > 1:
            cluster = driver.CUlaunchAttribute()
            cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = geometry.cluster, 1, 1
            attributes.append(cluster)
        if geometry.overlaps and self._can_overlap:
            overlap = driver.CUlaunchAttribute()
            overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def _allow_shared_memory(self, function: Handle, size: int) -> None:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if size > self._call_here("cuFuncGetAttribute", limit, function):
            self._call_here("cuFuncSetAttribute", function, limit, size)

    def largest_cluster(self, function: Handle, geometry: Geometry) -> int:
        self._allow_shared_memory(function, geometry.shared_bytes)
        config = self._launch_config(Geometry(geometry.grid, geometry.block, geometry.shared_bytes))
        return max(1, int(self._call_here("cuOccupancyMaxPotentialClusterSize", function, config)))

    def prepare_launch(self, function: Handle, args: KernelArgs, geometry: Geometry) -> Launch:
        if geometry.shared_bytes:
            self._allow_shared_memory(function, geometry.shared_bytes)
        config = self._launch_config(geometry)
        addresses = self._parameter_addresses(function, args)
        parameters = ctypes.addressof(addresses) if addresses else 0
        launch_kernel, index = driver.cuLaunchKernelEx, self.device.index
        config_stream = 0

        def launch(stream: int, _keep_alive: object = (args, addresses)) -> None:
            nonlocal config_stream
            if stream != config_stream:
                config.hStream = config_stream = stream
            # Switching contexts costs more than the launch, so it is left to threads that have another or none.
            if current_device() == index:
                (status,) = launch_kernel(config, function, parameters, 0)
                if not status:
                    return
                if status not in (_Status.CUDA_ERROR_INVALID_CONTEXT, _Status.CUDA_ERROR_INVALID_HANDLE):
                    raise _failure("cuLaunchKernelEx", status)
            self._call_here("cuLaunchKernelEx", config, function, parameters, 0)

        return launch

    def tensor_map_encoder(
        self,
        element_bytes: int,
        sizes: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        swizzle: int,
        lead_bytes: int = 0,
    ) -> Callable[[int], bytes]:
        """A function from a tensor's address to its description for the copy engine. Dimensions run innermost first."""
        arguments = (
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in byte_strides],
            [driver.cuuint32_t(size) for size in box],
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{swizzle}B' if swizzle > 16 else 'NONE'}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        element = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")

        def encode(address: int) -> bytes:
            tensor_map = self._call_here(
                "cuTensorMapEncodeTiled", element, len(sizes), address - lead_bytes, *arguments
            )
            return ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP_BYTES)

        return encode
