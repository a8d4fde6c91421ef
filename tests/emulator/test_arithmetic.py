"""Compiled C++ gives the same bits on the interpreter as on the host."""

import ctypes

import pytest
import torch

from tests import emulator

from .build import CLANG, run
from .harness import HERE, compile_hip, launch, loaded, random_integers

SOURCE = (HERE / "arithmetic.hip").read_text()
RESULTS = 128
COUNT = 16384

# Zeros, ones, infinities, a NaN, the ends of the float and integer ranges, and rounding ties.
EDGES = (0, 1, 0x80000000, 0xFFFFFFFF, 0x7FFFFFFF, 0x3F800000, 0xBF800000, 0x7F800000, 0xFF800000, 0x7FC00000)
EDGES += (0x7F7FFFFF, 0x00800000, 0x007FFFFF, 0x00400000, 0x00C00000, 0x80808080)


@pytest.fixture(scope="module")
def inputs():
    edges = torch.tensor(EDGES).to(torch.int32)
    triples = torch.cartesian_prod(edges, edges, edges)
    return torch.cat([triples, random_integers(COUNT - len(triples), 3, dtype=torch.int32)])


@pytest.fixture(scope="module")
def expected(inputs, tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "arithmetic.so"
    flags = "-O1", "-march=native", "-ffp-contract=off", "-fwrapv", "-shared", "-fPIC"
    run(CLANG, "-x", "c++", *flags, "-", "-o", library, "-lm", stdin=SOURCE)
    results = torch.zeros(COUNT, RESULTS, dtype=torch.int32)
    ctypes.CDLL(str(library)).on_host(ctypes.c_void_p(inputs.data_ptr()), ctypes.c_void_p(results.data_ptr()), COUNT)
    return results


@pytest.mark.parametrize(("kernel", "threads", "step"), [("per_lane", 64, 1), ("per_group", 1, 7)])
@pytest.mark.parametrize("target", emulator.TARGETS)
def test_same_bits_as_the_host(target, kernel, threads, step, inputs, expected):
    inputs, expected = inputs[::step].contiguous(), expected[::step]
    results = torch.zeros_like(expected)
    with loaded(compile_hip(SOURCE, target, "-fwrapv"), target) as module:
        launch(module, kernel, inputs, results, grid=(len(inputs) // threads, 1, 1), block=(threads, 1, 1))
    first_wrong = {
        column: [
            hex(value & 0xFFFFFFFF)
            for value in (*inputs[row].tolist(), int(results[row, column]), int(expected[row, column]))
        ]
        for row, column in reversed((results != expected).nonzero().tolist())
    }
    assert not first_wrong, "result index: inputs, result, expected"
