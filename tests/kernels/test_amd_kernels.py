"""The AMD machine code that clang makes: its resources, its K loop, and the paths that no listed tile takes."""

import dataclasses
import functools
import re

import pytest
import torch

import bimetal
from bimetal.backends.amd import disassembly
from bimetal.backends.amd.compilers import Clang
from bimetal.backends.amd.hsaco import read_code_object
from bimetal.backends.targets import AMD_NAMES, AMD_TARGETS, find_target
from bimetal.cli import main
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gated_variants, gemm_builds, gemm_variants, grouped_variants
from bimetal.ops.quantize.launch import quantize_kernel
from bimetal.tiles.config import Shape, TileConfig, Variant
from bimetal.tiles.loops import build_loop
from bimetal.tiles.loops.mma import resident_blocks
from bimetal.tiles.selection import listed_builds, select_tile
from bimetal.tools.machine_code import MachineCode, is_matrix
from bimetal.tools.report import decode_figures
from tests import emulator
from tests.emulated_gpu import emulated_gpu
from tests.emulator.build import CLANG, OBJDUMP
from tests.emulator.harness import disassemble, ordered
from tests.support import FNUZ, FP8, Guarded, assert_gemm, embedded, random_problem, sampled

GFX942 = AMD_TARGETS["gfx942"]


@pytest.mark.parametrize("name", AMD_NAMES)
def test_every_kernel_compiles_without_scratch(name):
    target, clang = find_target(name), Clang(CLANG)
    for kernel in sampled(all_kernels(target), 1 if name in AMD_TARGETS else 11, AMD_NAMES.index(name)):
        info = read_code_object(kernel.compile(target, clang)).kernels[kernel.name]
        assert info.scratch_bytes == 0, kernel


@pytest.mark.parametrize("name", AMD_TARGETS)
def test_every_variant_has_small_and_large_tiles(name):
    for variant in gemm_variants(target := AMD_TARGETS[name]):
        decode, prefill = (select_tile(Shape(m, 8192, 8192), variant, target).build.tile for m in (1, 8192))
        assert (decode.m, prefill.m >= 128) == (16, True), variant


@pytest.mark.parametrize("name", AMD_TARGETS)
def test_the_quantizers_exact_division_has_no_mixed_precision_multiply_add(name):
    listing = disassemble(quantize_kernel(torch.float16, 1).compile(AMD_TARGETS[name], Clang(CLANG)))
    assert "v_cvt_f32_f16" in listing
    assert "_mix" not in listing


@functools.cache
def machine_code(build):
    return MachineCode(build, disassembly.disassemble(build.kernel.compile(build.target, Clang(CLANG)), OBJDUMP))


def largest_build(variant, target):
    return max(listed_builds(variant, target), key=lambda build: build.tile.m * build.tile.n)


def usual_variants(target):
    return [Variant(torch.int8), *(Variant(dtype, how) for dtype in target.fp8_types for how in ("plain", "block"))]


def other_kernels(target):
    """Gated and grouped, with the operands that the chip multiplies as they are."""
    native = (torch.int8, *target.fp8_types[-1:])
    variants = (*gated_variants(target), *grouped_variants(target))
    return [variant for variant in variants if variant.dtype in native and variant.mode != "fp8_fast"]


KERNELS = {
    "plain": {},
    "gated": {"gating": "gated"},
    "grouped": {"grouping": "grouped"},
    "gathered": {"gating": "gated", "grouping": "gathered"},
}


# e4m3fn is recoded on its way to LDS, and block scales add a multiply-add for each pair of sums.
@pytest.mark.parametrize(
    ("variant", "most"),
    [
        pytest.param(Variant(torch.int8), 110, id="int8"),
        pytest.param(Variant(torch.int8, shuffle_rows=32), 110, id="int8-shuffled"),
        pytest.param(Variant(FNUZ), 110, id="e4m3fnuz"),
        pytest.param(Variant(FP8), 320, id="e4m3fn"),
        pytest.param(Variant(FNUZ, "block"), 200, id="e4m3fnuz-block"),
        pytest.param(Variant(FP8, "block"), 420, id="e4m3fn-block"),
    ],
)
def test_gfx942_loop_overhead(variant, most):
    quantizing = [{"gating": "quantized", "grouping": each} for each in ("dense", "gathered")]
    for fields in [{}] if variant.shuffle_rows else [*KERNELS.values(), *quantizing * (variant.summation == "block")]:
        code, tile = machine_code(build := largest_build(dataclasses.replace(variant, **fields), GFX942)), build.tile
        assert sum(map(is_matrix, code.loop)) * 16 * 16 * 32 * build.consumer_warps == tile.m * tile.n * tile.k
        assert 50 < code.other_instructions <= most, fields


