"""What follows the sums: alpha, beta, bias, activations, the output scale and 8-bit outputs."""

import pytest
import torch
from torch.nn import functional

import bimetal
from tests.support import FNUZ, FP8, Guarded, assert_gemm, assert_same_bits, embedded, random_problem, saturate

OUT_TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8, FP8]


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
def test_the_whole_epilogue(backend, dtype, activation):
    problem = (*random_problem(40, 136, 256, dtype, backend.device), torch.randn(136, device=backend.device))
    options = {"activation": activation, "alpha": 1.3, "beta": -0.7, "out_scale": 40.0}
    for out_dtype in OUT_TYPES:
        for pad in (0, 3):
            previous = (torch.randn(40, 136) * 3).to(out_dtype)
            out = Guarded((40, 136), out_dtype, backend.device, pad)
            bimetal.gemm(*problem, out=out.tensor.copy_(previous), **options)
            assert_gemm(out.check(), *problem, previous=previous, **options)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_a_bias_and_an_activation(backend, dtype, activation):
    problem = (*random_problem(40, 136, 256, dtype, backend.device), torch.randn(136, device=backend.device))
    for out_dtype in (torch.bfloat16, torch.float16):
        out = Guarded((40, 136), out_dtype, backend.device)
        bimetal.gemm(*problem, out=out.tensor, activation=activation)
        assert_gemm(out.check(), *problem, activation=activation)


def test_calls_that_differ_only_in_alpha_or_beta(backend):
    problem = random_problem(40, 136, 256, torch.int8, backend.device)
    previous = torch.randn(40, 136, device=backend.device).bfloat16()
    for options in ({}, {"alpha": 2.0}, {"beta": 2.0}, {"alpha": 1.0, "beta": 0.0}):
        assert_gemm(bimetal.gemm(*problem, out=previous.clone(), **options), *problem, previous=previous, **options)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_activations_over_their_whole_range(backend, activation):
    bias = torch.cat([torch.linspace(-12, 12, 130), torch.tensor([-1e30, -200, -90, 90, 200, 1e30])])
    a, b, _, _ = random_problem(40, 136, 256, torch.int8, backend.device)
    result = bimetal.gemm(a, b, 0.0, 0.0, bias.to(backend.device), activation=activation, out_dtype=torch.float32)
    expected = (
        functional.silu(bias.double()) if activation == "silu" else functional.gelu(bias.double(), approximate="tanh")
    )
    torch.testing.assert_close(result.cpu().double(), expected.expand(40, 136), rtol=1e-5, atol=1e-12)


def test_beta_zero_never_reads_out(backend):
    problem = random_problem(40, 136, 256, torch.int8, backend.device)
    out = torch.full((40, 136), torch.nan, device=backend.device)
    assert_gemm(bimetal.gemm(*problem, out=out), *problem)


def assert_rounding(backend, out_dtype):
    """Every value, every tie between two, their neighbours, and what lies beyond the ends."""
    grid = torch.arange(256).byte().view(out_dtype).float().nan_to_num(0).unique()
    ties = (grid[1:] + grid[:-1]) / 2
    beyond = torch.tensor([449, 464, 465, 1e9, torch.inf])
    values = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1]), beyond, -beyond])
    a, b, _, _ = random_problem(3, len(values), 16, torch.int8, backend.device)
    bias = (2 * values).to(backend.device)
    result = bimetal.gemm(torch.zeros_like(a), b, 1.0, 1.0, bias, out_dtype=out_dtype, out_scale=0.5)
    assert_same_bits(result, saturate(values + 0.0, out_dtype).expand(3, -1))


@pytest.mark.parametrize("out_dtype", [torch.int8, FP8])
def test_8_bit_outputs_round_to_even_and_saturate(backend, out_dtype):
    assert_rounding(backend, out_dtype)


@pytest.mark.needs("fnuz")
def test_e4m3fnuz_output(backend):
    assert_rounding(backend, FNUZ)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_out_scale_on_the_device(backend, kind):
    problem = random_problem(40, 136, 256, torch.int8, backend.device)
    out_scale = torch.tensor([21.5], dtype=kind, device=backend.device)
    assert_gemm(bimetal.gemm(*problem, out_scale=out_scale, out_dtype=FP8), *problem, out_scale=out_scale)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_a_bad_token_spoils_only_its_own_row(backend, dtype, activation):
    _, weight, _, weight_scale = random_problem(1, 136, 256, dtype, backend.device)
    x = torch.randn(40, 256, device=backend.device)
    clean = bimetal.linear(x, weight, weight_scale, activation=activation)
    x[3, 7], x[20, 255], x[39, 0] = torch.nan, torch.inf, -torch.inf
    result = bimetal.linear(x, weight, weight_scale, activation=activation)
    is_bad = ~x.isfinite().all(1)
    assert not result[is_bad].isfinite().any()
    assert_same_bits(result[~is_bad], clean[~is_bad])


@pytest.mark.needs("fp8")
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_conv1x1(backend, layout, activation):
    pixels, weight, _, _ = random_problem(2 * 4 * 5, 136, 256, FP8, backend.device)
    x = pixels.view(2, 4, 5, 256).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    bias = torch.randn(136, device=backend.device)
    for filters in (weight, embedded(weight, pad=16)[:, :, None, None]):
        result = bimetal.conv1x1(x, filters, bias, 0.01, 0.02, 9.0, activation)
        assert (result.shape, result.dtype) == ((2, 136, 4, 5), FP8)
        rows = result.permute(0, 2, 3, 1).view(40, 136)
        assert_gemm(rows, pixels, weight, 0.01, 0.02, bias, activation=activation, out_scale=9.0)
