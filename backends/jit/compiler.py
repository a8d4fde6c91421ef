"""From HIP source to a code object for any target, through the disk cache. No GPU is needed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Protocol

from ..targets import Target
from . import cache
from .sources import headers_of


class Compiler(Protocol):
    version: str
    no_contraction: str  # the option that keeps a multiply and an add from fusing

    def compile(self, source: str, headers: Mapping[str, str], target: Target, options: Sequence[str]) -> bytes: ...


@functools.cache
def find_compiler(target_name: str) -> Compiler:
    if target_name.startswith("sm_"):
        from ..nvidia.nvrtc import Nvrtc

        return Nvrtc()
    from ..amd.compilers import find_amd_compiler

    return find_amd_compiler(target_name)


def compile_source(source: str, target: Target, options: Sequence[str] = (), compiler: Compiler | None = None) -> bytes:
    """`source` may include the package's headers. It has the HIP language without including anything."""
    compiler = compiler or find_compiler(target.name)
    # People's kernels include the runtime header out of habit; the platform header stands in for it.
    source = '#include "hip/core/platform.h"\n#line 1\n' + source.replace("#include <hip/hip_runtime.h>", "")
    headers = headers_of(source, target.vendor)
    key = cache.cache_key(source, headers, tuple(options), compiler.version, target.name)
    if (image := cache.read(key)) is None:
        image = compiler.compile(source, headers, target, options)
        cache.write(key, image)
    return image
