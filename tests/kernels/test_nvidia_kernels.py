"""What NVRTC makes of every kernel, which needs no GPU: its resources and its matrix instructions."""

import ctypes
import dataclasses
import itertools
import json
import re

import pytest
import torch

from bimetal import CompileError, TileConfig
from bimetal.backends import kernel_args
from bimetal.backends.jit import sources
from bimetal.backends.jit.compiler import compile_source
from bimetal.backends.kernel_args import Field, layout, layout_assertions, pack_layout
from bimetal.backends.nvidia.nvrtc import Nvrtc
from bimetal.backends.targets import find_target
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gated_variants, gemm_variants, grouped_variants
from bimetal.tiles.config import MODES, Shape, Variant
from bimetal.tiles.loops import build_loop
from bimetal.tiles.selection import default_loop, listed_builds, select_tile
from tests.kernels.other_nvrtc import OtherNvrtc
from tests.support import EPILOGUES, sampled

HOPPER = find_target("sm_90a")
TARGETS = [HOPPER, *map(find_target, ("sm_80", "sm_89", "sm_120", "sm_100"))]
# From the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}


class Inspector(Nvrtc):
    """Gives a report in place of the code object, so that the disk cache keeps reports too."""

    def __init__(self):
        super().__init__()
        # A hit in NVRTC's own cache, which came with 12.9, would leave the assembler's log empty.
        self._flags = ["--ptxas-options=-v"] + ["--no-cache"] * (self._api.nvrtcVersion()[1:] >= (12, 9))
        self.version += ", inspected"

    def compile(self, source, headers, target, options):
        ptx, log = self.compile_with_log(source, headers, target, [*options, *self._flags], ptx=True)
        matrix = sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\S+", ptx.decode())))
        return json.dumps({"log": log, "matrix": matrix, "has_tma": b"cp.async.bulk.tensor" in ptx}).encode()


def builds_on(target):
    """Hopper's own tiles in every mode, with the rarer epilogues in turn. The chips that share a loop take turns."""
    variants = [Variant.of_mode(mode) for mode in (MODES if target.fp8_types else ["int8"])]
    builds = [build for variant in variants for build in listed_builds(variant, target)]
    zero_points, by_16, by_32 = (
        listed_builds(Variant(torch.int8, *fields), target)
        for fields in (("zero_point",), ("plain", 16), ("plain", 32))
    )
    shuffled = list({build.tile: build for build in [*by_16, *by_32[::2]]}.values())
    gated = [build for variant in gated_variants(target) for build in listed_builds(variant, target)]
    grouped = [build for variant in grouped_variants(target) for build in listed_builds(variant, target)]
    if target.is_hopper:
        others = [build for build in builds + gated if build.tile.loop == "mma"]
        wgmma = [build for build in builds + gated + grouped if build.tile.loop == "wgmma"]
        rare = [build for build in zero_points + shuffled if build.tile.loop == "wgmma"]
        pairs = [(build, build.epilogues[0]) for build in wgmma] + list(zip(rare, itertools.cycle(EPILOGUES)))
        pairs += sampled([(build, name) for build in wgmma for name in build.epilogues[1:]], 5)
        return [dataclasses.replace(build, epilogue=name) for build, name in pairs] + sampled(others, 2)
    turn = TARGETS.index(target)
    return sampled(builds, 2, turn) + sampled(zero_points + shuffled + gated + grouped, 4, turn)


def name_of(build):
    tile, variant = build.tile, build.variant
    fields = "_".join(map(str, vars(tile).values()))
    weight = f"{variant.gating or variant.shuffle_rows}-{variant.grouping}"
    return f"{build.target.name}-{variant.mode}-{variant.summation}-{weight}-{build.epilogue}-{fields}"


def assert_stays_in_registers(report):
    (usage,) = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report["log"])
    assert usage == ("0", "0", "0"), report["log"]
    # ptxas only mentions it when it serialises wgmma or ignores setmaxnreg.
    assert not re.search(r"warning|Performance Loss|serialized|ignored", report["log"]), report["log"]


