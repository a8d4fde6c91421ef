"""One of AITER's objects on a GPU: its packed arguments, and the buffers that keep it in bounds."""

import threading
from collections.abc import Sequence
from typing import Any

from bimetal.backends.amd.aiter_manifest import AiterGemm
from bimetal.backends.amd.aiter_objects import load_object
from bimetal.backends.gpu import Geometry, Gpu
from bimetal.tiles.aiter import AiterCall
from bimetal.tiles.rounding import ceil_div


class AiterLaunch:
    def __init__(self, gemm: AiterGemm, call: AiterCall, gpu: Gpu) -> None:
        """`select_object` must have chosen `gemm` for this call."""
        self._gpu, self._call, self._lock = gpu, call, threading.Lock()
        tile_m, tile_n, _ = gemm.tile
        self._extra_scales = -call.m % tile_m if gemm.reads_whole_tile_scales else 0
        args = self._args = gemm.new_args()
        args.m, args.n, args.k = call.m, call.n, call.k
        args.lda, args.ldb, args.ldc = call.row_bytes
        args.ks = call.split_k if gemm.ks == "log2" else call.slices
        grid = (call.n // tile_n * call.slices, ceil_div(call.m, tile_m), 1)
        self._launch = load_object(gemm, gpu).prepare(args, Geometry(grid, (gemm.threads, 1, 1)))

    def __call__(self, tensors: Sequence[Any]) -> None:
        a, b, a_scale, b_scale, out, bias = tensors
        # Buffers are made per call: torch's allocator knows streams and graphs, and a plan may be evicted.
        if self._extra_scales:
            padded = a_scale.new_empty(self._call.m + self._extra_scales)
            padded[: self._call.m] = a_scale.detach().view(-1)
            a_scale = padded
        if bias is None:  # the kernel would read through a null pointer
            bias = b_scale.new_zeros(self._call.n)
        if self._call.split_k:  # the slices are added to out
            out.detach().zero_()
        args = self._args
        with self._lock:
            args.a, args.b, args.c = a.data_ptr(), b.data_ptr(), out.data_ptr()
            args.a_scale, args.b_scale, args.bias = a_scale.data_ptr(), b_scale.data_ptr(), bias.data_ptr()
            self._launch(self._gpu.current_stream())
