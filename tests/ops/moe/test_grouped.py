"""grouped_gemm."""

import dataclasses
import random

import pytest
import torch

import bimetal
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.tiles.config import MODES
from bimetal.tiles.selection import default_loop
from tests.moe_oracle import assert_grouped_gemm, check_grouped_build, each_group, on, random_groups
from tests.support import FNUZ, FP8, Guarded, assert_gemm, assert_same_bits, embedded, with_processors


def check(backend, problem, out_dtype=torch.bfloat16, pad=0, **options):
    out = Guarded((len(problem[0]), problem[1].shape[1]), out_dtype, backend.device, pad)
    assert bimetal.grouped_gemm(*on(backend.device, problem), out=out.tensor, **options) is out.tensor
    assert_grouped_gemm(out.check(), *problem, fast_accum=options.get("fast_accum", False))
    return out.tensor


@pytest.mark.parametrize("seed", range(6))
def test_random_groups(backend, dtype, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [pick.choice([0, 0, 1, 3, 15, 16, 17, 70]) for _ in range(pick.choice([2, 5, 9]))]
    scales = ["tensor", "expert", "channel", "block" if dtype == FP8 else "channel"][seed % 4]
    n, k = pick.choice([131, 136, 200]), pick.choice([17, 144, 272] if scales != "block" else [144, 512])
    problem = random_groups([*sizes, 2], n, k, dtype, scales, spare_rows=pick.choice([0, 19]))
    out_dtype = pick.choice([torch.bfloat16, torch.float16, torch.float32])
    check(backend, problem[: 5 + seed % 2], out_dtype, pick.choice([0, 3, 8]), fast_accum=seed == 2)


def test_an_int8_row_has_the_bits_that_gemm_gives_it(backend):
    problem = on(backend.device, random_groups([1, 0, 40, 5], 72, 208, torch.int8))
    result = bimetal.grouped_gemm(*problem)
    for rows, own in each_group(*problem):
        assert_same_bits(result[rows], bimetal.gemm(*own))


def test_scales_as_numbers_and_for_as_many_experts_as_channels(backend):
    a, b, a_scale, b_scale, offsets, _ = random_groups([1, 2] * 8, 16, 32, torch.int8, "expert")
    check(backend, (a, b, 0.02, 0.01, offsets.long()))
    first = check(backend, (a, b, a_scale[:1, 0], b_scale, offsets))
    for shape in ((16, 1), (16, 1, 1)):
        assert_same_bits(
            bimetal.grouped_gemm(*on(backend.device, (a, b, a_scale[0], b_scale.view(shape), offsets))), first
        )


@pytest.mark.parametrize(
    "offsets",
    [[0, 0, 0], [0, 0, 40], [40, 40, 40], [20, 5, 30], [-7, 10, -(2**31)], [10, 41, 2**31 - 1], [2**40, 0, -(2**40)]],
    ids=str,
)
def test_any_offsets(backend, offsets):
    a, b, a_scale, b_scale, _, bias = random_groups([40, 0, 0], 40, 48, torch.int8)
    kind = torch.int64 if max(offsets) > 2**31 else torch.int32
    check(backend, (a, b, a_scale, b_scale, torch.tensor(offsets, dtype=kind), bias))


@pytest.mark.parametrize("experts", [1, 1024, 2100])
def test_any_number_of_experts(backend, experts):
    sizes = torch.randint(experts, (30,)).bincount(minlength=experts).tolist()
    check(backend, random_groups([*sizes[:-1], sizes[-1] + 1], 16, 16, torch.int8))


@pytest.mark.needs("fp8")
@pytest.mark.parametrize("scales", ["channel", "block"])
def test_a_nan_stays_in_its_row_and_rows_of_no_group_may_hold_any(backend, scales):
    a, b, a_scale, *rest = problem = random_groups([5, 20], 136, 144, FP8, scales, spare_rows=9)
    clean = check(backend, problem)
    a.view(torch.uint8)[[4, *range(25, 34)]], a_scale[25:] = 0x7F, torch.nan
    result = bimetal.grouped_gemm(*on(backend.device, (a, b, a_scale, *rest)))
    others = [0, 1, 2, 3, *range(5, 25)]
    assert result[4].isnan().all()
    assert_same_bits(result[others], clean[others])


def test_views(backend, dtype):
    problem = on(backend.device, random_groups([3, 18, 0, 2], 40, 64, dtype, spare_rows=2))
    dense = check(backend, problem)[:23]
    every_other = lambda each: torch.stack([each, each], -1)[..., 0]  # noqa: E731
    for view in (lambda each: embedded(each, pad=16), lambda each: embedded(each, pad=3, offset=1), every_other):
        assert_same_bits(bimetal.grouped_gemm(*map(view, problem))[:23], dense)
    out = Guarded((40, 25), torch.bfloat16, backend.device)
    bimetal.grouped_gemm(*problem, out=out.tensor.T)
    assert_grouped_gemm(out.check().T, *problem)


@pytest.mark.parametrize(("rows", "n", "k"), [(0, 8, 16), (3, 0, 16), (3, 8, 0)])
def test_empty_dimensions(backend, rows, n, k):
    problem = random_groups([0, rows], n, k, torch.int8)
    result = bimetal.grouped_gemm(*on(backend.device, problem), out_dtype=torch.float32)
    assert_same_bits(result, problem[-1][1].expand(rows, n))


@pytest.mark.needs("fnuz")
def test_fnuz(backend):
    check(backend, random_groups([3, 20], 136, 144, FNUZ, "block"))


def check_every_tile(backend, mode):
    """Whole and split, straight and general. Blocks take several tiles each, and a group has several bands."""
    target = backend.gpu.target
    builds = [
        each for each in gemm_builds(target, [mode]) if each.is_grouped and each.tile.loop == default_loop(target)
    ]
    with with_processors(backend.gpu, 2):
        for build in (each for each in builds if each.variant.dtype != FNUZ):
            print(tile := build.tile, build.variant)
            check_grouped_build(build, backend.device, [1, 0, 17], tile.n + 3, 3 * tile.k + 16, 3, torch.float32)
            build = dataclasses.replace(build, tile=dataclasses.replace(tile, band=2))
            sizes = [2 * tile.m * tile.cluster_m + 1, 7]
            # On Hopper: rows of scales that are short, that the copy engine brings, and that it cannot.
            lengths = [144] if tile.loop == "mma" else [1024, 4608, 4336] if build.has_block_scales else [2192]
            for k in lengths:
                check_grouped_build(build, backend.device, sizes, tile.n + 32, k)


@pytest.mark.needs("gpu")
def test_every_int8_tile(backend):
    check_every_tile(backend, "int8")


@pytest.mark.needs("gpu", "fp8")
@pytest.mark.parametrize("mode", MODES[1:])
def test_every_fp8_tile(backend, mode):
    check_every_tile(backend, mode)


@pytest.mark.needs("hardware")
def test_offsets_past_32_bits(backend):
    """Of the weight, and then of the tokens and the output."""
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs a GPU with 24 GiB free")
    for experts, rows, n, k in ((256, 256, 4096, 7168), (2, 600_000, 7168, 7168)):
        a, b = (
            torch.randint(-128, 128, shape, dtype=torch.int8, device="cuda") for shape in ((rows, k), (experts, n, k))
        )
        offsets = torch.arange(1, experts + 1, device="cuda") * (rows // experts)
        out = torch.full((rows + 1, n), 7, dtype=torch.bfloat16, device="cuda")
        bimetal.grouped_gemm(a, b, 0.01, 0.01, offsets, out=out[:-1])
        assert_gemm(out[-2:-1], a[-1:], b[-1], 0.01, 0.01)
        assert (out[-1] == 7).all()


@pytest.mark.needs("hardware")
def test_a_graph_replays_with_the_offsets_that_the_kernel_before_it_wrote(backend, dtype):
    *operands, offsets, bias = on(backend.device, random_groups([100, 0, 0, 0], 256, 4096, dtype))
    sizes, out = offsets.diff(prepend=offsets[:1] * 0), torch.empty(100, 256, device=backend.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        bimetal.grouped_gemm(*operands, torch.cumsum(sizes, 0, out=offsets), bias, out=out)
    for _ in range(10):
        sizes.copy_(torch.randint(4, (100,)).bincount(minlength=4))
        graph.replay()
        assert_grouped_gemm(out, *operands, offsets, bias)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("a", lambda a: a[None], ValueError, r"a has shape \[1, 9, 32\]; it must be \[T, K\]"),
        ("b", lambda b: b[0], ValueError, r"b has shape \[24, 32\]; it must be \[E, N, K\]"),
        ("b", lambda b: b[:0], ValueError, "with E of 1 or more"),
        ("b", lambda b: b[..., 1:], ValueError, r"b has shape \[3, 24, 31\].* K = 32 as in a"),
        ("b", lambda b: b.view(FP8), TypeError, "b's dtype is float8_e4m3fn; it must be int8"),
        ("offsets", lambda each: each[1:], ValueError, r"offsets has shape \[2\]; it must be \[3\], one for each"),
        ("offsets", lambda each: each.float(), TypeError, "offsets's dtype is float32; it must be int32 or int64"),
        ("offsets", lambda each: each.tolist(), TypeError, "offsets is list"),
        ("a_scale", lambda each: each[1:], ValueError, r"a_scale has shape \[8, 1\]; it must be .*\[9, 1\]"),
        (
            "b_scale",
            lambda each: each[1:],
            ValueError,
            r"b_scale has shape \[2, 24, 1\]; it must be .*\[3, 24, 1\].*\[3\]",
        ),
        ("b_scale", lambda _: 1e-50, ValueError, "b_scale is 1e-50"),
        ("bias", lambda each: each.T, ValueError, r"bias has shape \[24, 3\]; it must be .*\[3, 24\]"),
        ("out", lambda out: out[1:], ValueError, r"out has shape \[8, 24\]; it must be \[9, 24\]"),
    ],
)
def test_bad_input(backend, name, change, error, message):
    out, names = Guarded((9, 24), torch.float32, backend.device), ("a", "b", "a_scale", "b_scale", "offsets", "bias")
    given = dict(
        zip(names, on(backend.device, random_groups([4, 0, 5], 24, 32, torch.int8)), strict=True), out=out.tensor
    )
    with pytest.raises(error, match=message):
        bimetal.grouped_gemm(**given | {name: change(given[name])})
    assert out.is_untouched()
