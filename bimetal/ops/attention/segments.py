"""num_segments, and its torch op."""

from collections.abc import Callable

import torch
from torch import Tensor

from bimetal.backends.cpu import attention as cpu_attention
from bimetal.backends.selector import find_gpu
from bimetal.ops.attention.launch import SegmentCountLaunch
from bimetal.ops.core.checks import MAX_EXTENT, check_tensor, merged_strides, shape_error
from bimetal.ops.core.op import find_plan, keep_plan, needs_dispatcher, register_op


def num_segments(cu_seqlens: Tensor) -> int:
    """How many entries of an int32 tensor are above 0. It waits for the device; `num_segments_on_device` does not."""
    if isinstance(cu_seqlens, Tensor) and not needs_dispatcher(cu_seqlens):
        gpu = find_gpu(cu_seqlens.device)
        if gpu and gpu.is_capturing():
            raise RuntimeError(
                "num_segments waits for the device, so it cannot be captured; use num_segments_on_device"
            )
    return num_segments_on_device(cu_seqlens).item()  # type: ignore[return-value]


def num_segments_on_device(cu_seqlens: Tensor) -> Tensor:
    """`num_segments` as a 0-d int32 tensor on the same device."""
    run = torch.ops.bimetal.num_segments if needs_dispatcher(cu_seqlens) else _run
    return run(cu_seqlens)


def _run(cu_seqlens: Tensor) -> Tensor:
    key = ("num_segments", getattr(cu_seqlens, "shape", None))
    plan = find_plan(key, [cu_seqlens]) or keep_plan(key, [cu_seqlens], _make_plan(cu_seqlens))
    return plan(cu_seqlens)


def _make_plan(cu_seqlens: Tensor) -> Callable[[Tensor], Tensor]:
    if (length := check_tensor("cu_seqlens", cu_seqlens, [torch.int32]).numel()) > MAX_EXTENT:
        raise shape_error("cu_seqlens", cu_seqlens, f"at most {MAX_EXTENT} elements in all")
    if (gpu := find_gpu(cu_seqlens.device)) is None:
        return cpu_attention.count_segments
    if (strides := merged_strides(cu_seqlens, (length,)) if length else (0,)) is None:
        return lambda cu_seqlens: _run(cu_seqlens.contiguous())
    return SegmentCountLaunch(gpu, length, strides[0])


register_op(
    "num_segments(Tensor cu_seqlens) -> Tensor", _run, lambda cu_seqlens: cu_seqlens.new_empty((), dtype=torch.int32)
)
