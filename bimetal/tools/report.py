"""`bimetal build --report`: what each AMD tile takes of a processor, and what its machine code does."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from bimetal.backends.amd.disassembly import disassemble, find_disassembler
from bimetal.backends.amd.hsaco import KernelInfo, read_code_object
from bimetal.backends.jit.parallel import compile_each
from bimetal.backends.kernel_args import dtype_name
from bimetal.backends.targets import KIB, Target
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.tiles.config import Shape, TileConfig, Variant
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.loops.mma import LARGE_WEIGHT_BYTES, resident_blocks
from bimetal.tiles.rounding import ceil_div
from bimetal.tiles.selection import select_tile, with_split
from bimetal.tools.machine_code import MachineCode
from bimetal.tools.output import grouped, number, table

_LARGE_WEIGHTS = [
    (n, 128 * ceil_div(times * LARGE_WEIGHT_BYTES, 128 * n))
    for n in (512, 1280, 2560, 4096, 5120, 6144, 7168, 9216, 12800, 18432, 28672)
    for times in (1, 3, 8)
]


def _size(tile: TileConfig) -> str:
    return f"{tile.m}x{tile.n}x{tile.k}"


def _operands(variant: Variant) -> str:
    return dtype_name(variant.dtype).removeprefix("float8_") + " block" * (variant.summation == "block")


def _kernel(variant: Variant) -> str:
    return " ".join(filter(None, ["grouped" * (variant.schedule == "grouped"), variant.gating])) or "plain"


def _cell(kernels: Sequence[tuple[Loop, KernelInfo]]) -> str:
    """The worst of a mode's variants."""
    if not kernels:
        return "-"
    registers = max(info.vector_registers for _, info in kernels)
    lds = max(build.shared_bytes for build, _ in kernels)
    blocks = min(resident_blocks(build, info.vector_registers) for build, info in kernels)
    scratch = max(info.scratch_bytes for _, info in kernels)
    return f"{registers} / {lds / KIB:.1f} / {blocks}" + (f", {scratch} bytes of scratch" if scratch else "")


def _resources(images: Mapping[Loop, bytes], modes: Collection[str]) -> str:
    infos = [(build, read_code_object(image).kernels["gemm"]) for build, image in images.items()]
    rows = []
    for (target, tile), own in grouped(infos, lambda entry: (entry[0].target, entry[0].tile)).items():
        cells = [_cell([(build, info) for build, info in own if build.variant.mode == mode]) for mode in modes]
        rows.append([target.name, _size(tile), f"{tile.warps_m}x{tile.warps_n}", tile.stages, tile.in_flight, *cells])
    legend = "Each cell is vector registers / KiB of LDS / blocks resident on a processor."
    return f"{legend}\n\n{table(['Target', 'Tile', 'Waves', 'Stages', 'In flight', *modes], rows, text_columns=3)}"


def _loops(codes: Mapping[Loop, MachineCode]) -> str:
    header = ["Target", "Operands", "Kernel", "Tile", "Loads to", "Others", "KiB", "Lag", "Store", "Write-backs"]
    rows = (
        [
            *(build.target.name, _operands(build.variant), _kernel(build.variant), _size(build.tile)),
            "LDS" if code.loads_to_lds else "registers",
            *(number(x, ".0f") for x in (code.other_instructions, code.weights_in_flight / KIB, code.promotion_lag)),
            *(number(code.float16_store_bytes, "d"), code.write_backs),
        ]
        for build, code in codes.items()
    )
    legend = (
        "Others: other instructions than matrix ones, for 2^20 multiply-adds. KiB: of weights that a block keeps in\n"
        "flight. Lag: matrix instructions between one and its promotion. Store: bytes of fp16 results a lane.\n"
        "Write-backs: of L2, in split-K's code. Where both are listed, a fused e4m3fn layer runs e4m3fnuz."
    )
    return f"{legend}\n\n{table(header, rows, text_columns=5)}"


def decode_figures(
    variant: Variant, target: Target, codes: Mapping[Loop, MachineCode]
) -> Iterator[tuple[float, float]]:
    """For one token and each large weight: the share of processors with work, and a block's weights in flight."""
    for n, k in _LARGE_WEIGHTS:
        build = select_tile(shape := Shape(1, n, k), variant, target).build
        blocks = build.count_tiles(shape) * build.tile.split_k
        yield min(blocks / target.processors, 1), codes[with_split(build, 1)].weights_in_flight


def _decode(codes: Mapping[Loop, MachineCode]) -> str:
    rows = []
    for target, variant in dict.fromkeys((build.target, build.variant) for build in codes):
        busy, in_flight = map(min, zip(*decode_figures(variant, target, codes), strict=True))
        rows.append([target.name, _operands(variant), _kernel(variant), f"{busy:.0%}", f"{in_flight / KIB:.0f}"])
    legend = f"At one token, the least for {len(_LARGE_WEIGHTS)} weights of {LARGE_WEIGHT_BYTES >> 20} MiB or more."
    header = ["Target", "Operands", "Kernel", "Processors with work", "KiB in flight"]
    return f"{legend}\n\n{table(header, rows, text_columns=3)}"


def report(targets: Sequence[Target], modes: Collection[str], jobs: int | None) -> str:
    if foreign := [target.name for target in targets if target.vendor != "amd"]:
        raise ValueError(f"--arch is {foreign[0]}; --report describes AMD architectures only")
    builds = [build for target in targets for build in gemm_builds(target, modes)]
    kernels = grouped(builds, lambda build: (build.kernel, build.target))
    compiled = dict(zip(kernels, compile_each(lambda job: job[0].compile(job[1]), list(kernels), jobs), strict=True))
    images = {build: compiled[build.kernel, build.target] for build in builds}
    if (program := find_disassembler()) is None:
        return f"{_resources(images, modes)}\n\nInstall llvm-objdump for tables of what the machine code does."
    # Modes that share a kernel share a row.
    firsts = (same[0] for same in kernels.values())
    usual = (build for build in firsts if not build.variant.shuffle_rows and build.variant.summation != "zero_point")
    codes = {build: MachineCode(build, disassemble(images[build], program)) for build in usual}
    return "\n\n".join([_resources(images, modes), _loops(codes), _decode(codes)])
