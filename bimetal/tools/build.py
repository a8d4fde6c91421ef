"""Compiles ahead of time: into a bundle, or for a table of what each AMD tile takes of a compute unit."""

from collections.abc import Collection, Sequence
from pathlib import Path

from bimetal.backends.amd.hsaco import KernelInfo, read_code_object
from bimetal.backends.jit.bundle import MANIFEST, Bundle
from bimetal.backends.jit.compiler import find_compiler
from bimetal.backends.jit.parallel import compile_each
from bimetal.backends.targets import KIB, Target
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.rounding import round_up
from bimetal.tools.output import table

_SIMDS = 4  # in a CDNA compute unit, and in an RDNA workgroup processor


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


def resident_blocks(build: Loop, registers: int) -> int:
    """How many blocks one processor can hold at once."""
    if build.target.warp_size == 64:
        register_file, granule, most_waves, lds_bytes = 512, 8, 8, build.target.shared_bytes
    else:
        register_file, granule = (1024, 16) if build.target.name in ("gfx1102", "gfx1150") else (1536, 24)
        most_waves, lds_bytes = 16, 128 * KIB
    waves_per_simd = min(register_file // round_up(registers, granule), most_waves)
    return min(_SIMDS * waves_per_simd // build.consumer_warps, lds_bytes // build.shared_bytes)


def _cell(kernels: Sequence[tuple[Loop, KernelInfo]]) -> str:
    """The worst of a mode's ungated variants."""
    if not kernels:
        return "-"
    registers = max(info.vector_registers for _, info in kernels)
    lds = max(build.shared_bytes for build, _ in kernels)
    blocks = min(resident_blocks(build, info.vector_registers) for build, info in kernels)
    scratch = max(info.scratch_bytes for _, info in kernels)
    return f"{registers} / {lds / KIB:.1f} / {blocks}" + (f", {scratch} bytes of scratch" if scratch else "")


def resource_table(targets: Sequence[Target], modes: Collection[str], jobs: int | None) -> str:
    if foreign := [target.name for target in targets if target.vendor != "amd"]:
        raise ValueError(f"--arch is {foreign[0]}; --report describes AMD architectures only")
    builds = [build for target in targets for build in gemm_builds(target, modes) if not build.variant.gating]
    kernels = list(dict.fromkeys((build.kernel, build.target) for build in builds))
    images = dict(zip(kernels, compile_each(lambda job: job[0].compile(job[1]), kernels, jobs), strict=True))
    infos = {build: read_code_object(images[build.kernel, build.target]).kernels["gemm"] for build in builds}

    rows = []
    for target, tile in dict.fromkeys((build.target, build.tile) for build in builds):
        own = [(build, info) for build, info in infos.items() if (build.target, build.tile) == (target, tile)]
        cells = [_cell([(build, info) for build, info in own if build.variant.mode == mode]) for mode in modes]
        shape = f"{tile.m}x{tile.n}x{tile.k}", f"{tile.warps_m}x{tile.warps_n}", str(tile.stages)
        rows.append([target.name, *shape, *cells])
    legend = "Each cell is vector registers / KiB of LDS / blocks resident on a processor."
    return f"{legend}\n\n{table(['Target', 'Tile', 'Waves', 'Stages', *modes], rows, text_columns=3)}"
