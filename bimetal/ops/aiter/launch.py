"""One of AITER's objects on a GPU: its packed arguments, and the buffers that keep it in bounds."""

from typing import Any

import torch
from torch import Tensor

from bimetal.backends.amd.aiter_manifest import AiterGemm
from bimetal.backends.amd.aiter_objects import load_object
from bimetal.backends.gpu import Geometry, Gpu
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.plans import Plan
from bimetal.tiles.aiter import AiterCall
from bimetal.tiles.rounding import ceil_div


def plan_object(gemm: AiterGemm, call: AiterCall, gpu: Gpu) -> Plan[Tensor]:
    """`select_object` must have chosen `gemm` for this call."""
    tile_m, tile_n, _ = gemm.tile
    extra_scales = -call.m % tile_m if gemm.reads_whole_tile_scales else 0
    args = gemm.new_args()
    args.m, args.n, args.k = call.m, call.n, call.k
    args.lda, args.ldb, args.ldc = call.row_bytes
    args.ks = call.split_k if gemm.ks == "log2" else call.slices
    geometry = Geometry((call.n // tile_n * call.slices, ceil_div(call.m, tile_m), 1), (gemm.threads, 1, 1))
    pointers = dict.fromkeys(("a", "b", "a_scale", "b_scale", "c", "bias"), torch.empty(0))
    launch = Launcher(load_object(gemm, gpu), args, geometry, pointers, returns=["c"])

    def run(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, bias: Tensor | None) -> Any:
        # Buffers are made per call: torch's allocator knows streams and graphs, and a plan may be evicted.
        if extra_scales:
            padded = a_scale.new_empty(call.m + extra_scales)
            padded[: call.m] = a_scale.detach().view(-1)
            a_scale = padded
        if bias is None:  # the kernel would read through a null pointer
            bias = b_scale.new_zeros(call.n)
        if call.split_k:  # the slices are added to out
            out.detach().zero_()
        return launch(a, b, a_scale, b_scale, out, bias)

    return run
