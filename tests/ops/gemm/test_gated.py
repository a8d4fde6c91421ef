"""gated_gemm and gated_gemm_quantize, against float64."""

import dataclasses
import math

import pytest
import torch

import bimetal
from bimetal.tiles.config import MODES, QUANTIZING, Variant
from bimetal.tiles.selection import default_loop, listed_builds
from tests.fused_oracle import GATES, assert_gated_gemm, assert_quantized, gated_product
from tests.support import (
    FNUZ,
    FP8,
    Guarded,
    assert_same_bits,
    embedded,
    random_block_problem,
    random_operand,
    random_problem,
    random_scale,
    with_processors,
)


def gated_problem(m, i, k, dtype, device, blocks=False):
    return *(random_block_problem if blocks else random_problem)(m, 2 * i, k, dtype, device), torch.randn(2 * i).to(
        device
    )


def run_guarded(problem, out_dtype=torch.bfloat16, pad=0, **options):
    a, b = problem[:2]
    out = Guarded((*a.shape[:-1], b.shape[-2] // 2), out_dtype, a.device, pad)
    assert bimetal.gated_gemm(*problem, out=out.tensor, **options) is out.tensor
    return out.check()


def assert_quantizes(result, *problem, blocks=False, **options):
    expected, error = gated_product(*problem, blocks=blocks, **options)
    error = error if blocks else error + 2**-8 * expected.abs()  # it passes through bfloat16
    assert_quantized(result, expected, problem[0].dtype, "group" if blocks else "token", error=error)


def tiles_of(backend, variant):
    target = backend.gpu.target
    builds = [build for build in listed_builds(variant, target) if build.tile.loop == default_loop(target)]
    assert builds
    return builds


@pytest.mark.parametrize(("m", "i", "k"), [(1, 1, 1), (3, 5, 17), (17, 192, 64), (70, 1408, 272), (130, 101, 400)])
def test_shapes(backend, dtype, m, i, k):
    problem = gated_problem(m, i, k, dtype, backend.device)
    assert_gated_gemm(run_guarded(problem), *problem)
    assert_quantizes(bimetal.gated_gemm_quantize(*problem), *problem)


@pytest.mark.needs("fp8")
@pytest.mark.parametrize(("m", "i", "k"), [(1, 128, 64), (17, 384, 512), (150, 256, 1168)])
def test_block_scales(backend, m, i, k):
    for dtype in backend.operand_types[1:]:
        problem = gated_problem(m, i, k, dtype, backend.device, blocks=True)
        assert_gated_gemm(run_guarded(problem), *problem, blocks=True)
        assert_quantizes(bimetal.gated_gemm_quantize(*problem), *problem, blocks=True)


@pytest.mark.parametrize("activation", GATES)
def test_gates(backend, dtype, activation):
    for blocks in {False, dtype == FP8}:
        *problem, bias = gated_problem(9, 128, 256, dtype, backend.device, blocks)
        bias = 5 * bias
        bias[:2] = torch.tensor([-100, 100])
        options = {"activation": activation, "blocks": blocks}
        assert_gated_gemm(run_guarded((*problem, bias), activation=activation), *problem, bias, **options)
        assert_quantizes(bimetal.gated_gemm_quantize(*problem, bias, activation=activation), *problem, bias, **options)


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32, torch.int8, FP8], ids=str)
def test_output_types(backend, out_dtype):
    problem = gated_problem(19, 80, 144, torch.int8, backend.device)
    for out_scale, pad in ((None, 0), (300.0, 0), (torch.tensor([7.0], device=backend.device), 3)):
        result = run_guarded(problem, out_dtype, pad, out_scale=out_scale)
        assert_gated_gemm(result, *problem, out_scale=1 if out_scale is None else out_scale)
    assert bimetal.gated_gemm(*problem, out_dtype=out_dtype).dtype == out_dtype


def test_scales_of_every_kind_without_a_bias(backend, dtype):
    a, b, _, b_scale = random_problem(12, 96, 144, dtype, backend.device)
    for scales in ((0.004, 0.003), (random_scale((2, 6), a.device, torch.bfloat16), b_scale.half()[:, None])):
        assert_gated_gemm(bimetal.gated_gemm(a.view(2, 6, -1), b, *scales), a.view(2, 6, -1), b, *scales)


