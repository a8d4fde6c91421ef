"""Calls as AITER's users make them, for any object in layout (16, 16), and what they must give."""

import torch

from bimetal.backends.amd.aiter_manifest import listed_objects
from bimetal.compat import aiter
from tests.support import Guarded, embedded, random_block_problem, random_problem, shuffled

PRESENT = [gemm for gemm in listed_objects() if gemm.weight_layout == (16, 16)]
(FLATMM,) = (gemm for gemm in PRESENT if gemm.file.startswith("flatmm"))
FOLDERED = [gemm for gemm in PRESENT if gemm is not FLATMM]  # those with AITER's usual arguments


def name_of(gemm):
    return f"{gemm.arch}-{gemm.file.split('/')[0].split('_')[0]}-{gemm.tile[0]}x{gemm.tile[1]}"


def truncated(values):
    """To bfloat16, toward zero."""
    return (values.view(torch.int64) & -(1 << 45)).view(torch.float64)


class Call:
    """A test may replace any attribute before it runs the call. The scales are by token and by channel or block."""

    def __init__(self, gemm, m, n, k, pad_a=0, pad_b=0, pad_c=0):
        self.gemm, self.has_blocks = gemm, gemm.dtype != torch.int8
        problem = random_block_problem if self.has_blocks else random_problem
        a, self.weight, self.a_scale, self.b_scale = problem(m, n, k, gemm.dtype)
        self.a, self.pad_b, self.out = embedded(a, pad_a), pad_b, Guarded((m, n), gemm.out_dtype, "cpu", pad_c)
        self.bias = None if gemm is FLATMM else torch.randn(1, n)

    def with_small_integers(self):
        """Every partial sum is then a bfloat16, so split-K has one right result in any order."""
        for matrix in (self.a, self.weight):
            matrix.copy_(torch.randint(-1, 2, matrix.shape) * (torch.rand(matrix.shape) < 0.2))
        self.a_scale, self.b_scale = (2.0 ** torch.randint(0, 2, each.shape) for each in (self.a_scale, self.b_scale))
        self.bias = self.bias.mul(4).round()
        return self

    def shuffled_weight(self):
        padding = torch.full((len(self.weight), self.pad_b), 0xFF, dtype=torch.uint8)
        return shuffled(torch.cat([self.weight.view(torch.uint8), padding], 1), 16).view(self.weight.dtype)

    def run(self, b=None, **settings):
        a, b, out = self.a, self.shuffled_weight() if b is None else b, self.out.tensor
        settings = {"kernelName": self.gemm.symbol, "bias": self.bias} | settings
        by_column = self.a_scale.T.contiguous()
        if self.gemm is FLATMM:
            result = aiter.flatmm_a8w8_blockscale_asm(a, b, by_column, self.b_scale.T.contiguous(), out)
        elif self.has_blocks:
            result = aiter.gemm_a8w8_blockscale_bpreshuffle_asm(a, b, out, by_column.T, self.b_scale, **settings)
        else:
            result = aiter.gemm_a8w8_asm(a, b, self.a_scale, self.b_scale, out, **settings)
        assert result is out
        return self

    def exact(self):
        """The result in float64, and the sum of its terms' magnitudes."""
        (n, k), a, b = self.weight.shape, self.a.double(), self.weight.double()
        if self.has_blocks:
            a = a * self.a_scale[:, torch.arange(k) // 128]
            b = b * self.b_scale[torch.arange(n) // 128][:, torch.arange(k) // 128]
        else:
            a, b = a * self.a_scale, b * self.b_scale[:, None]
        bias = torch.zeros(()) if self.bias is None else self.bias
        return a @ b.T + bias, a.abs() @ b.abs().T + bias.abs()

    def assert_rounded(self, rounding=None):
        """Once, from within float32's error of the exact result. The default is the object's own way."""
        rounding = rounding or (torch.Tensor.half if self.gemm is FLATMM else truncated)
        (exact, magnitude), out = self.exact(), self.out.check().double()
        least, most = (rounding(exact + sign * 2**-21 * magnitude).double() for sign in (-1, 1))
        assert ((least <= out) & (out <= most)).all()