@pytest.mark.parametrize("name", AMD_TARGETS)
def test_the_loop_moves_16_bytes_at_a_time_and_never_drains_its_loads(name):
    for variant in usual_variants(target := AMD_TARGETS[name]) + other_kernels(target):
        for build in listed_builds(variant, target):
            code, tile = machine_code(build), build.tile
            accesses = [text for text in code.loop if text.startswith(("ds_", "buffer_", "global_", "flat_"))]
            narrow = [text for text in accesses if not re.match(r"\w+(b128|dwordx4) ", text)]
            assert code.loads
            assert [text for text in narrow if not build.has_block_scales or text in code.loads] == [], build
            assert code.weights_in_flight >= (tile.in_flight - 0.7) * tile.n * tile.k, build
            assert not any("accvgpr" in text for text in code.loop), build


@pytest.mark.parametrize("name", AMD_TARGETS)
def test_decode_keeps_the_chip_and_its_memory_busy(name):
    for variant in usual_variants(target := AMD_TARGETS[name]) + other_kernels(target):
        codes = {build: machine_code(build) for build in listed_builds(variant, target)}
        busy, in_flight = map(min, zip(*decode_figures(variant, target, codes), strict=True))
        # A quantizing tile is 256 wide, so the narrowest weight has two, of 32 slices each.
        assert busy >= min(0.8, 2 * 32 / target.processors if variant.gating == "quantized" else 1), variant
        assert in_flight >= 48 * 1024, variant


