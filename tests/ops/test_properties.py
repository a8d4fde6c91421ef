"""Seeded random calls against the oracle. `--cases` says how many, and `--first-seed` draws others.

One seed is one kernel with several calls, so parallel workers seldom compile the same thing.
"""

import contextlib
import dataclasses
import itertools
import math
import random

import pytest
import torch

import bimetal
from bimetal.backends.targets import find_target
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.tiles.config import Variant
from bimetal.tiles.selection import default_loop
from tests.fused_oracle import GATES, check_gated_build
from tests.ops.quantize.test_quantize import GRANULARITIES, activations, expected
from tests.random_gemm import FLOATS, Placed, RandomGemm
from tests.support import EPILOGUES, FP8, assert_gemm, assert_same_bits, random_problem, with_processors

MOST_SEEDS = 160  # about one for each tile and variant on Hopper


def pytest_generate_tests(metafunc):
    cases, first = metafunc.config.getoption("cases"), metafunc.config.getoption("first_seed")
    seeds = min(math.ceil(cases / 8), MOST_SEEDS)
    if metafunc.function is not test_gemm:
        cases, seeds = math.ceil(cases / 8), math.ceil(seeds / 8)
    pairs = [pytest.param(seed, math.ceil(cases / seeds), id=f"seed{seed}") for seed in range(first, first + seeds)]
    metafunc.parametrize(("seed", "count"), pairs)


def generators(backend, seed, count):
    """Each case has its own, so that it does not depend on how many came before."""
    for case in range(count):
        rng = random.Random(f"{backend.name} {seed} {case}")
        torch.default_generator.manual_seed(rng.getrandbits(63))
        yield rng


def build_for(backend, seed, is_gated=False):
    """Successive seeds take the variants and epilogues in turn, and each variant's tiles in an order of its own."""
    target = backend.gpu.target if backend.gpu else find_target("gfx942")  # the CPU takes any tile, and ignores it
    builds = [build for build in gemm_builds(target) if build.tile.loop == default_loop(target)]
    builds = [build for build in builds if bool(build.variant.gating) == is_gated]
    variants = [list(group) for _, group in itertools.groupby(builds, lambda build: build.variant)]
    lap, index = divmod(seed, len(variants))
    random.Random(f"{backend.name} {index}").shuffle(variants[index])
    epilogue = EPILOGUES[(lap + index) % len(EPILOGUES)]
    return dataclasses.replace(variants[index][lap % len(variants[index])], epilogue=epilogue)


def test_gemm(backend, seed, count):
    build = build_for(backend, seed)
    processors = random.Random(seed).choice([2, 3, 7, None]) if backend.gpu else None
    most_work = 2**26 if backend.device.type == "cuda" else 2**24
    with with_processors(backend.gpu, processors) if processors else contextlib.nullcontext():
        for case, rng in enumerate(generators(backend, seed, count)):
            # Selection may ask for other kernels, so it is left to the variant whose kernels other tests need too.
            is_selected = build.variant == Variant(torch.int8) and rng.random() < 0.25
            call = RandomGemm.draw(rng, build, not is_selected, most_work)
            try:
                call.check(result := call.run(backend.device))
                if result.device != backend.device and build.variant.mode == "int8" and call.activation is None:
                    assert_same_bits(result, call.run(result.device))
            except Exception:
                print(f"case {case}, with processors={processors}: {call}")
                raise


def test_gated_gemm(backend, seed, count):
    for case, rng in enumerate(generators(backend, seed, count)):
        build = build_for(backend, seed * count + case, is_gated=True)
        sizes = rng.randint(1, 2 * build.tile.m), rng.randint(1, 2 * build.tile.n), rng.randint(129, 1200)
        options = rng.randint(1, 4), rng.choice(FLOATS), rng.choice(GATES)
        print(build.tile, build.variant, sizes, options)
        check_gated_build(build, backend.device, *sizes, *options)


def test_a_row_has_the_same_bits_in_any_batch(backend, seed, count):
    for rng in generators(backend, seed, count):
        m, n, k = rng.randint(2, 200), rng.randint(1, 150), rng.randint(1, 1000)
        a, b, a_scale, b_scale = random_problem(m, n, k, torch.int8, backend.device)
        whole = bimetal.gemm(a, b, a_scale, b_scale).cpu()
        assert_gemm(whole, a, b, a_scale, b_scale)
        first = rng.randrange(m)
        for rows in (slice(first, first + 1), slice(first, rng.randint(first + 1, m))):
            assert_same_bits(bimetal.gemm(a[rows], b, a_scale[rows], b_scale), whole[rows])


def test_quantize(backend, seed, count):
    for rng in generators(backend, seed, 2 * count):
        rows = rng.choice([1, rng.randint(2, 9), rng.randint(120, 140)])
        cols = rng.choice([1, 8]) * rng.randint(1, 2500 // max(rows, 1 + (rows > 1) * 3) + 20)
        x = activations(rows, cols, kind=rng.choice(FLOATS))
        x[rng.randrange(rows), : rng.choice([0, 128, cols])] = 0
        placed, kind, granularity = Placed.at_random(x, rng), rng.choice([torch.int8, FP8]), rng.choice(GRANULARITIES)
        print(placed, kind, granularity)
        results = bimetal.quantize(placed.view(placed.buffer.to(backend.device)), kind, granularity)
        for actual, wanted in zip(results, expected(x, kind, granularity), strict=True):
            assert_same_bits(actual, wanted)