def test_a_batch_of_weights(backend, dtype):
    for blocks in {False, dtype == FP8}:
        problem = [
            torch.stack(parts)
            for parts in zip(
                *(gated_problem(5, 256, 512, dtype, backend.device, blocks) for _ in range(2)), strict=True
            )
        ]
        assert_gated_gemm(run_guarded(problem), *problem, blocks=blocks)
        assert_quantizes(bimetal.gated_gemm_quantize(*problem), *problem, blocks=blocks)


def test_views_give_the_same_bits(backend, dtype):
    problem = gated_problem(9, 128, 512, dtype, backend.device, blocks=dtype == FP8)
    wanted = bimetal.gated_gemm(*problem), *bimetal.gated_gemm_quantize(*problem)
    for change in (
        lambda x: embedded(x, pad=16),
        lambda x: embedded(x, pad=3, offset=1),
        lambda x: x.t().contiguous().t(),
    ):
        views = list(map(change, problem))
        for actual, expected in zip(
            (bimetal.gated_gemm(*views), *bimetal.gated_gemm_quantize(*views)), wanted, strict=True
        ):
            assert_same_bits(actual, expected)


def test_an_int8_token_has_the_same_bits_in_any_batch(backend):
    a, b, a_scale, *rest = gated_problem(70 if backend.is_emulated else 1100, 200, 1040, torch.int8, backend.device)
    whole = bimetal.gated_gemm(a, b, a_scale, *rest), *bimetal.gated_gemm_quantize(a, b, a_scale, *rest)
    for rows in (slice(0, 1), slice(30, 47)):
        part = a[rows], b, a_scale[rows], *rest
        for alone, among_others in zip(
            (bimetal.gated_gemm(*part), *bimetal.gated_gemm_quantize(*part)), whole, strict=True
        ):
            assert_same_bits(alone, among_others[rows])


def test_zeros_and_nan_stay_in_their_rows(backend, dtype):
    blocks = dtype == FP8
    a, b, a_scale, b_scale, _ = gated_problem(5, 256, 256, dtype, backend.device, blocks)
    a.view(torch.int8)[1], a_scale[2], a_scale[3] = 0, math.nan, math.inf
    q, scale = bimetal.gated_gemm_quantize(a, b, a_scale, b_scale)
    assert not scale[2:4].isfinite().any()
    assert scale[1].eq(1).all()
    for rows in (slice(0, 2), slice(4, 5)):
        assert_quantizes((q[rows], scale[rows]), a[rows], b, a_scale[rows], b_scale, blocks=blocks)


