"""A quantizer on a GPU: how its segments are dealt to threads, and its packed arguments."""

import itertools
import threading

import torch
from torch import Tensor

from bimetal.backends.cpu.gemm import LARGEST
from bimetal.backends.gpu import MAX_LAUNCH_THREADS, Geometry, Gpu
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.kernel_args import dtype_code, dtype_name, enum_value, enumerator, set_divisor
from bimetal.backends.targets import Target
from bimetal.ops.core.checks import FLOAT_TYPES
from bimetal.tiles.loops.loop import GROUP
from bimetal.tiles.rounding import ceil_div

_WIDE = 8  # elements per access, where alignment allows
_HELD_RUNS = 4  # as in hip/quantize/quantize.hip
_MAX_THREADS, _SMALL_TEAMS_BLOCK = 512, 128
_LINE_THREADS = 8  # read a whole cache line between them; the build for groups takes this for a team
_PIECE = 8192  # elements


def quantize_kernel(
    input_type: torch.dtype, width: int, only_type: torch.dtype | None = None, only_groups: bool = False
) -> Kernel:
    """With `only_type`, a quicker build for that output and each segment's own scale, or only each group's."""
    types = {"INPUT_TYPE": input_type, "ONLY_TYPE": only_type or torch.float32}
    macros = [(name, enumerator(dtype_name(dtype))) for name, dtype in types.items()]
    return Kernel("quantize/quantize", "QuantizeArgs", (*macros, ("ONLY_GROUPS", int(only_groups)), ("WIDTH", width)))


def quantize_kernels(target: Target) -> list[Kernel]:
    general = [quantize_kernel(input_type, width) for input_type in FLOAT_TYPES for width in (_WIDE, 1)]
    quick = itertools.product(FLOAT_TYPES, [_WIDE], (torch.int8, *target.fp8_types), (False, True))
    return general + [quantize_kernel(*fields) for fields in quick]


def _log2_up(count: int) -> int:
    return (count - 1).bit_length()


def pieces(rows: int, cols: int, about: int | None = None) -> tuple[int, int]:
    """The size of a segment, where all have the same scale. `about` is how many to aim for, if there would be more."""
    size = _PIECE * (ceil_div(rows * cols, _PIECE * about) if about else 1)
    width = min(cols, size if rows == 1 else _MAX_THREADS)  # a team must span a segment of several rows
    return min(rows, size // width), width


class QuantizeLaunch:
    def __init__(
        self,
        gpu: Gpu,
        x: Tensor,
        size: tuple[int, int],
        strides: tuple[int, ...],
        segment: tuple[int, int],
        source: str,
        dtype: torch.dtype,
    ) -> None:
        """`size` and `strides` show `x` as a matrix. `source` names a ScaleSource."""
        (rows, cols), (row_stride, col_stride) = size, strides
        is_aligned = col_stride == 1 and (cols | row_stride) % _WIDE == 0 and x.data_ptr() % 16 == 0
        is_usual = is_aligned and source == "segment" and dtype in (torch.int8, *gpu.target.fp8_types)
        only_groups = is_usual and segment == (1, GROUP) and cols % GROUP == 0
        kernel = quantize_kernel(x.dtype, width := _WIDE if is_aligned else 1, dtype if is_usual else None, only_groups)
        self._gpu, self._lock = gpu, threading.Lock()
        args = self.args = kernel.new_args()
        self._given = args.given_scale
        args.rows, args.cols, args.row_stride, args.col_stride = rows, cols, row_stride, col_stride
        args.segment_rows, args.segment_cols = segment
        set_divisor(args.segments_across, ceil_div(cols, segment[1]))
        args.segment_count = count = ceil_div(rows, segment[0]) * ceil_div(cols, segment[1])
        if count >= 2**31:
            raise ValueError(f"x has shape {list(x.shape)}, which needs {count} scales; it may have at most 2^31 - 1")
        args.source, args.q_dtype = enum_value("ScaleSource", source), dtype_code(dtype)
        args.largest_code = LARGEST[dtype]

        # A small input is spread thinly, for latency; a large one gives each thread several loads in flight.
        runs_across = ceil_div(min(segment[1], cols), width)
        is_small = rows * cols <= 512 * width * gpu.target.processors
        threads = ceil_div(min(segment[0], rows) * runs_across, 1 if is_small else _HELD_RUNS)
        threads = _LINE_THREADS if only_groups else max(threads, min(runs_across // 2, _LINE_THREADS))
        team_shift = _log2_up(min(threads, _MAX_THREADS))
        args.team_width_shift = width_shift = team_shift if segment[0] == 1 else _log2_up(runs_across)
        args.team_shift = team_shift = max(team_shift, width_shift)
        block = 1 << team_shift if 1 << team_shift > gpu.target.warp_size else _SMALL_TEAMS_BLOCK
        if (blocks := ceil_div(count, block >> team_shift)) * block > MAX_LAUNCH_THREADS:
            raise ValueError(f"x has shape {list(x.shape)}, too large for one launch; split it")
        geometry = Geometry((blocks, 1, 1), (block, 1, 1), overlaps=True)
        self._launch = load_kernel(kernel, gpu).prepare(args, geometry)

    def __call__(
        self,
        x: Tensor,
        q: Tensor,
        scale: Tensor | None,
        given: Tensor | float | None = None,
        zero_point: Tensor | None = None,
        peaks: Tensor | None = None,
    ) -> None:
        args = self.args
        with self._lock:
            args.x, args.q = x.data_ptr(), q.data_ptr()
            if scale is not None:
                args.scale = scale.data_ptr()
            if isinstance(given, Tensor):
                self._given.data = given.data_ptr()
            elif given is not None:
                self._given.value = given
            if zero_point is not None:
                args.zero_point = zero_point.data_ptr()
            if peaks is not None:
                args.peaks = peaks.data_ptr()
            self._launch(self._gpu.current_stream())
