"""The package's own kernels: what names a build of one, and where its code object comes from."""

import ctypes
import functools
import logging
from dataclasses import dataclass

import torch

from ..errors import BackendError
from ..gpu import Gpu
from ..kernel_args import KernelArgs, dtype_name, enumerator, layout, layout_assertions
from ..targets import Target
from .bundle import chosen_bundle
from .cache import cache_key
from .compiler import Compiler, compile_source, find_compiler
from .module import Function, Module
from .sources import headers_of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Kernel:
    """The kernel in hip/`path`.hip, which has the file's name and takes `args_struct`, with BIMETAL_`macros`."""

    path: str
    args_struct: str
    macros: tuple[tuple[str, int | str], ...] = ()

    @staticmethod
    def for_input(path: str, args_struct: str, input_type: torch.dtype, **settings: int) -> "Kernel":
        """With BIMETAL_INPUT_TYPE, and a macro for each setting."""
        macros = [(name.upper(), int(value)) for name, value in settings.items()]
        return Kernel(path, args_struct, (("INPUT_TYPE", enumerator(dtype_name(input_type))), *macros))

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def source(self) -> str:
        lines = [f"#define BIMETAL_{name} {value}" for name, value in self.macros]
        return "\n".join([*lines, f'#include "hip/{self.path}.hip"', *layout_assertions(self.args_struct), ""])

    def compile(self, target: Target, compiler: Compiler | None = None) -> bytes:
        compiler = compiler or find_compiler(target.name)
        return compile_source(self.source, target, [compiler.no_contraction], compiler)

    def identity(self, target: Target) -> tuple[str, str, str]:
        """What a bundle knows it by: its name, its macros, and a digest of its source."""
        headers = headers_of(f'#include "hip/core/platform.h"\n{self.source}', target.vendor)
        macros = " ".join(f"{name}={value}" for name, value in self.macros)
        return self.name, macros, cache_key(self.source, sorted(headers.items()))

    def code_object(self, target: Target) -> bytes:
        """From the bundle if there is one that has it, else from the disk cache or the compiler."""
        if (bundle := chosen_bundle()) is None:
            return self.compile(target)
        name, macros, source = self.identity(target)
        if (image := bundle.find(target, name, macros, source)) is not None:
            return image
        contents = ", ".join(bundle.architectures) or "nothing"
        absent = f"the bundle {bundle.folder}, built for {contents}, has no {target.name} object of {name} ({macros})"
        if (target.name, name, macros) in bundle.entries:
            absent = f"the bundle {bundle.folder} is stale, being of another version of bimetal: run `bimetal build`"
        try:
            compiler = find_compiler(target.name)
        except BackendError as error:
            raise BackendError(f"{absent}, and {error}") from error
        _log.warning("Compiling, because %s", absent)
        return self.compile(target, compiler)

    def new_args(self) -> KernelArgs:
        return layout(self.args_struct)()


# Never evicted or closed, since a captured graph may launch any of them. Tile configs bound their number.
@functools.cache
def _module(kernel: Kernel) -> Module:
    return Module(kernel.code_object)


@functools.cache
def load_kernel(kernel: Kernel, gpu: Gpu) -> Function:
    function = _module(kernel).get_function(kernel.name, gpu.device)
    expected = (0, ctypes.sizeof(layout(kernel.args_struct)))
    if (found := gpu.parameter(function.handle, 0)) != expected:
        raise BackendError(f"{kernel.name}'s code object has its arguments at (offset, size) {found}, not {expected}")
    return function
