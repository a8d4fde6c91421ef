"""Describes a gemm's matrices to Hopper's copy engine. cuda/sm90/feed.cuh expects these boxes."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from bimetal.backends.kernel_args import KernelArgs, dtype_code
from bimetal.formats import GROUP, count_groups
from bimetal.tiles.config import Shape
from bimetal.tiles.rounding import ceil_div, round_up

if TYPE_CHECKING:
    from bimetal.tiles.loops.wgmma import WgmmaLoop


class Description(NamedTuple):
    """Dimensions run innermost first."""

    element_bytes: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    lead_bytes: int = 0  # how far before the tensor the map starts


Maps = dict[str, tuple[KernelArgs, list[Description | None]]]  # for an operand, its field and the maps in that

SWIZZLE_BYTES = 128  # the width of an operand's box
_LINE_SCALES = 32  # in a cache line
_UNUSED = bytes(128)


@functools.lru_cache(maxsize=4096)
def _encoder(gpu: Any, *descriptions: Description | None) -> Callable[[int], bytes]:
    encoders = [description and gpu.tensor_map_encoder(*description) for description in descriptions]
    return lambda address: b"".join(encode(address) if encode else _UNUSED for encode in encoders)


@functools.lru_cache(maxsize=16384)
def _encoded(encoder: Callable[[int], bytes], address: int) -> bytes:
    """Encoding a map costs more than a launch."""
    return encoder(address)


def follower(gpu: Any, field: KernelArgs, descriptions: list[Description | None]) -> Callable[[int], None]:
    """A function that points the maps in `field` at an address."""
    maps, encoder = memoryview(field).cast("B"), _encoder(gpu, *descriptions)

    def point_at(address: int) -> None:
        maps[:] = _encoded(encoder, address)

    return point_at


def _rows(
    matrix: KernelArgs, item: int, size: tuple[int, int, int], box: tuple[int, int], is_swizzled: bool = True
) -> Description:
    cols, rows, batch = size
    stride = matrix.stride * item or round_up(cols * item, 16)  # a single row has none of its own
    sizes = (cols, rows, batch if matrix.batch_stride else 1)
    return Description(
        item, sizes, (stride, matrix.batch_stride * item or stride), (*box, 1), box[0] * item * is_swizzled
    )


def _operand(matrix: KernelArgs, size: tuple[int, int, int], part: int, halves: int = 1) -> list[Description | None]:
    """The maps for a whole part of a tile, and for the last. A part is a strip, or what one sharer loads."""
    rows = size[1] // halves
    heights = (part * (rows >= part), rows % part)
    return [_rows(matrix, 1, size, (SWIZZLE_BYTES, height)) if height else None for height in heights]


def describe_matrices(args: KernelArgs, build: "WgmmaLoop", shape: Shape, out_item: int) -> Maps:
    """Those of `a`, `b` and, if the copy engine stores it, `out`. `args` must have its sizes and strides."""
    tile, (m, n, k, batch) = build.tile, shape
    weights = _operand(
        args.b, (k, n, batch), build.strip if build.variant.gating else tile.n // tile.cluster_m, build.halves
    )
    if shuffle := build.variant.shuffle_rows:
        # In words of 4 bytes: one chunk of a group of rows, then the groups, then the chunks along K.
        sizes = (4 * shuffle, n // shuffle, ceil_div(k, 16))
        box = (4 * shuffle, tile.n // shuffle, SWIZZLE_BYTES // 16 // tile.cluster_m)
        weights = [Description(4, sizes, (shuffle * args.b.stride, 16 * shuffle), box, 0), None]
    maps = {"b": (args.b_maps, weights)}
    if build.variant.grouping != "gathered":
        maps["a"] = args.a_maps, _operand(args.a, (k, m, batch), tile.m // tile.cluster_n)
    if tile.store_buffers and out_item <= 2 and args.out_is_aligned:
        out = _rows(args.out, out_item, (args.n, m, batch), (build.patch_cols, 16))
        if build.is_grouped:  # for each row, the 16 before it: see cuda/sm90/store.cuh
            out = out._replace(sizes=(args.n, 16, m + 1), lead_bytes=16 * out.byte_strides[0])
        maps["out"] = args.out_map, [out]
    return maps


def describe_block_scales(args: KernelArgs, build: "WgmmaLoop", shape: Shape) -> Maps:
    """Those of `a_scale` and `b_scale`, if the copy engine can take both: in fp32, with rows that start on 16 bytes.

    Short rows of `a_scale` need none: see cuda/sm90/scales.cuh.
    """
    tile, (m, n, k, batch) = build.tile, shape
    groups, blocks = count_groups(k), count_groups(n)
    for scale, rows in ((args.a_scale, m), (args.b_scale, blocks)):
        has_plain_rows = (groups == 1 or scale.group_stride == 1) and (rows == 1 or scale.stride >= groups)
        is_aligned = (scale.stride | scale.batch_stride) % 4 == 0
        if not (has_plain_rows and is_aligned and scale.dtype == dtype_code(torch.float32)):
            return {}
    out_cols = tile.n // build.halves
    tile_blocks = count_groups(GROUP - math.gcd(out_cols, GROUP) + out_cols)
    a_scale = _rows(args.a_scale, 4, (groups, m, batch), (build.window_groups, min(m, tile.m)))
    b_scale = _rows(args.b_scale, 4, (groups, blocks, batch), (build.window_groups, tile_blocks), is_swizzled=False)
    maps: Maps = {"b_scale": (args.b_scale_map, [b_scale])}
    # Short rows are copied as they lie, with no zeros after them for a last step to read.
    is_short = args.a_scale.stride == groups <= min(build.window_groups, _LINE_SCALES - 1) and build.slabs == 1
    return maps if is_short and groups * GROUP % tile.k == 0 else maps | {"a_scale": (args.a_scale_map, [a_scale])}
