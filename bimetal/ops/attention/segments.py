"""num_segments."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.cpu.attention import count_segments
from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.selector import find_gpu
from bimetal.ops.core.cases import Case, check_cases
from bimetal.ops.core.checks import MAX_EXTENT, check_tensor, merged_strides
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.op import declare, needs_dispatcher
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import shape_error

_KERNEL, _THREADS = Kernel("attention/count_segments", "SegmentCountArgs"), 256


def num_segments(cu_seqlens: Tensor) -> int:
    """How many entries of an int32 tensor are above 0. It waits for the device; `num_segments_on_device` does not."""
    gpu = isinstance(cu_seqlens, Tensor) and not needs_dispatcher(cu_seqlens) and find_gpu(cu_seqlens.device)
    if gpu and gpu.is_capturing():
        raise RuntimeError("num_segments waits for the device, so it cannot be captured; use num_segments_on_device")
    return num_segments_on_device(cu_seqlens).item()  # type: ignore[return-value]


@declare(lambda cu_seqlens: cu_seqlens.new_empty(()), name="num_segments", kernels=lambda *_: [_KERNEL])
def num_segments_on_device(cu_seqlens: Tensor) -> Plan[Tensor]:
    """`num_segments` as a 0-d int32 tensor on the same device."""
    if (length := check_tensor("cu_seqlens", cu_seqlens, [torch.int32]).numel()) > MAX_EXTENT:
        raise shape_error("cu_seqlens", cu_seqlens, f"at most {MAX_EXTENT} elements in all")
    if (gpu := find_gpu(cu_seqlens.device)) is None:
        return count_segments
    if (strides := merged_strides(cu_seqlens, (length,))) is None:
        return lambda cu_seqlens: num_segments_on_device(cu_seqlens.contiguous())
    args, count = _KERNEL.new_args(), {"count": gpu.allocator((), torch.int32)}
    args.length, args.cu_seqlens.stride = length, strides[0]
    function, geometry = load_kernel(_KERNEL, gpu), Geometry.line(1, _THREADS)
    return Launcher(function, args, geometry, {"cu_seqlens": cu_seqlens}, count, ["count"])


@check_cases
def _cases(_: object) -> Iterator[Case]:
    yield Case("attention helpers", "num_segments", lambda inputs: [num_segments_on_device(inputs.integers(3001))])