@pytest.mark.parametrize("name", AMD_TARGETS)
def test_small_experts_that_one_token_chose_count_as_one_large_weight(name):
    target, variant = AMD_TARGETS[name], Variant(torch.int8, grouping="grouped")
    for shape in (Shape(8, n, 2**21 // n, 64) for n in (512, 1024, 2048)):
        build = select_tile(shape, variant, target).build
        assert build.count_tiles(shape) * build.tile.split_k >= 0.8 * target.processors, shape


@pytest.mark.parametrize("name", ["gfx942", "gfx950", "gfx1201"])
def test_no_promotion_reads_the_matrix_instruction_just_issued(name):
    variants = usual_variants(target := AMD_TARGETS[name]) + other_kernels(target)
    for build in (build for each in variants if each.summation == "block" for build in listed_builds(each, target)):
        # One atom has no other half to wait behind.
        assert (machine_code(build).promotion_lag > 0) == (build.warp_n > 16), build


@pytest.mark.parametrize("name", AMD_TARGETS)
def test_large_tiles_store_16_bytes_and_write_back_once(name):
    for variant in usual_variants(target := AMD_TARGETS[name]) + other_kernels(target):
        code = machine_code(largest_build(variant, target))
        assert code.float16_store_bytes == (None if variant.gating == "quantized" else 16), variant
        assert code.write_backs == (name in ("gfx942", "gfx950"))


@pytest.mark.parametrize("name", ["gfx942", "gfx950"])
def test_split_k_publishes_its_sums_before_it_counts_itself_and_reads_them_together(name):
    """The emulator has no caches to show this."""
    build = select_tile(Shape(1, 4096, 4096), Variant(torch.int8), AMD_TARGETS[name]).build
    pattern = r"vmcnt\(0\)|s_barrier|buffer_wbl2|buffer_inv|global_atomic|global_(?:load|store)_dwordx4"
    events = " ".join(re.findall(pattern, "\n".join(machine_code(build).instructions))).replace("vmcnt(0)", "wait")
    assert re.search(r"store_dwordx4 (wait )+s_barrier buffer_wbl2 (wait )+global_atomic wait buffer_inv", events)
    assert "global_load_dwordx4 " * 8 in events


@pytest.mark.parametrize("fields", KERNELS.values(), ids=KERNELS)
def test_gfx950_loads_its_largest_fp8_tile_straight_to_lds(fields):
    code = machine_code(build := largest_build(Variant(FP8, **fields), AMD_TARGETS["gfx950"]))
    assert (build.tile.m, build.tile.n, code.loads_to_lds) == (256, 256, True)
    assert not any(text.startswith("ds_write") for text in code.loop)


@pytest.mark.parametrize("order", emulator.ORDERS)
@pytest.mark.parametrize(
    ("name", "tile"),
    [
        ("gfx942", TileConfig("mma", 48, 80, 64, 1, 1, 1)),  # one warp, and the swizzle of short rows
        ("gfx942", TileConfig("mma", 16, 96, 128, 1, 2, 2)),
        ("gfx950", TileConfig("mma", 16, 64, 64, 1, 4, 1)),  # one piece, and threads with no token to copy
        ("gfx950", TileConfig("mma", 32, 64, 64, 1, 2, 2)),  # straight to LDS, in short rows
        ("gfx90a", TileConfig("mma", 16, 32, 128, 1, 1, 2, in_flight=3)),  # laps that the stages do not divide
        ("gfx1100", TileConfig("mma", 48, 64, 64, 1, 4, 1)),
    ],
    ids=str,
)
def test_unlisted_tiles_at_every_kind_of_tail(name, tile, order):
    torch.manual_seed(0)
    with emulated_gpu(name), ordered(order):
        for k in (1, 16, tile.k - 1, tile.k, tile.k + 1, 2 * tile.k, 3 * tile.k + 23):
            a, b, *scales = random_problem(tile.m + 1, tile.n + 3, k, torch.int8)
            a, b = (embedded(operand, pad=-k % 16) for operand in (a, b))  # each ends with its last row
            out = Guarded((len(a), len(b)), torch.float32, "cpu")
            bimetal.gemm(a, b, *scales, out=out.tensor, config=tile)
            assert_gemm(out.check(), a, b, *scales)


def test_resident_blocks():
    def blocks(name, registers, *tile):
        return resident_blocks(build_loop(TileConfig("mma", *tile), Variant(torch.int8), AMD_TARGETS[name]), registers)

    assert blocks("gfx942", 90, 64, 64, 128, 2, 2, 1) == 3  # 17 KiB each, of 64
    assert blocks("gfx950", 90, 64, 64, 128, 2, 2, 1) == 5  # 96 registers each, of 512
    assert blocks("gfx1100", 250, 64, 64, 128, 2, 2, 1) == 5  # 264 each, of 1536


def test_report(capsys):
    assert main(["build", "--report", "--arch", "gfx942", "--dtype", "fp8_block"]) == 0
    resources, loops, decode = (
        [list(map(str.strip, row.strip("| ").split("|"))) for row in part.splitlines()[2:]]
        for part in capsys.readouterr().out.split("\n\n")[1::2]
    )
    builds = listed_builds(Variant(FP8, "block"), GFX942)
    assert [row[5] for row in loops if row[1:3] == ["e4m3fn block", "plain"]] == [
        f"{machine_code(build).other_instructions:.0f}" for build in builds
    ]
    kernels = ("plain", "gated", "quantized", "grouped", "grouped gated", "grouped quantized")
    assert [row[1:3] for row in decode] == [[f"e4m3{kind} block", each] for each in kernels for kind in ("fn", "fnuz")]
    for (_, tile, *_, cell), build in zip(resources[: len(builds)], builds, strict=True):
        listing = disassemble(build.kernel.compile(GFX942))
        highest = max(map(int, re.findall(r"\bv(?:\[\d+:)?(\d+)", listing)))
        registers, lds, _ = map(float, cell.split(" / "))
        assert tile == f"{build.tile.m}x{build.tile.n}x{build.tile.k}"
        assert highest < registers <= 512
        alike = [each for each in gemm_builds(GFX942, ["fp8_block"]) if each.tile == build.tile]
        assert lds == pytest.approx(max(each.shared_bytes for each in alike) / 1024, abs=0.06)
    assert main(["build", "--report", "--arch", "sm_90a"]) == 1
    assert "AMD architectures only" in capsys.readouterr().err
