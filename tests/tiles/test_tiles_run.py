"""Every tile that a table lists gives right results, at ragged edges, with and without split-K."""

import dataclasses
import itertools

import pytest
import torch

import bimetal
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.tiles.config import MODES, Variant
from bimetal.tiles.selection import default_loop, listed_builds
from tests.support import (
    FP8,
    Guarded,
    assert_gemm,
    embedded,
    random_block_problem,
    random_problem,
    run_gemm,
    with_processors,
)

pytestmark = pytest.mark.needs("gpu")


def cases(backend, variant):
    """Each listed tile with its shapes: less than one tile, and a few of them with a tail in every direction."""
    target = backend.gpu.target
    builds = [build for build in listed_builds(variant, target) if build.tile.loop == default_loop(target)]
    assert builds
    for build in builds:
        tile = build.tile
        yield tile, (3, 32, 48)
        for split_k in {1, min(3, build.max_split_k)}:
            yield dataclasses.replace(tile, split_k=split_k), (tile.m + 5, 2 * tile.n + 32, 3 * tile.k + 16)
        if tile.loop == "wgmma":  # several tiles for each persistent block, and several laps of every ring
            yield tile, (20 * tile.m - 3, 22 * tile.n - 32, 2192)


def check_mode(backend, mode):
    for tile, (m, n, k) in cases(backend, Variant.of_mode(mode)):
        make = random_block_problem if mode == "fp8_block" else random_problem
        problem = (
            *make(m, n, k, torch.int8 if mode == "int8" else FP8, backend.device),
            torch.randn(n).to(backend.device),
        )
        out = Guarded((m, n), torch.bfloat16, backend.device)
        bimetal.gemm(*problem, out=out.tensor, config=tile, fast_accum=mode == "fp8_fast")
        print(tile, m, n, k)
        assert_gemm(out.check(), *problem, blocks=mode == "fp8_block", fast_accum=mode == "fp8_fast")


def test_int8(backend):
    check_mode(backend, "int8")


@pytest.mark.needs("fp8")
@pytest.mark.parametrize("mode", MODES[1:])
def test_fp8(backend, mode):
    check_mode(backend, mode)


@pytest.mark.needs("fp8", "hardware")
def test_block_scales_whose_rows_start_on_16_bytes(backend):
    """Hopper's copy engine brings those. Each plan then meets scales of the same strides that it cannot bring."""
    groups = 37  # several windows, and slices of K whose first scale is not on 16 bytes
    with with_processors(backend.gpu, 2):
        for tile, (m, n, _) in cases(backend, Variant.of_mode("fp8_block")):
            if m > 2 * tile.m:
                continue
            problems = [random_block_problem(m, n, 128 * groups - 16, device=backend.device) for _ in range(2)]
            a, b, *scales = map(torch.stack, zip(*problems, strict=True))
            for offset in (0, 1):
                padded = [embedded(scale, pad=-groups % 4, offset=offset) for scale in scales]
                out = Guarded((2, m, n), torch.bfloat16, backend.device)
                bimetal.gemm(a, b, *padded, out=out.tensor, config=tile)
                print(tile, m, n, offset)
                assert_gemm(out.check(), a, b, *scales, blocks=True)


@pytest.mark.needs("fp8", "hardware")
@pytest.mark.parametrize("groups", [4, 12, 16, 28])
def test_short_rows_of_block_scales(backend, groups):
    """Hopper copies them as one run of bytes, in which a token's scales are followed by the next one's."""
    with with_processors(backend.gpu, 2):
        for tile, (m, n, _) in cases(backend, Variant.of_mode("fp8_block")):
            if m > 2 * tile.m:
                continue
            problems = [random_block_problem(m, n, 128 * groups - 16, device=backend.device) for _ in range(2)]
            a, b, a_scale, b_scale = map(torch.stack, zip(*problems, strict=True))
            poisoned = a_scale.clone()
            poisoned[:, 1] = torch.nan
            out = Guarded((2, m, n), torch.bfloat16, backend.device)
            bimetal.gemm(a, b, poisoned, b_scale, out=out.tensor, config=tile)
            print(tile, m, n)
            others = [0, *range(2, m)]
            assert out.check()[:, 1].isnan().all()
            assert_gemm(out.tensor[:, others], a[:, others], b, a_scale[:, others], b_scale, blocks=True)


@pytest.mark.needs("fp8", "hardware")
@pytest.mark.parametrize(("m", "n", "k", "warps_n"), [(128, 64, 256, 1), (128, 128, 128, 2), (256, 32, 128, 1)])
def test_unlisted_tiles_of_several_slabs(backend, m, n, k, warps_n):
    """These have two sets of partial sums, or several groups to a step, which no listed one has."""
    if not backend.gpu.target.is_hopper:
        pytest.skip("needs a Hopper GPU")
    for make, split_k in itertools.product((random_problem, random_block_problem), (1, 3)):
        tile = bimetal.TileConfig("wgmma", m, n, k, 4, warps_n, stages=4, split_k=split_k)
        problem = make(m + 5, 2 * n + 32, 2560, FP8, backend.device)
        out = Guarded((m + 5, 2 * n + 32), torch.bfloat16, backend.device)
        with with_processors(backend.gpu, 2):
            bimetal.gemm(*problem, out=out.tensor, config=tile)
        assert_gemm(out.check(), *problem, blocks=make is random_block_problem)


def test_zero_points_into_int8(backend):
    for tile, (m, n, k) in cases(backend, Variant(torch.int8, "zero_point")):
        problem = random_problem(m, n, k, torch.int8, backend.device)
        options = {"a_zero_point": torch.randint(-128, 128, (m,)).int().to(backend.device), "out_scale": 9.0}
        out = Guarded((m, n), torch.int8, backend.device)
        bimetal.gemm(*problem, out=out.tensor, config=tile, **options)
        print(tile, m, n, k)
        assert_gemm(out.check(), *problem, **options)


def test_shuffled_weights(backend):
    for tile, (m, n, k) in cases(backend, Variant(torch.int8, shuffle_rows=32)):
        a, b, a_scale, b_scale = random_problem(m, n, k, torch.int8, backend.device)
        shuffled = b.view(n // 32, 32, k // 16, 16).transpose(1, 2).reshape(n, k)
        out = Guarded((m, n), torch.float16, backend.device)
        operands = Operands(a, shuffled, a_scale, b_scale, out=out.tensor)
        run_gemm(operands, Options(config=tile, shuffle_rows=32))
        print(tile, m, n, k)
        assert_gemm(out.check(), a, b, a_scale, b_scale)
