"""What the rest of the package asks of a GPU, whoever made it."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import torch_internals
from .kernel_args import KernelArgs
from .targets import Target

MAX_LAUNCH_THREADS = 2**32 - 1  # HIP's limit, kept on both vendors

Dim3 = tuple[int, int, int]
Handle = Any  # the driver's own, for a module or a function
Launch = Callable[[int], None]  # takes a stream's handle, and reads the arguments as they are at that moment


@dataclass(frozen=True)
class Geometry:
    grid: Dim3
    block: Dim3
    shared_bytes: int = 0
    cluster: int = 1
    overlaps: bool = False  # the kernel calls await_previous_kernel(), so it may start early where the chip allows

    @property
    def threads(self) -> int:
        return math.prod((*self.grid, *self.block))

    @classmethod
    def line(cls, blocks: int, threads: int, shared_bytes: int = 0, cluster: int = 1) -> "Geometry":
        """As our own kernels are launched."""
        return cls((blocks, 1, 1), (threads, 1, 1), shared_bytes, cluster, overlaps=True)


class Gpu(ABC):
    """One device. Every method works on it whichever device is current, and raises BackendError on failure."""

    vendor_library: str  # names the bindings and driver, for reports

    def __init__(self, device: torch.device, name: str, target: Target) -> None:
        self.device, self.name, self.target = device, name, target
        self.current_stream: Callable[[], int] = functools.partial(torch_internals.current_stream, device.index)

    def allocator(self, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        return torch_internals.allocator(shape, dtype, self.device)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def largest_cluster(self, function: Handle, geometry: Geometry) -> int:
        """How many such blocks a cluster can have here. A MIG slice holds fewer than the whole chip."""
        return 1

    @abstractmethod
    def load_module(self, image: bytes) -> Handle: ...

    @abstractmethod
    def unload_module(self, module: Handle) -> None: ...

    @abstractmethod
    def find_function(self, module: Handle, name: str) -> Handle | None: ...

    @abstractmethod
    def find_global(self, module: Handle, name: str) -> tuple[int, int] | None:
        """Its address and size."""

    @abstractmethod
    def parameter(self, function: Handle, index: int) -> tuple[int, int] | None:
        """Its offset and size according to the code object, or None past the last."""

    @abstractmethod
    def copy(self, to: int, source: int, size: int) -> None:
        """Between any two host or device addresses, after the work on the current stream. Waits for it."""

    @abstractmethod
    def prepare_launch(self, function: Handle, args: KernelArgs, geometry: Geometry) -> Launch:
        """Does once whatever need not be done at each launch. A Launch is for one thread at a time."""
