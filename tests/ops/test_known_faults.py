"""Inputs that have broken other 8-bit kernel libraries, where no test of a feature already covers them."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

import bimetal
from bimetal.backends.targets import find_target
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.selection import candidate_builds, default_loop, select_tile
from tests.backends.test_module import SOURCE, assert_axpy
from tests.emulated_gpu import emulated_gpu
from tests.ops.quantize.test_quantize import GRANULARITIES, activations, expected
from tests.support import (
    FP8,
    Guarded,
    assert_gemm,
    assert_same_bits,
    embedded,
    random_block_problem,
    random_operand,
    random_problem,
    random_scale,
)


def spread_out(tensor, span=(1 << 32) + (1 << 24)):
    """The same values, with the first dimension spanning over 4 GiB. A CPU never maps the untouched pages between."""
    stride = span // tensor.itemsize // (len(tensor) - 1) // 16 * 16
    strides = (stride, *tensor.stride()[1:])
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


@pytest.fixture
def room(backend):
    if backend.device.type == "cuda" and torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs a GPU with 6 GiB free")
    yield
    torch.cuda.empty_cache()


@pytest.mark.usefixtures("room")
@pytest.mark.parametrize("batch", [(), (2,)])
def test_gemm_offsets_past_32_bits_in_each_argument(backend, batch):
    a, b = (random_operand((*batch, rows, 32), torch.int8, backend.device) for rows in (300, 272))
    problem = a, b, *(random_scale((*batch, rows), backend.device) for rows in (300, 272, 272))
    assert_gemm(dense := bimetal.gemm(*problem), *problem)
    for index, tensor in enumerate(problem):
        assert_same_bits(bimetal.gemm(*problem[:index], spread_out(tensor), *problem[index + 1 :]), dense)
    assert_same_bits(bimetal.gemm(*problem, out=spread_out(torch.zeros_like(dense))), dense)


@pytest.mark.usefixtures("room")
def test_quantize_offsets_past_32_bits(backend):
    x = activations(300, 136, device=backend.device)
    wide = spread_out(x)
    for granularity in GRANULARITIES:
        assert_same_bits(bimetal.quantize(wide, granularity=granularity)[0], expected(x, torch.int8, granularity)[0])


@pytest.mark.needs("fp8")
@pytest.mark.parametrize("split_k", [3, 8])
def test_a_split_that_does_not_divide_the_scale_groups(backend, split_k):
    target = backend.gpu.target if backend.gpu else find_target("sm_89")
    builds = candidate_builds(Variant(FP8, "block"), target, default_loop(target))
    tile = next(build.tile for build in builds if build.max_split_k >= 8)
    problem = random_block_problem(4, 136, 12800, device=backend.device)
    assert_gemm(bimetal.gemm(*problem, config=dataclasses.replace(tile, split_k=split_k)), *problem, blocks=True)


@pytest.mark.needs("hardware")
def test_a_decode_step_repeats_bit_for_bit(backend, dtype):
    problem = random_problem(4, 7168, 4096, dtype, backend.device)
    results = torch.stack([bimetal.gemm(*problem, out_dtype=torch.float32) for _ in range(100)])
    assert (results == results[0]).all()
    assert_gemm(results[0], *problem)


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(("n", "k"), [(32, 4096), (4096, 128)])
def test_both_sides_of_every_change_of_tile(backend, n, k):
    most = 2100 if backend.device.type == "cuda" else 300
    tiles = [select_tile(Shape(m, n, k), Variant(torch.int8), backend.gpu.target).build.tile for m in range(1, most)]
    changes = [m for m in range(1, most - 1) if tiles[m - 1] != tiles[m]]
    a, b, a_scale, b_scale = random_problem(most, n, k, torch.int8, backend.device)
    assert_gemm(whole := bimetal.gemm(a, b, a_scale, b_scale), a, b, a_scale, b_scale)
    for m in {side for last in (*changes, 255) for side in (last, last + 1)}:
        assert torch.equal(bimetal.gemm(a[:m], b, a_scale[:m], b_scale), whole[:m]), (m, tiles[m - 1])


def test_a_vocabulary_of_odd_length(backend):
    problem = random_problem(2, 50257, 17, torch.int8, backend.device)
    out = Guarded((2, 50257), torch.bfloat16, backend.device)
    bimetal.gemm(*problem, out=out.tensor)
    assert_gemm(out.check(), *problem)


@pytest.mark.needs("gpu")
def test_no_tokens_launch_nothing(backend, monkeypatch):
    monkeypatch.setattr(backend.gpu, "prepare_launch", lambda *_: pytest.fail("a launch was prepared"))
    a, b, a_scale, b_scale = random_problem(0, 64, 256, torch.int8, backend.device)
    x = torch.empty(0, 256, device=backend.device)
    assert bimetal.gemm(a, b, a_scale, b_scale).shape == bimetal.linear(x, b, b_scale).shape == (0, 64)
    assert bimetal.quantize_asymmetric(x)[0].shape == (0, 256)
    assert [bimetal.quantize(x, granularity=name)[0].shape for name in GRANULARITIES] == [(0, 256)] * 4


@pytest.mark.parametrize("granularity", ["token", "block"])
@pytest.mark.needs("fp8")
def test_zero_and_bad_tokens_stay_in_their_own_rows(backend, granularity):
    x, weight = torch.randn(40, 384), torch.randn(256, 384)
    weight[128:] = 0
    weight = bimetal.quantize(weight.to(backend.device), FP8, granularity)
    clean = bimetal.linear(x.to(backend.device), *weight).cpu()
    assert clean[:, :128].isfinite().all()
    assert not clean[:, 128:].any()
    x[0], x[1, 5], x[2, 383] = 0, torch.nan, torch.inf
    result = bimetal.linear(x.to(backend.device), *weight).cpu()
    assert not result[0].any()
    assert not result[1:3].isfinite().any()
    assert_same_bits(result[3:], clean[3:])


def test_the_output_scale_reaches_an_fp8_output_exactly(backend, dtype):
    a, b = torch.randint(-1, 2, (2, 20, 16)).float()  # every sum, and its half, is an FP8 value
    operands = (operand.to(dtype).to(backend.device) for operand in (a, b))
    assert torch.equal(bimetal.gemm(*operands, 1.0, 1.0, out_dtype=FP8, out_scale=0.5).cpu().float(), a @ b.T / 2)


def test_a_zero_product_has_the_same_sign_everywhere(backend):
    a, b = (torch.full((200, 1), value, dtype=torch.int8, device=backend.device) for value in (0, -5))
    assert_same_bits(bimetal.gemm(a, b, 1.0, 1.0, out_dtype=torch.float32), torch.zeros(200, 200))


def test_a_lazily_negated_view_is_refused_even_after_its_plain_twin(backend):
    a, b, a_scale, b_scale = random_problem(3, 32, 32, torch.int8, backend.device)
    z = torch.complex(b_scale, b_scale)
    for name, call in (("b_scale", lambda value: bimetal.gemm(a, b, a_scale, value)), ("x", bimetal.quantize)):
        call(z.imag)
        with pytest.raises(ValueError, match=f"{name} is a lazily negated view"):
            call(z.conj().imag)


def test_calls_that_differ_only_in_strides_get_their_own_plans(backend):
    """More of them than share a key, twice over, and with one tensor as both operands and one as both scales."""
    a, _, a_scale, _ = random_problem(5, 5, 32, torch.int8, backend.device)
    for pad in [*range(0, 160, 16)] * 2:
        rows, scale = embedded(a, pad), embedded(a_scale, pad)
        assert_gemm(bimetal.gemm(rows, rows, scale, scale), a, a, a_scale, a_scale)


@pytest.mark.needs("gpu")
def test_a_quantizer_with_more_threads_than_hip_allows_is_refused(backend):
    x = torch.zeros(1, 4096, dtype=torch.bfloat16, device=backend.device).expand(2**25, 4096)
    with pytest.raises(ValueError, match=r"x has shape \[33554432, 4096\], too large for one launch"):
        bimetal.quantize(x)


def test_one_module_on_two_different_chips():
    with bimetal.Module.from_source(SOURCE) as module:
        for name in ("gfx942", "gfx1100", "gfx942"):
            with emulated_gpu(name) as gpu:
                assert_axpy(module, SimpleNamespace(device=gpu.device, gpu=gpu))


@pytest.mark.needs("hardware")
def test_tensors_on_a_device_that_is_not_current(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    problem = random_problem(4, 256, 8192, torch.int8)
    for device in (torch.device("cuda", 1), torch.device("cuda", 0), torch.device("cuda", 1)):
        result = bimetal.gemm(*(tensor.to(device) for tensor in problem))
        assert (result.device, torch.cuda.current_device()) == (device, 0)
        assert_gemm(result, *problem)
