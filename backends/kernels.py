"""The package's own kernels: what names a build of one, and where its code object comes from."""

import ctypes
import functools
from dataclasses import dataclass

from bimetal.backends.compiler import Compiler, compile_source, find_compiler
from bimetal.backends.errors import BackendError
from bimetal.backends.gpu import Gpu
from bimetal.backends.kernel_args import KernelArgs, layout, layout_assertions
from bimetal.backends.module import Function, Module
from bimetal.backends.targets import Target


@dataclass(frozen=True)
class Kernel:
    """The kernel `name` in hip/`name`.hip, which takes the struct `args_struct`, built with BIMETAL_`macros`."""

    name: str
    args_struct: str
    macros: tuple[tuple[str, int | str], ...] = ()

    @property
    def source(self) -> str:
        lines = [f"#define BIMETAL_{name} {value}" for name, value in self.macros]
        return "\n".join([*lines, f'#include "hip/{self.name}.hip"', *layout_assertions(self.args_struct), ""])

    def compile(self, target: Target, compiler: Compiler | None = None) -> bytes:
        compiler = compiler or find_compiler(target.name)
        return compile_source(self.source, target, [compiler.no_contraction], compiler)

    def new_args(self) -> KernelArgs:
        return layout(self.args_struct)()


# Never evicted or closed, since a captured graph may launch any of them. Tile configs bound their number.
@functools.cache
def _module(kernel: Kernel) -> Module:
    return Module(kernel.compile)


@functools.cache
def load_kernel(kernel: Kernel, gpu: Gpu) -> Function:
    function = _module(kernel).get_function(kernel.name, gpu.device)
    expected = (0, ctypes.sizeof(layout(kernel.args_struct)))
    if (found := gpu.parameter(function.handle, 0)) != expected:
        raise BackendError(f"{kernel.name}'s code object has its arguments at (offset, size) {found}, not {expected}")
    return function
