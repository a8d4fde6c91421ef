"""A quantizer on a GPU: how its segments are dealt to threads, and its packed arguments."""

import itertools

import torch
from torch import Tensor

from bimetal.backends.cpu.numbers import LARGEST
from bimetal.backends.gpu import Geometry, Gpu
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.jit.module import Function
from bimetal.backends.kernel_args import KernelArgs, dtype_code, dtype_name, enum_value, enumerator, set_divisor
from bimetal.backends.targets import Target
from bimetal.formats import FLOAT_TYPES, GROUP, Format
from bimetal.ops.core.checks import check_launch_size
from bimetal.ops.core.refusals import shape_error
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


def quantize_kernels(target: Target, _: object) -> list[Kernel]:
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


def quantizer_parts(
    gpu: Gpu, x: Tensor, matrix: Tensor, segment: tuple[int, int], source: str, wanted: Format
) -> tuple[Function, KernelArgs, Geometry]:
    """For a Launcher. `matrix` is a view of `x`, and `source` names a ScaleSource."""
    (rows, cols), (row_stride, col_stride) = matrix.shape, matrix.stride()
    dtype, largest_code = wanted.dtype, wanted.largest_code or LARGEST[wanted.dtype]
    is_aligned = col_stride == 1 and (cols | row_stride) % _WIDE == 0 and x.data_ptr() % 16 == 0
    is_usual = is_aligned and source == "segment" and dtype in (torch.int8, *gpu.target.fp8_types)
    only_groups = is_usual and segment == (1, GROUP) and cols % GROUP == 0
    kernel = quantize_kernel(x.dtype, width := _WIDE if is_aligned else 1, dtype if is_usual else None, only_groups)
    args = kernel.new_args()
    args.rows, args.cols, args.row_stride, args.col_stride = rows, cols, row_stride, col_stride
    args.segment_rows, args.segment_cols = segment
    set_divisor(args.segments_across, ceil_div(cols, segment[1]))
    args.segment_count = count = ceil_div(rows, segment[0]) * ceil_div(cols, segment[1])
    if count >= 2**31:
        raise shape_error("x", x, f"small enough for 2^31 - 1 scales, but needs {count}")
    args.source, args.q_dtype = enum_value("ScaleSource", source), dtype_code(dtype)
    args.largest_code = largest_code

    # A small input is spread thinly, for latency; a large one gives each thread several loads in flight.
    runs_across = ceil_div(min(segment[1], cols), width)
    is_small = rows * cols <= 512 * width * gpu.target.processors
    threads = ceil_div(min(segment[0], rows) * runs_across, 1 if is_small else _HELD_RUNS)
    threads = _LINE_THREADS if only_groups else max(threads, min(runs_across // 2, _LINE_THREADS))
    team_shift = _log2_up(min(threads, _MAX_THREADS))
    args.team_width_shift = width_shift = team_shift if segment[0] == 1 else _log2_up(runs_across)
    args.team_shift = team_shift = max(team_shift, width_shift)
    block = 1 << team_shift if 1 << team_shift > gpu.target.warp_size else _SMALL_TEAMS_BLOCK
    check_launch_size("x", x.shape, (blocks := ceil_div(count, block >> team_shift)) * block)
    return load_kernel(kernel, gpu), args, Geometry.line(blocks, block)
