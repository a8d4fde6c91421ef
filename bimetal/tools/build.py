"""Compiles ahead of time, into a bundle."""

from collections.abc import Collection, Sequence
from pathlib import Path

from bimetal.backends.jit.bundle import MANIFEST, Bundle
from bimetal.backends.jit.compiler import find_compiler
from bimetal.backends.jit.parallel import compile_each
from bimetal.backends.targets import Target
from bimetal.ops.core.op import all_kernels


def build_bundle(folder: Path, targets: Sequence[Target], modes: Collection[str], jobs: int | None) -> None:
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
