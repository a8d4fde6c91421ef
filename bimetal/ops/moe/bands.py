"""A grouped GEMM reads its work from a table of bands, which the kernel before it writes: see hip/moe/bands.h."""

import ctypes
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bimetal.backends.gpu import Gpu
from bimetal.backends.kernel_args import KernelArgs, layout, set_divisor
from bimetal.ops.gemm.problem import Operands, Options, describe
from bimetal.tiles.config import Shape
from bimetal.tiles.rounding import round_up
from bimetal.tiles.selection import select_tile

INDEX_TYPES = (torch.int32, torch.int64)
_MAX_THREADS = 1024


class BandTable(NamedTuple):
    tile_rows: int = 1
    band_tiles: int = 1
    capacity: int = 0

    def bind(self, field: KernelArgs, gpu: Gpu) -> Callable[[], Tensor]:
        """Describes it in a kernel's arguments, and returns what allocates it."""
        set_divisor(field.tile_rows, self.tile_rows)
        set_divisor(field.band_tiles, self.band_tiles)
        return gpu.allocator((1 + self.capacity, ctypes.sizeof(layout("Band"))), torch.uint8)


def choose_tile(operands: Operands, options: Options, share: float = 1) -> tuple[Options, BandTable]:
    """The options with their tile fixed, and the table for it. A `share` of the rows is expected to be in a group."""
    problem = describe(operands, options)
    if problem.gpu is None:
        return options, BandTable()
    shape = Shape(*(max(size, 1) for size in problem.shape))
    expected = shape._replace(m=math.ceil(shape.m * share))
    build = select_tile(expected, problem.variant, problem.gpu.target, problem.config).build
    tile = build.tile
    return options._replace(config=tile), BandTable(tile.m * tile.cluster_m, tile.band, build.count_clusters(shape)[0])


def threads_for(items: int, gpu: Gpu) -> int:
    return min(round_up(items, gpu.target.warp_size), _MAX_THREADS)
