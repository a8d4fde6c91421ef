"""Real hiprtc 6.3, which .ci/install-test-tools installs, and the choice between it and clang."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import bimetal
from bimetal.backends.amd import compilers as amd_compilers
from bimetal.backends.amd import libraries as amd_libraries
from bimetal.backends.amd.compilers import find_amd_compiler
from bimetal.backends.amd.hiprtc import Hiprtc
from bimetal.backends.amd.hsaco import read_code_object
from bimetal.backends.jit.compiler import compile_source
from bimetal.backends.targets import AMD_TARGETS
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.tiles.config import Variant
from tests.emulated_gpu import amd_compiler, emulated_gpu
from tests.fused_oracle import check_gated_build
from tests.support import Guarded, assert_gemm, assert_same_bits, random_block_problem, random_problem, run_gemm

ROCM = Path(__file__).parents[2] / ".build" / "hiprtc"
LIBRARY = ROCM / "lib" / "libhiprtc.so"
TARGETS = [name for name in AMD_TARGETS if name != "gfx950"]


@pytest.fixture(scope="module")
def hiprtc():
    assert LIBRARY.exists(), "run .ci/install-test-tools"
    return Hiprtc(LIBRARY)


@pytest.fixture
def rocm_machine(hiprtc, monkeypatch):
    monkeypatch.delenv("BIMETAL_AMD_COMPILER", raising=False)
    monkeypatch.setenv("ROCM_PATH", str(ROCM))
    monkeypatch.setattr(amd_libraries, "loaded_libraries", lambda _: [])
    monkeypatch.setattr(torch, "__file__", str(ROCM / "no-torch" / "__init__.py"))


def sampled_builds(target):
    """Every tile and every variant at least once, and every tile with block scales, which need the most registers."""
    builds = gemm_builds(target)
    chosen = [build for build in builds if build.variant == Variant.of_mode("fp8_block")]
    for build in reversed(builds):  # the largest tile in each variant, then the remaining tiles
        if all(build.variant != other.variant for other in chosen) or all(build.tile != other.tile for other in chosen):
            chosen.append(build)
    return chosen


@pytest.mark.parametrize("name", TARGETS)
def test_hiprtc_gemms_have_no_scratch_and_are_right(hiprtc, name):
    torch.manual_seed(0)
    with amd_compiler(LIBRARY), emulated_gpu(name, fresh=True) as gpu:
        for build in sampled_builds(gpu.target):
            tile, variant, has_blocks = build.tile, build.variant, build.variant.summation == "block"
            print(tile, variant)
            assert read_code_object(build.kernel.compile(gpu.target, hiprtc)).kernels["gemm"].scratch_bytes == 0
            if variant.gating:
                check_gated_build(build, "cpu", tile.m + 3, tile.n + 5, 2 * tile.k + 16)
                continue
            m, n, k = tile.m + 3, tile.n + 160, 5 * tile.k + 32
            a, b, *scales = (random_block_problem if has_blocks else random_problem)(m, n, k, variant.dtype)
            weight = bimetal.shuffle_weight(b, (variant.shuffle_rows, 16)) if variant.shuffle_rows else b
            zero_point = torch.randint(-128, 128, (m,)).int() if variant.summation == "zero_point" else None
            out, config = Guarded((m, n), torch.bfloat16, "cpu"), dataclasses.replace(tile, split_k=2)
            options = Options(fast_accum=variant.mode == "fp8_fast", config=config, shuffle_rows=variant.shuffle_rows)
            run_gemm(Operands(a, weight, *scales, out=out.tensor, a_zero_point=zero_point), options)
            assert_gemm(out.check(), a, b, *scales, a_zero_point=zero_point, blocks=has_blocks)


@pytest.mark.parametrize("name", ["gfx942", "gfx1201"])
def test_hiprtc_compiles_the_other_kernels_from_several_threads(hiprtc, name):
    target = AMD_TARGETS[name]
    kernels = list({kernel.name: kernel for kernel in all_kernels(target, modes=())}.values())
    with ThreadPoolExecutor(2) as pool:
        images = list(pool.map(lambda kernel: kernel.compile(target, hiprtc), kernels))
    for kernel, code in zip(kernels, map(read_code_object, images), strict=True):
        assert (code.target, code.kernels[kernel.name].scratch_bytes) == (name, 0)


def test_hiprtc_quantizer_has_the_cpus_bits(hiprtc):
    x = torch.randn(9, 520, generator=torch.Generator().manual_seed(0)).bfloat16()
    with amd_compiler(LIBRARY), emulated_gpu("gfx942", fresh=True):
        results = bimetal.quantize(x, torch.float8_e4m3fn, "group")
    for actual, expected in zip(results, bimetal.quantize(x, torch.float8_e4m3fn, "group"), strict=True):
        assert_same_bits(actual, expected)


def test_hiprtc_reports_its_release_and_errors(hiprtc):
    assert hiprtc.version.startswith("hiprtc 6.3.")
    with pytest.raises(bimetal.CompileError, match="could not compile for gfx942") as raised:
        compile_source("__global__ void broken() { undeclared(); }", AMD_TARGETS["gfx942"], compiler=hiprtc)
    assert "undeclared" in raised.value.log


def test_hiprtc_6_is_never_given_gfx950(hiprtc):
    with pytest.raises(bimetal.BackendError, match=r"too old for gfx950, which needs 7\.0"):
        hiprtc.compile("", {}, AMD_TARGETS["gfx950"], [])


@pytest.mark.usefixtures("rocm_machine")
def test_hiprtc_is_preferred_where_it_knows_the_chip(monkeypatch):
    assert find_amd_compiler("gfx942").version.startswith("hiprtc")
    assert "clang" in find_amd_compiler("gfx950").version
    monkeypatch.setenv("BIMETAL_AMD_COMPILER", "clang")
    assert "clang" in find_amd_compiler("gfx942").version


@pytest.mark.usefixtures("rocm_machine")
@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("hiprtc", "too old for gfx950"),
        ("nvcc-99", "must be hiprtc, clang"),
        ("true", "is not clang"),
        ("absent/libhiprtc.so", "cannot be loaded as hiprtc"),
    ],
)
def test_a_chosen_compiler_is_not_replaced(choice, message, monkeypatch):
    monkeypatch.setenv("BIMETAL_AMD_COMPILER", choice)
    with pytest.raises(bimetal.BackendError, match=f"BIMETAL_AMD_COMPILER is '{choice}', but .*{message}"):
        find_amd_compiler("gfx950")


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("BIMETAL_AMD_COMPILER", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(amd_compilers, "find_hiprtc", lambda: None)
    monkeypatch.setattr(amd_compilers, "rocm_roots", list)
    with pytest.raises(bimetal.BackendError, match=r"hiprtc was not found; clang was not found\. Install"):
        find_amd_compiler("gfx942")
