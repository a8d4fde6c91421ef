"""Compiles and launches kernels for the interpreter's own tests, with hip-python and none of the product's code."""

import contextlib
import ctypes
import functools
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from hip import hip

from tests import emulator

from .build import CLANG, OBJDUMP, run

HERE = Path(__file__).parent
LANES = {"gfx90a": 64, "gfx942": 64, "gfx950": 64, "gfx1100": 32, "gfx1201": 32}


class HipError(Exception):
    pass


def check(result: tuple[Any, ...]) -> Any:
    error, *values = result
    if error != hip.hipError_t.hipSuccess:
        raise HipError(f"{error.name}: {emulator.last_fault()}")
    return values[0] if len(values) == 1 else values


@functools.cache
def compile_hip(source: str, target: str, *flags: str) -> bytes:
    device_only = "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"
    command = CLANG, "-x", "hip", f"--offload-arch={target}", *device_only, "-O3", "-ffp-contract=off", *flags
    return run(*command, "-", "-o", "-", stdin=source)


def assemble(assembly: str, target: str) -> bytes:
    with tempfile.NamedTemporaryFile() as output:
        command = CLANG, "-x", "assembler", "--target=amdgcn-amd-amdhsa", f"-mcpu={target}"
        run(*command, "-", "-o", output.name, stdin=assembly)
        return Path(output.name).read_bytes()


def disassemble(code: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code)
        return run(OBJDUMP, "-d", file.name).decode()


@contextlib.contextmanager
def loaded(code: bytes, target: str) -> Iterator[Any]:
    """The code as a module, with the target's device current."""
    emulator.install()
    previous = check(hip.hipGetDevice())
    check(hip.hipSetDevice(emulator.TARGETS.index(target)))
    try:
        module = check(hip.hipModuleLoadData(code))
        try:
            yield module
        finally:
            check(hip.hipModuleUnload(module))
    finally:
        check(hip.hipSetDevice(previous))


@contextlib.contextmanager
def ordered(order: str, seed: int = 0) -> Iterator[None]:
    emulator.set_order(order, seed)
    try:
        yield
    finally:
        emulator.set_order()


def launch(
    module: Any,
    name: str,
    *arguments: torch.Tensor | int,
    grid: tuple[int, int, int] = (1, 1, 1),
    block: tuple[int, int, int] = (64, 1, 1),
    lds: int = 0,
    stream: int = 0,
    slot: int = 8,
) -> None:
    """Each argument takes ``slot`` bytes."""
    with emulator.tracking_pointers():
        values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    packed = b"".join(struct.pack("<Q", value).ljust(slot, b"\0") for value in values)
    buffer, size = ctypes.create_string_buffer(packed), ctypes.c_size_t(len(packed))
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 3)
    function = check(hip.hipModuleGetFunction(module, name.encode()))
    check(hip.hipModuleLaunchKernel(function, *grid, *block, lds, stream, None, ctypes.addressof(extra)))


def random_integers(*shape: int, dtype: torch.dtype, seed: int = 0) -> torch.Tensor:
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
