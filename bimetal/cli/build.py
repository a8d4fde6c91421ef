"""`bimetal build`: compiles every kernel for some architectures into a bundle. It needs no GPU."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path

from bimetal.backends.jit.bundle import MANIFEST, Bundle
from bimetal.backends.jit.compiler import find_compiler
from bimetal.backends.jit.parallel import compile_each
from bimetal.backends.selector import best_device, find_gpu
from bimetal.backends.targets import AMD_TARGETS, Target, find_target
from bimetal.cli.options import positive
from bimetal.ops.core.op import all_kernels
from bimetal.tiles.config import MODES
from bimetal.tools.resources import resource_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", action="append", help="such as gfx942 or sm_90a; repeatable (default: this GPU's)")
    parser.add_argument("--dtype", action="append", choices=MODES, help="only these GEMMs; repeatable")
    parser.add_argument("--jobs", type=positive, help="compiles at a time (default: one for each core)")
    result = parser.add_mutually_exclusive_group(required=True)
    result.add_argument("--out", type=Path, metavar="DIR", help="the bundle's folder; a bundle there is added to")
    result.add_argument("--report", action="store_true", help="print each AMD tile's registers, LDS and occupancy")


def _targets(arguments: argparse.Namespace) -> list[Target]:
    if arguments.arch:
        return list(dict.fromkeys(map(find_target, arguments.arch)))
    if arguments.report:
        return list(AMD_TARGETS.values())
    if gpu := find_gpu(best_device()):
        return [gpu.target]
    raise ValueError("there is no GPU here to build for; name one, as in --arch gfx942 or --arch sm_90a")


def _build(folder: Path, targets: Sequence[Target], modes: Collection[str], jobs: int | None) -> None:
    # Whatever can be refused is refused before the compiles, which take minutes.
    compilers = {target: find_compiler(target.name).version for target in targets}
    bundle = Bundle.read(folder) if (folder / MANIFEST).exists() else Bundle(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        kernels = all_kernels(target, modes)
        print(f"{target.name}: {len(kernels)} kernels, with {compilers[target]}", flush=True)
        images = compile_each(lambda job: job[0].compile(job[1]), [(kernel, target) for kernel in kernels], jobs)
        for kernel, image in zip(kernels, images, strict=True):
            bundle.add(target, *kernel.identity(target), image, compilers[target])
        bundle.save()
    print(f"The bundle has {len(bundle.entries)} kernels for {', '.join(bundle.architectures)}.")
    print(f"To use it, set BIMETAL_BUNDLE={folder.absolute()}")


def run(arguments: argparse.Namespace) -> int:
    targets, modes = _targets(arguments), arguments.dtype or MODES
    if arguments.report:
        print(resource_table(targets, modes, arguments.jobs))
    else:
        _build(arguments.out.expanduser(), targets, modes, arguments.jobs)
    return 0
