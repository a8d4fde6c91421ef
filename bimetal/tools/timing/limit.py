"""The limit at decode sizes: a kernel that only reads the weight, once."""

import ctypes
from pathlib import Path

from torch import Tensor

from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.module import Module
from bimetal.backends.kernel_args import Field, pack_layout

MARKER = 0x5EED5EED
_THREADS = 512

SOURCE = f"constexpr unsigned kMarker = {MARKER}, kThreads = {_THREADS};\n"
SOURCE += Path(__file__).with_name("read_once.hip").read_text(encoding="utf-8")
_ARGS = [Field(name, ctypes.c_uint64) for name in ("weight", "found", "count", "prefetched", "stride")]
_module = Module.from_source(SOURCE)


def read_once(weight: Tensor, found: Tensor, prefetch_bytes: int) -> Tensor:
    """Like a GEMM, it may overlap the kernel before it only to prefetch. It sets `found` if it meets MARKER."""
    function = _module.get_function("read_once", weight.device)
    blocks = function.gpu.target.processors
    args = pack_layout("ReadArgs", _ARGS)()
    args.weight, args.found, args.stride = weight.data_ptr(), found.data_ptr(), blocks * _THREADS
    args.count, args.prefetched = weight.nbytes // 16, min(weight.nbytes, prefetch_bytes) // 16
    function.prepare(args, Geometry.line(blocks, _THREADS))(function.gpu.current_stream())
    return found
