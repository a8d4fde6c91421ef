"""Random operands, poisoned outputs, and an oracle that shares no code with the package."""

import contextlib
import dataclasses
import math
import os
from unittest import mock

import torch

from bimetal import reload_configs
from bimetal.ops.gemm.plan import plan_gemm

FP8, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
POISON = 0xA5
GUARD = 512
EPILOGUES = ("plain", "activated", "general")


def sampled(kernels, every, first=0):
    """Of kernels that differ little, since compiling all of them takes half an hour."""
    return list(kernels) if os.environ.get("BIMETAL_TEST_EVERY_KERNEL") else list(kernels)[first % every :: every]


def random_operand(shape, dtype, device="cpu"):
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype).to(device)
    return (torch.randn(shape) * 40).clamp(-240, 240).to(dtype).to(device)


def random_scale(shape, device="cpu", dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) / 256).to(dtype).to(device)


def random_problem(m, n, k, dtype, device="cpu"):
    """a, b, and scales per token and channel."""
    operands = random_operand((m, k), dtype, device), random_operand((n, k), dtype, device)
    return *operands, random_scale((m, 1), device), random_scale((n,), device)


def random_block_problem(m, n, k, dtype=FP8, device="cpu"):
    groups = math.ceil(k / 128)
    scales = random_scale((m, groups), device), random_scale((math.ceil(n / 128), groups), device)
    return random_operand((m, k), dtype, device), random_operand((n, k), dtype, device), *scales


def embedded(tensor, pad=0, offset=0):
    """The same values, with `pad` elements of poison after each row and `offset` before the first."""
    return Guarded(tensor.shape, tensor.dtype, tensor.device, pad, offset).tensor.copy_(tensor)


class Guarded:
    """`tensor` starts as poison, inside a poisoned buffer that `check()` finds untouched around it."""

    def __init__(self, shape, dtype, device, pad=0, offset=0):
        self._layout = shape, dtype, pad, offset
        size = (math.prod(shape[:-1]) * (shape[-1] + pad) + offset) * dtype.itemsize
        self._bytes = torch.full((size + 2 * GUARD,), POISON, dtype=torch.uint8, device=device)
        self.tensor = self._view(self._bytes)

    def _view(self, buffer):
        shape, dtype, pad, offset = self._layout
        return buffer[GUARD:-GUARD].view(dtype)[offset:].view(*shape[:-1], shape[-1] + pad)[..., : shape[-1]]

    def is_untouched(self):
        return bool((self._bytes == POISON).all())

    def check(self):
        rest = self._bytes.cpu().clone()
        self._view(rest).copy_(self._view(torch.full_like(rest, POISON)))
        assert (rest == POISON).all(), "bytes outside the output were written"
        return self.tensor


def bits(tensor):
    return (
        tensor.cpu()
        .contiguous()
        .view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])
    )


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = (bits(actual) != bits(expected)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} of {actual.numel()} differ, from {wrong[0].tolist()} to {wrong[-1].tolist()}"


def saturate(values, dtype):
    if dtype == torch.int8:
        return values.round().clamp(-128, 127).to(dtype)
    return (values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max) if dtype in (FP8, FNUZ) else values).to(dtype)


def _host(value, dtype):
    return torch.as_tensor(value, dtype=None if torch.is_tensor(value) else torch.float32).cpu().to(dtype)


def _per_row(value, a, dtype):
    value = _host(value, dtype)
    return value.reshape(()) if value.numel() == 1 else value.reshape(*a.shape[:-1], 1)


def _per_column(value, b, dtype):
    value = _host(value, dtype)
    if value.numel() == 1:
        return value.reshape(())
    return value.flatten() if value.numel() == b.shape[-2] else value.reshape(-1, 1, b.shape[-2])


def _epilogue(y, b, bias, activation, out_scale, alpha, beta, previous):
    y = y * _host(alpha, y.dtype)
    if bias is not None:
        y = y + _per_column(bias, b, y.dtype)
    if beta:
        y = y + _host(beta, y.dtype) * _host(previous, y.dtype)
    if activation == "relu":
        y = torch.where(y < 0, 0, y)
    elif activation == "gelu":
        y = 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
    elif activation == "silu":
        y = y / (1 + torch.exp(-y))
    return y if out_scale is None else y * _host(out_scale, y.dtype).reshape(())


