"""AITER's hand-written gfx942 GEMMs."""

import re
import struct
from typing import NamedTuple

import pytest
import torch

from tests import emulator

from .aiter_objects import hsa_folder
from .harness import HipError, disassemble, launch, loaded, ordered, random_integers

S_NOP = 0xBF800000


class Gemm(NamedTuple):
    file: str
    symbol: str
    tile_m: int
    counts_slices: bool  # the last argument is the number of K slices, not its logarithm

    def code(self):
        return (hsa_folder() / "gfx942" / self.file).read_bytes()


def i8gemm(tile_m):
    name = f"I8gemm_bf16_perTokenI8_BpreShuffle_{tile_m}x128"
    return Gemm(f"i8gemm/{name}.co", f"_ZN5aiter{len(name)}{name}E", tile_m, counts_slices=True)


WHOLE_K = Gemm("gemm_a8w8_m128_noSplitK.co", "gemm_kernel_func", 128, counts_slices=False)
SPLIT_K = [Gemm("gemm_a8w8_m128_splitK.co", "gemm_kernel_func", 128, counts_slices=False), i8gemm(128), i8gemm(192)]


class Problem:
    def __init__(self, m, n, k):
        generator = torch.Generator().manual_seed(0)
        self.a, self.b = random_integers(m, k, dtype=torch.int8), random_integers(n, k, dtype=torch.int8, seed=1)
        self.a_scale, self.b_scale = (torch.rand(size, generator=generator) / 100 for size in (m, n))
        self.bias = torch.randn(n, generator=generator)

    def in_fp32(self):
        return (self.a.long() @ self.b.long().T).float() * self.a_scale[:, None] * self.b_scale + self.bias

    def run(self, gemm, slices=1, slack=8192, code=None):
        """``slack`` elements follow each input, because these kernels prefetch past the end."""
        (m, k), n = self.a.shape, len(self.b)
        shuffled = self.b.view(n // 32, 32, k // 16, 16).transpose(1, 2)
        inputs = self.a, shuffled, self.a_scale, self.b_scale, self.bias
        padded = [torch.nn.functional.pad(each.flatten(), (0, slack)) for each in inputs]
        out = torch.zeros(m, n, dtype=torch.bfloat16)
        sizes = m, n, k, k, k, 2 * n, slices if gemm.counts_slices else slices.bit_length() - 1
        grid = n // 128 * slices, -(-m // gemm.tile_m), 1
        with loaded(code or gemm.code(), "gfx942") as module:
            launch(module, gemm.symbol, out, *padded, *sizes, grid=grid, block=(256, 1, 1), slot=16)
        return out


def round_ties_away(x):
    return ((x.view(torch.int32) + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16)


@pytest.mark.parametrize("shape", [(1, 128, 128), (200, 256, 384), (400, 384, 1024)], ids=str)
@pytest.mark.parametrize("order", emulator.ORDERS)
@pytest.mark.parametrize("gemm", [WHOLE_K, i8gemm(128), i8gemm(192)], ids=lambda gemm: gemm.file)
def test_bit_exact_without_split_k(gemm, order, shape):
    problem = Problem(*shape)
    with ordered(order), emulator.ignoring_lds_races():
        assert torch.equal(problem.run(gemm), round_ties_away(problem.in_fp32()))


@pytest.mark.parametrize("gemm", SPLIT_K, ids=lambda gemm: gemm.file)
def test_split_k(gemm):
    """Each workgroup zeroes part of the output while others add to it. With that left to the host, any order works."""
    problem = Problem(200, 256, 1024)
    expected = problem.in_fp32()

    def error(code):
        return (problem.run(gemm, slices=4, code=code) - expected).norm() / expected.norm()

    code = gemm.code()
    ((head, tail),) = re.findall(r"buffer_store_dword .* nt sc1 .*: (\w{8}) (\w{8})", disassemble(code))
    no_zeroing = code.replace(struct.pack("<2I", int(head, 16), int(tail, 16)), struct.pack("<2I", S_NOP, S_NOP))
    for order in emulator.ORDERS:
        with ordered(order), emulator.ignoring_lds_races():
            assert error(no_zeroing) < 0.005
            assert error(code) > 0.1


@pytest.mark.parametrize("gemm", [WHOLE_K, *SPLIT_K], ids=lambda gemm: gemm.file)
def test_reliance_on_timing_is_caught(gemm):
    """The 128-row kernels reuse LDS with loads to it in flight. The 192-row one skips a barrier after such loads."""
    with pytest.raises(HipError, match="LDS race"):
        Problem(128, 128, 256).run(gemm)


def test_reading_past_an_input_is_caught():
    with pytest.raises(HipError, match="out of bounds: 4-byte load"):
        Problem(1, 128, 128).run(WHOLE_K, slack=0)