@pytest.mark.parametrize(("m", "i", "k"), [(0, 128, 256), (3, 0, 256), (3, 128, 0)])
def test_empty_operands(backend, dtype, m, i, k):
    blocks = dtype == FP8
    problem = gated_problem(m, i, k, dtype, backend.device, blocks)
    result, (q, scale) = bimetal.gated_gemm(*problem), bimetal.gated_gemm_quantize(*problem)
    assert (result.shape, q.shape, scale.shape) == ((m, i), (m, i), (m, i // 128 if blocks else 1))
    if k == 0:
        a, b = (torch.zeros(rows, 1).to(dtype) for rows in (m, 2 * i))
        assert_gated_gemm(result, a, b, 1.0, 1.0, problem[-1])


def check_every_tile(backend, mode):
    """Whole and split, straight and general, with a tail in every direction. Blocks take several tiles each."""
    variant, blocks, fast = Variant.of_mode(mode), mode == "fp8_block", mode == "fp8_fast"
    with with_processors(backend.gpu, 2):
        for build in tiles_of(backend, dataclasses.replace(variant, gating="gated")):
            tile = build.tile
            for split_k, tail, k in ((1, 8, 2048), (min(3, build.max_split_k), 3, 3 * tile.k + 16)):
                i = tile.n + (-tile.n % 128 + 128 if blocks else tail)
                problem = gated_problem(
                    tile.m + 5,
                    i,
                    272 if backend.is_emulated and k == 2048 else k,
                    variant.dtype,
                    backend.device,
                    blocks,
                )
                print(config := dataclasses.replace(tile, split_k=split_k), i)
                result = run_guarded(problem, pad=tail % 2, fast_accum=fast, config=config)
                assert_gated_gemm(result, *problem, blocks=blocks, fast_accum=fast)


@pytest.mark.needs("gpu")
def test_every_int8_tile(backend):
    check_every_tile(backend, "int8")


@pytest.mark.needs("gpu", "fp8")
@pytest.mark.parametrize("mode", MODES[1:])
def test_every_fp8_tile(backend, mode):
    check_every_tile(backend, mode)


@pytest.mark.needs("gpu", "fp8")
def test_every_tile_that_quantizes(backend, monkeypatch):
    made, allocator = [], backend.gpu.allocator

    def guarded_allocator(shape, dtype):
        if dtype == torch.uint8:
            return allocator(shape, dtype)
        return lambda: made.append(Guarded(shape, dtype, backend.device)) or made[-1].tensor

    monkeypatch.setattr(backend.gpu, "allocator", guarded_allocator)
    with with_processors(backend.gpu, 2):
        for build in tiles_of(backend, Variant.of_mode(QUANTIZING)):
            for split_k, m, k in (
                (1, 2 * build.tile.m + 5, 128),
                (1, 19, 1024),
                (min(3, build.max_split_k), build.tile.m + 21, 656),
            ):
                problem = gated_problem(m, 384, k, FP8, backend.device, blocks=True)
                print(config := dataclasses.replace(build.tile, split_k=split_k), m, k)
                made.clear()
                assert_quantizes(bimetal.gated_gemm_quantize(*problem, config=config), *problem, blocks=True)
                assert [each.check().dtype for each in made] == [FP8, torch.float32]  # nothing lies between


@pytest.mark.needs("hardware")
def test_results_repeat_bit_for_bit(backend, dtype):
    problem = gated_problem(4, 256, 12800, dtype, backend.device, blocks=dtype == FP8)
    first = bimetal.gated_gemm(*problem), *bimetal.gated_gemm_quantize(*problem)
    assert_gated_gemm(first[0], *problem, blocks=dtype == FP8)
    for _ in range(100):
        for actual, wanted in zip(
            (bimetal.gated_gemm(*problem), *bimetal.gated_gemm_quantize(*problem)), first, strict=True
        ):
            assert_same_bits(actual, wanted)


@pytest.mark.needs("hardware")
def test_offsets_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs a GPU with 12 GiB free")
    a, b, a_scale, *rest = gated_problem(160000, 14336, 32, torch.int8, backend.device)
    assert_gated_gemm(bimetal.gated_gemm(a, b, a_scale, *rest)[-3:], a[-3:], b, a_scale[-3:], *rest)


@pytest.mark.parametrize("op", [bimetal.gated_gemm, bimetal.gated_gemm_quantize])
def test_bad_input(backend, op):
    a, b, a_scale, b_scale, bias = gated_problem(4, 16, 64, torch.int8, backend.device)
    with pytest.raises(ValueError, match=r"b has shape \[31, 64\]; it must be \[2I, K\]"):
        op(a, b[1:], a_scale, b_scale[1:])
    with pytest.raises(ValueError, match=r"bias has shape \[16\]; it must be \[32\]"):
        op(a, b, a_scale, b_scale, bias[:16])
    with pytest.raises(ValueError, match="activation is None; it must be 'silu', 'gelu' or 'swiglu_oai'"):
        op(a, b, a_scale, b_scale, activation=None)
    with pytest.raises(TypeError, match="a is list"):
        op([1], b, a_scale, b_scale)
    with pytest.raises(ValueError, match="shuffle"):
        op(a, bimetal.shuffle_weight(b), a_scale, b_scale)
    with pytest.raises(ValueError, match="under 4 GiB in each half"):
        op(a, b[:1].expand(2**27, 64), a_scale, 1.0)
    if FP8 in backend.operand_types:
        with pytest.raises(ValueError, match="I a multiple of 128, since b_scale has blocks; I is 192"):
            op(*random_block_problem(4, 384, 256, device=backend.device))


@pytest.mark.needs("fnuz")
def test_fnuz(backend):
    a, b = (random_operand((rows, 64), FNUZ, backend.device) for rows in (5, 48))
    assert_quantizes(bimetal.gated_gemm_quantize(a, b, 0.004, 0.003), a, b, 0.004, 0.003)
