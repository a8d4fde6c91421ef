"""`bimetal build`: compiles every kernel for some architectures into a bundle. It needs no GPU."""

import argparse
from pathlib import Path

from bimetal.backends.selector import best_device, find_gpu
from bimetal.backends.targets import AMD_TARGETS, Target, find_target
from bimetal.cli.options import positive
from bimetal.tiles.config import MODES
from bimetal.tools.build import build_bundle
from bimetal.tools.report import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", action="append", help="such as gfx942 or sm_90a; repeatable (default: this GPU's)")
    parser.add_argument("--dtype", action="append", choices=MODES, help="only these GEMMs; repeatable")
    parser.add_argument("--jobs", type=positive, help="compiles at a time (default: one for each core)")
    result = parser.add_mutually_exclusive_group(required=True)
    result.add_argument("--out", type=Path, metavar="DIR", help="the bundle's folder; a bundle there is added to")
    result.add_argument("--report", action="store_true", help="describe each AMD tile's resources and machine code")


def _targets(arguments: argparse.Namespace) -> list[Target]:
    if arguments.arch:
        return list(dict.fromkeys(map(find_target, arguments.arch)))
    if arguments.report:
        return list(AMD_TARGETS.values())
    if gpu := find_gpu(best_device()):
        return [gpu.target]
    raise ValueError("there is no GPU here to build for; name one, as in --arch gfx942 or --arch sm_90a")


def run(arguments: argparse.Namespace) -> int:
    targets, modes = _targets(arguments), arguments.dtype or MODES
    if arguments.report:
        print(report(targets, modes, arguments.jobs))
    else:
        build_bundle(arguments.out.expanduser(), targets, modes, arguments.jobs)
    return 0
