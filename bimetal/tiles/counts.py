"""How many tiles and blocks a build makes of a shape."""

from bimetal.tiles.config import Shape
from bimetal.tiles.loops.loop import Build
from bimetal.tiles.rounding import ceil_div


def count_tiles(build: Build, shape: Shape) -> int:
    """With those that only complete a cluster."""
    tile = build.tile
    clusters = ceil_div(shape.m, tile.m * tile.cluster_m) * ceil_div(shape.n, tile.n * tile.cluster_n)
    return shape.batch * clusters * tile.multicast


def count_blocks(build: Build, shape: Shape) -> int:
    """Of the launch. Hopper's are persistent and share the tiles, unless they split K."""
    tile, blocks = build.tile, count_tiles(build, shape) * build.tile.split_k
    if not build.is_wgmma or tile.split_k > 1:
        return blocks
    return min(blocks, max(build.target.processors // tile.multicast, 1) * tile.multicast)
