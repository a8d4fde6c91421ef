"""The attention helpers on a GPU: their kernels, and how the merge is dealt to blocks."""

import math
import threading

import torch
from torch import Tensor

from bimetal.backends.gpu import MAX_LAUNCH_THREADS, Geometry, Gpu
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.ops.core.checks import merged_strides
from bimetal.tiles.rounding import ceil_div

LENGTHS = ("seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time", "cu_seq_q")

_THREADS, _LOADS_IN_FLIGHT = 256, 4  # as in hip/attention/merge_rows.hip and hip/attention/count_segments.hip
_BLOCKS_PER_PROCESSOR = 24  # enough to even out, and few enough that reading the lengths in each costs little

_MERGE_KERNELS = {size: Kernel("attention/merge_rows", "MergeArgs", (("UNIT_BYTES", size),)) for size in (16, 4, 2)}
_RNG_STATE_KERNEL = Kernel("attention/rng_state", "RngStateArgs")
_COUNT_KERNEL = Kernel("attention/count_segments", "SegmentCountArgs")


def attention_kernels() -> list[Kernel]:
    """Every kernel that the attention helpers may launch, on any target."""
    return [*_MERGE_KERNELS.values(), _RNG_STATE_KERNEL, _COUNT_KERNEL]


def _in_units(tensor: Tensor, sizes: tuple[int, int, int], unit_bytes: int) -> tuple[int, int, int] | None:
    """The strides of `tensor` as [tokens, heads, units], or None if it cannot be moved in such units."""
    strides = merged_strides(tensor, sizes)
    if strides is None or unit_bytes < tensor.itemsize:
        return None
    row, head, element = strides
    elements = unit_bytes // tensor.itemsize
    if elements == 1:
        return row, head, element
    is_aligned = math.gcd(row, head, sizes[2]) % elements == 0 and tensor.data_ptr() % unit_bytes == 0
    return (row // elements, head // elements, 1) if element == 1 and is_aligned else None


class MergeLaunch:
    def __init__(self, gpu: Gpu, tensors: dict[str, Tensor], head_num: int, head_dim: int) -> None:
        results = {name: tensors[name] for name in ("encoder_res", "decoder_res")}
        rows, sequences = len(results["encoder_res"]), len(tensors["seq_lens_encoder"])
        # Rows are split into heads only if their strides demand it, since a head may be no whole number of units.
        sizes = (rows, 1, head_num * head_dim)
        if any(merged_strides(result, sizes) is None for result in results.values()):
            sizes = (rows, head_num, head_dim)
            results = {name: result.view(sizes) for name, result in results.items()}
        for unit_bytes in _MERGE_KERNELS:
            strides = {name: found for name in results if (found := _in_units(results[name], sizes, unit_bytes))}
            if len(strides) == len(results):
                break

        kernel = _MERGE_KERNELS[unit_bytes]
        args = kernel.new_args()
        self._gpu, self._lock, self._fields = gpu, threading.Lock(), [getattr(args, name) for name in tensors]
        for name in results:
            field = getattr(args, name)
            field.row_stride, field.head_stride, field.unit_stride = strides[name]
        for name in LENGTHS:
            getattr(args, name).stride = tensors[name].stride(0)
        args.sequences, args.rows = sequences, rows
        args.head_units = sizes[2] * results["encoder_res"].itemsize // unit_bytes
        args.row_units = sizes[1] * args.head_units
        args.width_shift = (min(args.row_units, _THREADS) - 1).bit_length()
        args.strips = ceil_div(args.row_units, 1 << args.width_shift)
        args.turn_shift = (_LOADS_IN_FLIGHT * _THREADS - 1).bit_length() - args.width_shift
        # Only the device knows which rows are copied, so the grid is sized for all of them, up to a limit.
        groups = ceil_div(sequences, _THREADS)
        most_shares = ceil_div(_BLOCKS_PER_PROCESSOR * gpu.target.processors, groups * args.strips)
        args.shares = min(ceil_div(rows, groups << args.turn_shift), most_shares)
        if (blocks := groups * args.shares * args.strips) * _THREADS > MAX_LAUNCH_THREADS:
            raise ValueError(f"{sequences} sequences with rows of {head_num * head_dim} are too many for one launch")
        geometry = Geometry((blocks, 1, 1), (_THREADS, 1, 1), overlaps=True)
        self._launch = load_kernel(kernel, gpu).prepare(args, geometry)

    def __call__(self, *tensors: Tensor) -> None:
        with self._lock:
            for field, tensor in zip(self._fields, tensors, strict=True):
                field.data = tensor.data_ptr()
            self._launch(self._gpu.current_stream())


class RngStateLaunch:
    def __init__(self, gpu: Gpu, rng_state: Tensor) -> None:
        self._gpu, self._lock, self._args = gpu, threading.Lock(), _RNG_STATE_KERNEL.new_args()
        self._args.rng_state_stride = rng_state.stride(0)
        geometry = Geometry((1, 1, 1), (1, 1, 1), overlaps=True)
        self._launch = load_kernel(_RNG_STATE_KERNEL, gpu).prepare(self._args, geometry)

    def __call__(
        self, rng_state: Tensor, seed: Tensor, device_offset: Tensor | None, offset: int, increment: int
    ) -> None:
        if device_offset is None and self._gpu.is_capturing():
            raise RuntimeError(
                "populate_rng_state is being captured without offset, so every replay would repeat the same dropout "
                "mask; pass offset, an int64 tensor of one element, which is advanced on the device"
            )
        args = self._args
        with self._lock:
            args.rng_state, args.seed = rng_state.data_ptr(), seed.data_ptr()
            args.device_offset = None if device_offset is None else device_offset.data_ptr()
            args.offset, args.increment = offset, increment
            self._launch(self._gpu.current_stream())


class SegmentCountLaunch:
    def __init__(self, gpu: Gpu, length: int, stride: int) -> None:
        self._gpu, self._lock, self._args = gpu, threading.Lock(), _COUNT_KERNEL.new_args()
        self._args.length, self._args.cu_seqlens.stride = length, stride
        geometry = Geometry((1, 1, 1), (_THREADS, 1, 1), overlaps=True)
        self._launch = load_kernel(_COUNT_KERNEL, gpu).prepare(self._args, geometry)

    def __call__(self, cu_seqlens: Tensor) -> Tensor:
        count = torch.empty((), dtype=torch.int32, device=self._gpu.device)
        with self._lock:
            self._args.cu_seqlens.data, self._args.count = cu_seqlens.data_ptr(), count.data_ptr()
            self._launch(self._gpu.current_stream())
        return count