@pytest.mark.parametrize("build", [build for target in TARGETS for build in builds_on(target)], ids=name_of)
def test_gemm(build):
    report = json.loads(build.kernel.compile(build.target, Inspector()))
    assert_stays_in_registers(report)
    is_int8 = build.variant.dtype == torch.int8
    if build.tile.loop == "wgmma":
        wanted = f"wgmma.mma_async.sync.aligned.m64n{build.warp_n}k32.{'s32.s8.s8' if is_int8 else 'f32.e4m3.e4m3'}"
    else:
        wanted = f"mma.sync.aligned.m16n8k32.row.col.{'s32.s8.s8.s32' if is_int8 else 'f32.e4m3.e4m3.f32'}"
    assert (report["matrix"], report["has_tma"]) == ([wanted], build.tile.loop == "wgmma")
    registers = int(re.search(r"Used (\d+) registers", report["log"])[1])
    assert registers * build.threads * build.blocks_per_processor <= 65536
    assert not re.search(r"[1-9]\d* bytes smem", report["log"])  # it would misalign the dynamic part


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_the_other_kernels(target):
    kernels = all_kernels(target, modes=())
    assert {"quantize", "merge_rows", "rng_state", "count_segments"} <= {kernel.name for kernel in kernels}
    for kernel in kernels if target.is_hopper else sampled(kernels, 2, TARGETS.index(target)):
        print(kernel)
        assert_stays_in_registers(json.loads(kernel.compile(target, Inspector())))


def builds_for_another_release(target):
    """Every tile in every mode, and every other one gated or grouped. The epilogues take turns."""
    builds = [build for mode in MODES for build in listed_builds(Variant.of_mode(mode), target)]
    builds += [
        build
        for variant in gated_variants(target) + grouped_variants(target)
        for build in listed_builds(variant, target)[::-2]
    ]
    builds = [build for build in builds if build.tile.loop == default_loop(target)]
    return [dataclasses.replace(build, epilogue=name) for build, name in zip(builds, itertools.cycle(EPILOGUES))]


@pytest.mark.parametrize("build", sampled(builds_for_another_release(HOPPER), 4), ids=name_of)
def test_nvrtc_12_8_neither_serialises_nor_spills(build):
    assert_stays_in_registers({"log": build.kernel.compile(HOPPER, OtherNvrtc("12.8")).decode()})


@pytest.mark.parametrize("name", ["sm_107", "sm_110"])
def test_the_newest_chips_do_not_spill(name):
    target = find_target(name)
    kernels = [*(build.kernel for build in builds_for_another_release(target)), *all_kernels(target, modes=())]
    for kernel in sampled(kernels, 5, int(name[-1])):
        print(kernel)
        assert_stays_in_registers({"log": kernel.compile(target, OtherNvrtc("13.5")).decode()})


def test_a_stack_frame_is_noticed():
    source = """extern "C" __global__ void lookup(int* x) {
      int table[256];
      for (int i = 0; i < 256; ++i) table[x[i]] = i;
      x[0] = table[x[256]];
    }"""
    with pytest.raises(AssertionError, match="1024 bytes stack frame"):
        assert_stays_in_registers(json.loads(compile_source(source, HOPPER, compiler=Inspector())))


