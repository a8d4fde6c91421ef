"""The AMD machine code that clang makes: its resources, its K loop, and the paths that no listed tile takes."""

import collections
import re

import pytest
import torch

import bimetal
from bimetal.backends.amd.compilers import Clang
from bimetal.backends.amd.hsaco import read_code_object
from bimetal.backends.targets import AMD_NAMES, AMD_TARGETS, find_target
from bimetal.cli import main
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gemm_variants
from bimetal.ops.quantize.launch import quantize_kernel
from bimetal.tiles.config import Shape, TileConfig, Variant
from bimetal.tiles.loops import build_loop
from bimetal.tiles.selection import listed_builds, select_tile
from bimetal.tools.build import resident_blocks
from tests import emulator
from tests.emulated_gpu import emulated_gpu
from tests.emulator.build import CLANG
from tests.emulator.harness import disassemble, ordered
from tests.support import FNUZ, FP8, Guarded, assert_gemm, embedded, random_problem, sampled

GFX942 = AMD_TARGETS["gfx942"]


@pytest.mark.parametrize("name", AMD_NAMES)
def test_every_kernel_compiles_without_scratch(name):
    target, clang = find_target(name), Clang(CLANG)
    for kernel in sampled(all_kernels(target), 1 if name in AMD_TARGETS else 5, AMD_NAMES.index(name)):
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


def k_loop(build):
    """The instructions of one step: the shortest way from the first matrix instruction back to itself."""
    listing = disassemble(build.kernel.compile(build.target, Clang(CLANG)))
    code = {int(address, 16): text for text, address in re.findall(r"\t(.*?)\s*// ([0-9A-F]+):", listing)}
    following = dict(zip(code, list(code)[1:], strict=False))
    first = next(address for address, text in code.items() if is_matrix(text))
    came_from, frontier = {}, collections.deque([first])
    while first not in came_from:
        opcode, *operands = code[address := frontier.popleft()].split()
        successors = [] if opcode in ("s_branch", "s_endpgm") else [following[address]]
        if "branch" in opcode:
            successors.append(address + 4 + 4 * ((int(operands[0]) ^ 0x8000) - 0x8000))
        for successor in successors:
            if successor not in came_from:
                came_from[successor] = address
                frontier.append(successor)
    path = [came_from[first]]
    while path[-1] != first:
        path.append(came_from[path[-1]])
    return [code[address] for address in reversed(path)]


def is_matrix(instruction):
    return instruction.startswith(("v_mfma", "v_wmma"))


def largest_build(variant, target):
    return max(listed_builds(variant, target), key=lambda build: build.tile.m * build.tile.n)


# e4m3fn is recoded on its way to LDS, and block scales add a multiply-add for each sum.
@pytest.mark.parametrize(
    ("variant", "most"),
    [
        pytest.param(Variant(torch.int8), 200, id="int8"),
        pytest.param(Variant(torch.int8, shuffle_rows=32), 200, id="int8-shuffled"),
        pytest.param(Variant(FNUZ), 200, id="e4m3fnuz"),
        pytest.param(Variant(FP8), 350, id="e4m3fn"),
        pytest.param(Variant(FNUZ, "block"), 400, id="e4m3fnuz-block"),
        pytest.param(Variant(FP8, "block"), 700, id="e4m3fn-block"),
    ],
)
def test_gfx942_loop_overhead(variant, most):
    build = largest_build(variant, GFX942)
    loop, multiply_adds = k_loop(build), build.tile.m * build.tile.n * build.tile.k
    matrix = sum(map(is_matrix, loop))
    assert matrix * 16 * 16 * 32 * build.consumer_warps == multiply_adds
    others = (len(loop) - matrix) * build.consumer_warps * 2**20 / multiply_adds
    print(f"{build.tile}: {others:.0f} other instructions per 2^20 multiply-adds")
    assert others <= most


@pytest.mark.parametrize("name", AMD_TARGETS)
def test_the_loop_moves_16_bytes_at_a_time_and_never_drains_its_loads(name):
    target = AMD_TARGETS[name]
    for build in [
        *listed_builds(Variant(torch.int8), target),
        *(largest_build(Variant(t), target) for t in target.fp8_types),
    ]:
        loop = k_loop(build)
        accesses = [text for text in loop if text.startswith(("ds_", "buffer_", "global_", "flat_"))]
        assert accesses
        assert [text for text in accesses if not re.match(r"\w+(b128|dwordx4) ", text)] == [], build.tile
        assert [text for text in loop if re.search(r"vmcnt\(0\)|loadcnt 0x0|accvgpr", text)] == [], build.tile


@pytest.mark.parametrize("order", emulator.ORDERS)
@pytest.mark.parametrize(
    ("name", "tile"),
    [
        ("gfx942", TileConfig("mma", 48, 80, 64, 1, 1, 1)),  # one warp, and the swizzle of short rows
        ("gfx942", TileConfig("mma", 16, 96, 128, 1, 2, 2)),
        ("gfx950", TileConfig("mma", 16, 64, 64, 1, 4, 1)),  # one piece, and threads with no token to copy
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
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| gfx942")]
    for row, build in zip(rows, listed_builds(Variant(FP8, "block"), GFX942), strict=True):
        listing = disassemble(build.kernel.compile(GFX942))
        highest = max(map(int, re.findall(r"\bv(?:\[\d+:)?(\d+)", listing)))
        tile, _, _, cell = map(str.strip, row.strip("| ").split("|")[1:])
        registers, lds, _ = map(float, cell.split(" / "))
        assert tile == f"{build.tile.m}x{build.tile.n}x{build.tile.k}"
        assert highest < registers <= 512
        assert lds == pytest.approx(build.shared_bytes / 1024, abs=0.06)
    assert main(["build", "--report", "--arch", "sm_90a"]) == 1
    assert "AMD architectures only" in capsys.readouterr().err