def product_and_error(a, b, a_scale, b_scale, a_zero_point=None, blocks=False, fast_accum=False):
    """The scaled product in float64, and how far from it a kernel's sums may be."""
    tokens, weights = a.cpu().double(), b.cpu().double()
    if a_zero_point is not None:
        tokens = tokens - _per_row(a_zero_point, a, torch.float64)
    if blocks:
        n, k = b.shape[-2:]
        tokens = tokens * a_scale.cpu().double()[..., torch.arange(k) // 128]
        weights = weights * b_scale.cpu().double()[..., torch.arange(n) // 128, :][..., torch.arange(k) // 128]
        scales = 1.0
    else:
        scales = _per_row(a_scale, a, torch.float64) * _per_column(b_scale, b, torch.float64)
    y = tokens @ weights.mT * scales
    # NVIDIA's FP8 units align each product to 13 bits below the largest term, the running sum included.
    spread = (tokens**2 @ weights.mT**2).sqrt() * abs(scales) + y.abs()
    precision = (
        2**-20 if a.dtype == torch.int8 else 2**-9 * (math.sqrt(max(a.shape[-1], 128) / 32) if fast_accum else 1)
    )
    return y, precision * spread


def assert_gemm(
    actual, a, b, a_scale, b_scale, bias=None, *, activation=None, out_scale=None, a_zero_point=None, alpha=1.0,
    beta=0.0, previous=None, blocks=False, fast_accum=False,
):  # fmt: skip
    """int8 must have the documented bits. Everything else must be within the error that its arithmetic allows."""
    rest = b, bias, activation, out_scale, alpha, beta, previous
    if a.dtype == torch.int8 and activation in (None, "relu"):
        tokens = a.cpu().double() - (0 if a_zero_point is None else _per_row(a_zero_point, a, torch.float64))
        sums = (tokens @ b.cpu().double().mT).long()  # exact: far below 2^53
        y = sums.float() * _per_row(a_scale, a, torch.float32) * _per_column(b_scale, b, torch.float32)
        return assert_same_bits(actual, saturate(_epilogue(y, *rest), actual.dtype))

    y, error = product_and_error(a, b, a_scale, b_scale, a_zero_point, blocks, fast_accum)
    expected, gain = _epilogue(y, *rest), abs(alpha) * (1 if out_scale is None else abs(float(out_scale)))
    return assert_rounds(actual, expected, error * gain + 2**-19 * expected.abs() + 1e-7)


def assert_rounds(actual, expected, allowed):
    """`actual` is the nearest value of its dtype to something within `allowed` of `expected`."""
    if actual.dtype == torch.int8:
        expected, allowed = expected.clamp(-128, 127), allowed + 0.5
    else:
        limits = torch.finfo(actual.dtype)
        expected = expected.clamp(-limits.max, limits.max)
        allowed = allowed + (expected.abs() + allowed).clamp(min=limits.tiny) * (
            2**-4 if actual.itemsize == 1 else limits.eps / 2
        )
    assert actual.shape == expected.shape
    wrong = (~((actual.cpu().double() - expected).abs() <= allowed)).nonzero()
    assert len(wrong) == 0, (
        f"{len(wrong)} of {actual.numel()} are off, from {wrong[0].tolist()} to {wrong[-1].tolist()}"
    )


def shuffled(b, rows):
    """`b` in shuffle_weight's layout (rows, 16)."""
    n, k = b.shape
    return b.reshape(n // rows, rows, k // 16, 16).transpose(1, 2).reshape(n, k)


@contextlib.contextmanager
def with_processors(gpu, count):
    """Plans as if the GPU had this many. With few, even a small problem gives a persistent block several tiles."""
    with mock.patch.object(gpu, "target", dataclasses.replace(gpu.target, processors=count)):
        reload_configs()
        try:
            yield
        finally:
            reload_configs()


def run_gemm(operands, options):
    """With any of the options, which no one public op has."""
    return plan_gemm(operands, options)(*operands)
