"""Split-K's counters under graph capture, which the emulated GPU is told is going on."""

from unittest import mock

import pytest
import torch

import bimetal
from bimetal.ops.gemm import counters
from tests.emulated_gpu import emulated_gpu
from tests.support import assert_gemm, random_problem

TILE = bimetal.TileConfig("mma", 16, 64, 256, 1, 4, 1, split_k=2, in_flight=4)


@pytest.fixture
def gpu():
    with emulated_gpu("gfx942", fresh=True) as gpu:
        yield gpu


def test_captured_calls_launch_no_fill(gpu):
    problem = random_problem(3, 200, 512, torch.int8)
    bimetal.gemm(*problem, config=TILE)
    gpu.is_capturing = lambda: True
    with mock.patch.object(torch, "zeros", side_effect=AssertionError("a fill")):
        results = [bimetal.gemm(*problem, config=TILE) for _ in range(2)]
    for result in results:
        assert_gemm(result, *problem)


@pytest.mark.parametrize("warmed_up", [True, False])
def test_no_two_captured_calls_share_a_counter_even_when_the_stock_runs_out(gpu, warmed_up, monkeypatch):
    monkeypatch.setattr(counters, "_GRAPH_COUNTERS", 10)
    taken = [counters.arrival_counters(gpu, 4)] if warmed_up else []
    gpu.is_capturing = lambda: True
    for tiles in (4, 5, 3, 1, 2):
        taken.append(counters.arrival_counters(gpu, tiles))
        assert len(taken[-1]) == tiles
    for each in taken:
        assert not each.any()
        each.fill_(1)
