"""An interpreter for AMD machine code, behind a stand-in libamdhip64 that the real hip-python drives.

Device ``i`` is a ``DEVICES[i]``, and device memory is the memory of CPU tensors::

    emulator.install()
    with emulator.tracking_pointers():
        ...  # hipModuleLoadData, hipModuleLaunchKernel

A launch returns an error, and ``last_fault()`` says why and where, when a kernel goes out of bounds, races on LDS, uses
a register before the wait for its load, or reaches an unknown instruction. Registers and LDS start out poisoned.

Not modelled: time, an LDS read that is still in flight at a barrier, caches and the fences that they need, workgroups
that run at the same moment, the idle cycles that hand-written code must put between dependent instructions, fp64, and
rounding or denormal modes.

In ``core/``, an opcode is one line in the table of its unit: ``scalar.cpp``, ``vector_integer.cpp``,
``vector_float.cpp``, ``cross_lane.cpp``, ``matrix.cpp``, ``global_access.cpp``, ``lds_access.cpp`` or ``control.cpp``.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import torch

from .build import library_path

__all__ = [
    "DEVICES",
    "ORDERS",
    "TARGETS",
    "Launch",
    "ignoring_lds_races",
    "install",
    "last_fault",
    "library_path",
    "register",
    "set_order",
    "take_launches",
    "tracking_pointers",
    "unsupported_instructions",
]

TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
DEVICES = (*TARGETS, "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200")  # the rest have the same instructions
ORDERS = ("forward", "reverse", "shuffled")


class Launch(NamedTuple):
    symbol: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_lds_bytes: int
    device: int
    stream: int
    instructions: int


class _LaunchRecord(ctypes.Structure):
    _fields_ = (
        ("symbol", ctypes.c_char * 512),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("dynamic_lds_bytes", ctypes.c_uint32),
        ("device", ctypes.c_int),
        ("stream", ctypes.c_uint64),
        ("instructions", ctypes.c_uint64),
    )


_data_ptr = torch.Tensor.data_ptr
_registered: set[tuple[int, int, int]] = set()


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    library.emulator_add_range.argtypes = library.emulator_remove_range.argtypes = (ctypes.c_uint64, ctypes.c_uint64)
    library.emulator_set_order.argtypes = (ctypes.c_int, ctypes.c_uint64)
    library.emulator_last_fault.restype = library.emulator_unsupported.restype = ctypes.c_char_p
    library.emulator_take_launch.restype = library.emulator_detect_races.restype = ctypes.c_bool
    return library


@functools.cache
def install() -> None:
    """Makes hip-python use the stand-in for the rest of the process. It must come before the first HIP call."""
    from hip import hip
    from rocm.bindings.util import paths

    _library()
    # hip-python looks the library up once, in its first call.
    with mock.patch.object(paths, "get_library_path", return_value=bytes(library_path())):
        hip.hipInit(0)
    if not hip.hipGetDeviceProperties(0)[1].name.startswith("Emulated"):
        raise RuntimeError("hip-python has already loaded another HIP runtime")


def register(*tensors: torch.Tensor) -> None:
    """Lets kernels touch each tensor, from its first element to its last, until its storage is freed."""
    for tensor in tensors:
        if tensor.numel() == 0:
            continue
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        storage, begin = tensor.untyped_storage(), _data_ptr(tensor)
        key = (id(storage), begin, begin + (last + 1) * tensor.element_size())
        if key not in _registered:
            _registered.add(key)
            _library().emulator_add_range(*key[1:])
            weakref.finalize(storage, _release, key).atexit = False


def _release(key: tuple[int, int, int]) -> None:
    _registered.remove(key)
    _library().emulator_remove_range(*key[1:])


@contextlib.contextmanager
def tracking_pointers() -> Iterator[None]:
    """Registers every tensor whose ``data_ptr()`` is taken, which covers those that an op allocates for itself."""

    def data_ptr(tensor: torch.Tensor) -> int:
        pointer = _data_ptr(tensor)
        if pointer:
            register(tensor)
        return pointer

    with mock.patch.object(torch.Tensor, "data_ptr", data_ptr):
        yield


def set_order(order: str = "shuffled", seed: int = 0) -> None:
    """Sets the order, one of ``ORDERS``, in which workgroups run, and the waves of each between barriers."""
    _library().emulator_set_order(ORDERS.index(order), seed)


@contextlib.contextmanager
def ignoring_lds_races() -> Iterator[None]:
    """For code that relies on timing, as AITER's does.

    Every LDS write is then visible as soon as it is issued, and waves take turns at each wait, not only at barriers.
    """
    previous = _library().emulator_detect_races(False)
    try:
        yield
    finally:
        _library().emulator_detect_races(previous)


def last_fault() -> str:
    """Why this thread's latest failed HIP call failed."""
    return _library().emulator_last_fault().decode()


def take_launches() -> list[Launch]:
    """The launches since the last call, oldest first. At most 1024 are kept."""
    launches, r = [], _LaunchRecord()
    while _library().emulator_take_launch(ctypes.byref(r)):
        shape = tuple(r.grid), tuple(r.block)
        launches.append(Launch(r.symbol.decode(), *shape, r.dynamic_lds_bytes, r.device, r.stream, r.instructions))
    return launches


def unsupported_instructions(code: bytes, target: str) -> list[str]:
    """Every instruction in a code object that would fault as unknown, whether or not a test reaches it."""
    library, module, previous = _library(), ctypes.c_void_p(), ctypes.c_int()
    library.hipGetDevice(ctypes.byref(previous))
    library.hipSetDevice(TARGETS.index(target))
    error = library.hipModuleLoadData(ctypes.byref(module), code)
    library.hipSetDevice(previous)
    if error:
        raise ValueError(last_fault())
    lines = library.emulator_unsupported(module).decode().splitlines()
    library.hipModuleUnload(module)
    return lines
