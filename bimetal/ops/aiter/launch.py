"""One of AITER's objects on a GPU: its packed arguments, and the buffers that keep it in bounds."""

from typing import Any

import torch
from torch import Tensor

from bimetal.backends.amd.aiter_manifest import AiterGemm
from bimetal.backends.amd.aiter_objects import load_object
from bimetal.backends.gpu import Geometry, Gpu
from bimetal.formats import count_groups
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.plans import Plan
from bimetal.tiles.aiter import AiterCall, grid


def _lengthened(tensor: Tensor, span: int, extra: int) -> Tensor:
    """A copy of the `span` elements from the tensor's first to its last, with room after them."""
    copy = tensor.new_empty(span + extra)
    copy[:span] = tensor.detach().as_strided([span], [1])
    return copy


def plan_object(gemm: AiterGemm, call: AiterCall, gpu: Gpu) -> Plan[Tensor]:
    """`select_object` must have chosen `gemm` for this call."""
    m, n, k, slices, (lda, ldb, ldc) = call.m, call.n, call.k, call.request.slices, call.row_bytes
    ks = slices.bit_length() - 1 if gemm.ks == "log2" else slices
    scale_sizes = {"scale_m": m, "scale_n": count_groups(n), "scale_k": count_groups(k)}
    args = gemm.new_args(m=m, n=n, k=k, lda=lda, ldb=ldb, ldc=ldc, ks=ks, **scale_sizes)
    geometry = Geometry((*grid(gemm, call), 1), (gemm.threads, 1, 1))
    names = ("a", "b", "a_scale", "b_scale", "c", "bias")
    pointers = {name: torch.empty(0) if name in gemm.arguments else None for name in names}
    launch = Launcher(load_object(gemm, gpu), args, geometry, pointers, returns=["c"])
    extra_scales = -m % gemm.tile[0] if gemm.reads_whole_tile_scales else 0
    needs_zeros = "bias" in gemm.arguments and not call.has_bias  # the kernel would read through a null pointer

    def run(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out: Tensor, bias: Tensor | None) -> Any:
        # Buffers are made per call: torch's allocator knows streams and graphs, and a plan may be evicted.
        if extra_scales:
            a_scale = _lengthened(a_scale, a_scale.numel(), extra_scales)
        if gemm.reads_past_a:
            a = _lengthened(a, (m - 1) * lda + k, gemm.reads_past_a)
        if slices > 1:  # they are added to out
            out.detach().zero_()
        return launch(a, b, a_scale, b_scale, out, b_scale.new_zeros(n) if needs_zeros else bias)

    return run
