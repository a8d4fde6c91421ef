"""`bimetal explain M N K`: the tile that a shape gets, and why. It needs no GPU."""

import argparse
import dataclasses

from bimetal.backends.selector import best_device, find_gpu
from bimetal.backends.targets import Target, find_target
from bimetal.cli.options import positive
from bimetal.tiles.build import Build
from bimetal.tiles.config import MODES, Shape, Variant
from bimetal.tiles.cost import count_tiles
from bimetal.tiles.selection import select_tile

ASSUMED_ARCH = "sm_90a"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("m", type=positive, metavar="M", help="tokens")
    parser.add_argument("n", type=positive, metavar="N", help="output channels")
    parser.add_argument("k", type=positive, metavar="K", help="input channels")
    parser.add_argument("--dtype", choices=MODES, default="int8", help="default: int8")
    parser.add_argument("--arch", help="such as sm_89 or gfx942 (default: this machine's GPU)")
    parser.add_argument("--processors", type=positive, help="SMs or compute units (default: the chip's)")
    parser.add_argument("--batch", type=positive, default=1, help="how many weights a batched call has")


def _chip(arch: str | None) -> tuple[Target, str]:
    """Also says where it came from."""
    if arch:
        return find_target(arch), "from --arch"
    if gpu := find_gpu(best_device()):
        return gpu.target, gpu.name
    return find_target(ASSUMED_ARCH), "an H100 is assumed, as there is no GPU here; --arch picks another"


def _blocks(build: Build, shape: Shape) -> str:
    tile, tiles = build.tile, count_tiles(build, shape)
    if tile.split_k > 1:
        return f"{tiles * tile.split_k}: {tiles} tiles x {tile.split_k} slices of K"
    resident = build.target.processors // tile.multicast * tile.multicast
    if build.is_wgmma and 0 < resident < tiles:
        return f"{resident}, which share {tiles} tiles ({tiles / resident:.2f} each)"
    return f"{tiles}, one per tile"


def run(arguments: argparse.Namespace) -> int:
    target, origin = _chip(arguments.arch)
    target = dataclasses.replace(target, processors=arguments.processors or target.processors)
    if arguments.dtype != "int8" and not target.fp8_types:
        raise ValueError(f"--dtype is {arguments.dtype}, but {target.name} has no FP8 matrix units; use int8")
    shape = Shape(arguments.m, arguments.n, arguments.k, arguments.batch)
    choice = select_tile(shape, Variant.of_mode(arguments.dtype), target)
    build = choice.build
    lines = {
        "problem": f"M={shape.m} N={shape.n} K={shape.k} batch={shape.batch}, {arguments.dtype}",
        "chip": f"{target.name} with {target.processors} processors ({origin})",
        "tile": build.tile,
        "chosen by": choice.reason,
        "threads": f"{build.threads} per block",
        "shared memory": f"{build.shared_bytes} of {target.shared_bytes} bytes",
        "blocks": _blocks(build, shape),
    }
    for label, text in lines.items():
        print(f"{label:<14} {text}")
    return 0