def test_a_gpu_newer_than_nvrtc_gets_ptx_that_any_later_chip_can_run():
    future = find_target("sm_990")
    ptx = select_tile(Shape(1, 4096, 4096), Variant.of_mode("fp8"), future).build.kernel.compile(future).decode()
    newest = max(Nvrtc()._call("nvrtcGetSupportedArchs"))
    assert re.findall(r"^\.target (\S+)", ptx, re.MULTILINE) == [f"sm_{newest}"]  # a suffix would tie it to one chip
    assert ".entry gemm(" in ptx
    assert "mma.sync.aligned.m16n8k32" in ptx


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_chip_gets_tiles_that_fit_its_shared_memory(capability):
    target = find_target(f"sm_{capability}")
    assert target.shared_bytes <= SHARED_KIB[capability] * 1024
    for variant in gemm_variants(target) + gated_variants(target) + grouped_variants(target):
        builds = [select_tile(Shape(m, 8192, 8192), variant, target).build for m in (1, 100, 8192)]
        assert max(build.shared_bytes for build in builds + listed_builds(variant, target)) <= target.shared_bytes


def test_a_tile_that_fits_one_chip_is_refused_on_another():
    tile, arguments = TileConfig("mma", 128, 128, 128, 2, 4, 4), (Shape(512, 512, 512), Variant(torch.int8))
    assert select_tile(*arguments, find_target("sm_80"), tile).build.tile == tile
    with pytest.raises(ValueError, match=r"on sm_86: it needs 13\d{4} bytes of shared memory, and the chip has 101376"):
        select_tile(*arguments, find_target("sm_86"), tile)


def test_reserving_too_little_shared_memory_fails_the_compile():
    build = build_loop(TileConfig("mma", 16, 64, 128, 1, 4, 2), Variant(torch.int8), HOPPER)
    source = build.kernel.source.replace(f"SHARED_BYTES {build.shared_bytes}", f"SHARED_BYTES {2 * build.stage_bytes}")
    with pytest.raises(CompileError, match="the host reserves too little shared memory"):
        compile_source(source, HOPPER)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    ("sound", "faulty", "message"),
    [
        ("const TileCoefficients& multiply(", "TileCoefficients multiply(", "must give const TileCoefficients"),
        ("kPatchCols = kWarpN,", "kPatchCols = kWarpN / 2,", "a warp must hold a whole patch"),
    ],
)
def test_a_pipeline_that_breaks_the_contract_fails_the_compile(target, sound, faulty, message, monkeypatch):
    files, name = dict(sources.source_files()), "hip/gemm/mma/pipeline.h"
    files[name] = files[name].replace(sound, faulty)
    monkeypatch.setattr(sources, "source_files", lambda: files)
    build = build_loop(TileConfig("mma", 64, 64, 128, 2, 2, 2), Variant(torch.int8), find_target(target))
    with pytest.raises(CompileError, match=message):
        build.kernel.compile(build.target)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_host_layout_that_is_not_the_devices_fails_the_compile(target, monkeypatch):
    def compile_assertions():
        return compile_source(
            "\n".join(['#include "hip/gemm/args.h"', *layout_assertions("GemmArgs")]), find_target(target)
        )

    assert compile_assertions()
    other_name = {"m": "n", "n": "m"}
    fields = kernel_args._struct("GemmArgs")[1]
    swapped = pack_layout("GemmArgs", [field._replace(name=other_name.get(field.name, field.name)) for field in fields])
    monkeypatch.setattr(kernel_args, "layout", lambda name: swapped if name == "GemmArgs" else layout(name))
    with pytest.raises(CompileError, match=r'(failed with "|requirement .*: )GemmArgs::m\b'):
        compile_assertions()


def test_packing_follows_c():
    fields = [Field("flag", ctypes.c_bool), Field("data", ctypes.c_void_p), Field("slot", ctypes.c_int32, 64)]
    packed = pack_layout("Example", fields)
    assert (packed.data.offset, packed.slot.offset, ctypes.sizeof(packed)) == (8, 64, 128)
    with pytest.raises(AttributeError):
        packed().flagg = True


def test_tensor_maps_are_aligned_as_the_copy_engine_needs():
    arguments = layout("GemmArgs")
    assert {
        getattr(arguments, name).offset % 64 for name, _ in arguments._fields_ if re.match(r"(a|b|out)_map", name)
    } == {0}
    assert ctypes.sizeof(arguments) <= 4096
