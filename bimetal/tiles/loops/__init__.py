"""One class for each K loop."""

from bimetal.backends.targets import Target
from bimetal.tiles.config import TileConfig, Variant
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.loops.mma import MmaLoop
from bimetal.tiles.loops.wgmma import WgmmaLoop

LOOPS: dict[str, type[Loop]] = {"wgmma": WgmmaLoop, "mma": MmaLoop}  # the fastest first


def build_loop(tile: TileConfig, variant: Variant, target: Target) -> Loop:
    return LOOPS[tile.loop](tile, variant, target)
