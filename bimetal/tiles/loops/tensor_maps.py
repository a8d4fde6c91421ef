"""Describes a gemm's matrices to Hopper's copy engine. cuda/sm90/feed.cuh expects these boxes."""

import math
from typing import TYPE_CHECKING

import torch

from bimetal.backends.kernel_args import KernelArgs, dtype_code
from bimetal.ops.core.op import BoundedCache
from bimetal.tiles.config import Shape
from bimetal.tiles.counts import count_tiles
from bimetal.tiles.loops.loop import GROUP, Build
from bimetal.tiles.rounding import ceil_div, round_up

if TYPE_CHECKING:
    from bimetal.backends.nvidia.gpu import NvidiaGpu

# Bytes of an element, sizes, strides in bytes, box and swizzle. Dimensions run innermost first.
Description = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...], int]

_UNUSED = bytes(128)
_encoded: BoundedCache[bytes] = BoundedCache(16384)


class TensorMaps:
    """Keeps adjacent tensor maps in the arguments pointing at one tensor. Encoding a map costs more than a launch."""

    def __init__(self, gpu: "NvidiaGpu", field: KernelArgs, *descriptions: Description | None) -> None:
        self.address = 0
        self._bytes = memoryview(field).cast("B")
        self._name = repr(descriptions)  # a str remembers its hash
        self._encoders = [description and gpu.tensor_map_encoder(*description) for description in descriptions]

    def point_at(self, address: int) -> None:
        if (encoded := _encoded.get((self._name, address))) is None:
            encoded = b"".join(encode(address) if encode else _UNUSED for encode in self._encoders)
            _encoded.add((self._name, address), encoded)
        self._bytes[:], self.address = encoded, address


def _rows(
    matrix: KernelArgs, item: int, size: tuple[int, int, int], box: tuple[int, int], is_swizzled: bool = True
) -> Description:
    cols, rows, batch = size
    stride = matrix.stride * item or round_up(cols * item, 16)  # a single row has none of its own
    sizes = (cols, rows, batch if matrix.batch_stride else 1)
    return item, sizes, (stride, matrix.batch_stride * item or stride), (*box, 1), box[0] * item * is_swizzled


def _operand(matrix: KernelArgs, size: tuple[int, int, int], tile_rows: int, sharers: int) -> list[Description | None]:
    """The maps for a whole part of a tile, and for the last. Each block that shares the operand loads one part."""
    rows, part = size[1], tile_rows // sharers
    heights = (part * (rows >= part), rows % part)
    return [_rows(matrix, 1, size, (GROUP, height)) if height else None for height in heights]


def describe_matrices(
    gpu: "NvidiaGpu", args: KernelArgs, build: Build, shape: Shape, out_item: int
) -> tuple[TensorMaps, ...]:
    """Those of `a`, `b` and, if the copy engine stores it, `out`. `args` must have its strides."""
    tile, (m, n, k, batch) = build.tile, shape
    weights = _operand(args.b, (k, n, batch), tile.n, tile.cluster_m)
    if shuffle := build.variant.shuffle_rows:
        # In words of 4 bytes: one chunk of a group of rows, then the groups, then the chunks along K.
        sizes = (4 * shuffle, n // shuffle, ceil_div(k, 16))
        box = (4 * shuffle, tile.n // shuffle, GROUP // 16 // tile.cluster_m)
        weights = [(4, sizes, (shuffle * args.b.stride, 16 * shuffle), box, 0), None]
    a_maps = TensorMaps(gpu, args.a_maps, *_operand(args.a, (k, m, batch), tile.m, tile.cluster_n))
    b_maps = TensorMaps(gpu, args.b_maps, *weights)
    args.has_out_map = tile.store_buffers > 0 and out_item <= 2 and args.out_is_aligned
    if not args.has_out_map:
        return a_maps, b_maps
    return (
        a_maps,
        b_maps,
        TensorMaps(gpu, args.out_map, _rows(args.out, out_item, (n, m, batch), (build.patch_cols, 16))),
    )


def describe_block_scales(gpu: "NvidiaGpu", args: KernelArgs, build: Build, shape: Shape) -> tuple[TensorMaps, ...]:
    """Those of `a_scale` and `b_scale`, if the copy engine can take both: in fp32, with rows that start on 16 bytes."""
    tile, (m, n, k, batch) = build.tile, shape
    groups, blocks = ceil_div(k, GROUP), ceil_div(n, GROUP)
    if groups <= 4 and count_tiles(build, shape) <= build.target.processors:
        return ()  # it could, but it is slow at rows this short, and no earlier tile would hide that
    for scale, rows in ((args.a_scale, m), (args.b_scale, blocks)):
        has_plain_rows = (groups == 1 or scale.group_stride == 1) and (rows == 1 or scale.stride >= groups)
        is_aligned = (scale.stride | scale.batch_stride) % 4 == 0
        if not (has_plain_rows and is_aligned and scale.dtype == dtype_code(torch.float32)):
            return ()
    tile_blocks = ceil_div(GROUP - math.gcd(tile.n, GROUP) + tile.n, GROUP)
    a_scale = _rows(args.a_scale, 4, (groups, m, batch), (build.window_groups, min(m, tile.m)))
    b_scale = _rows(args.b_scale, 4, (groups, blocks, batch), (build.window_groups, tile_blocks), is_swizzled=False)
    return TensorMaps(gpu, args.a_scale_map, a_scale), TensorMaps(gpu, args.b_scale_map, b_scale)
