"""Runs each of AITER's present objects on the emulator: `make test-aiter AITER=path/to/its/checkout`.

The name keeps it out of `make test`, which has no checkout.
"""

import contextlib
import csv
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bimetal import BackendError
from bimetal.cli import main
from bimetal.compat import aiter
from tests import emulator
from tests.emulated_gpu import emulated_gpu
from tests.emulator.harness import ordered
from tests.ops.aiter.present_calls import FOLDERED, PRESENT, Call, name_of
from tests.tools.test_check import checked_gpu

HSA = Path(os.environ.get("AITER", "")).expanduser().absolute() / "hsa"
if not os.environ.get("AITER") or not HSA.is_dir():
    pytest.fail(f"AITER is {os.environ.get('AITER')!r}; it must be a checkout of ROCm/aiter, with hsa/", pytrace=False)
SPLITTING = [gemm for gemm in PRESENT if gemm.slices[1] > 1]
(RACY,) = (gemm for gemm in PRESENT if gemm.tile[:2] == (112, 256))


@pytest.fixture(autouse=True)
def _checkout(monkeypatch):
    monkeypatch.setenv("AITER_ASM_DIR", str(HSA))
    torch.manual_seed(0)


@pytest.fixture
def gemm(request):
    """Its chip is the GPU, and it must get every launch."""
    races = emulator.ignoring_lds_races() if request.param is RACY else contextlib.nullcontext()
    with emulated_gpu(request.param.arch), races:
        emulator.take_launches()
        yield request.param
        assert {launch.symbol for launch in emulator.take_launches()} == {request.param.symbol}


def each_of(objects):
    return pytest.mark.parametrize("gemm", objects, ids=name_of, indirect=True)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("folder", ["i8gemm", "fp8gemm_blockscale"])
def test_the_manifest_has_all_that_aiter_lists(arch, folder):
    (table,) = (HSA / arch / folder).glob("*.csv")
    theirs = {
        (f"{folder}/{row['co_name']}", row["knl_name"], (int(row["tile_m"]), int(row["tile_n"])), row["splitK"] == "1")
        for row in csv.DictReader(table.read_text().splitlines())
    }
    listed = [gemm for gemm in PRESENT if gemm.arch == arch and gemm.file.startswith(folder)]
    assert {(gemm.file, gemm.symbol, gemm.tile[:2], gemm in SPLITTING) for gemm in listed} == theirs


@each_of(PRESENT)
def test_every_tail_of_the_k_loop_and_of_m(gemm):
    tile_m, tile_n, _ = gemm.tile
    for index, m in enumerate([1, 2, 15, tile_m - 1, tile_m, tile_m + 1, 2 * tile_m + 7]):
        with ordered(emulator.ORDERS[index % 3]):
            Call(gemm, m, tile_n * (2 - index % 2), 128 * (index + 1)).run().assert_rounded()


@each_of(FOLDERED)
def test_pads_and_no_bias(gemm):
    call = Call(gemm, gemm.tile[0] + 3, 2 * gemm.tile[1], 384, pad_a=16, pad_b=32, pad_c=8)
    call.run().assert_rounded()
    call.bias = None
    call.run().assert_rounded()


@each_of(SPLITTING)
def test_split_k(gemm):
    for index, (k, slices) in enumerate([(256, 2), (640, 3), (896, 2), (128 * gemm.slices[1], gemm.slices[1])]):
        call = Call(gemm, 3 if slices > 3 else gemm.tile[0] + 6, 256, k, 16, 32, 8).with_small_integers()
        with ordered(emulator.ORDERS[index % 3]):
            assert torch.equal(call.run(splitK=slices).out.check().double(), call.exact()[0])
    call = Call(gemm, 20, 128, 1024).run(splitK=8)
    assert (call.out.check() - call.exact()[0]).norm() < 2**-7 * call.exact()[0].norm()


@each_of(FOLDERED)
def test_the_longest_rows_and_largest_tensors(gemm):
    """Each matrix spans nearly 2 GiB, of which only what is used gets pages."""
    row_bytes = gemm.max_row_bytes // 32 * 32
    rows = gemm.max_tensor_bytes // row_bytes
    m, n, k = rows // gemm.tile[0] * gemm.tile[0] - 1, rows // gemm.tile[1] * gemm.tile[1], 256

    def spread(matrix, row_bytes):
        wide = matrix.new_empty(len(matrix), row_bytes // matrix.itemsize)
        return wide, wide[:, : matrix.shape[1]].copy_(matrix)

    call = Call(gemm, m, n, k).with_small_integers()
    b = spread(call.shuffled_weight().view(n // 16, 16 * k), 16 * row_bytes)[0].view(n, row_bytes)
    call.a, call.out = spread(call.a, row_bytes)[1], SimpleNamespace(tensor=spread(call.out.tensor, row_bytes)[1])
    for slices in range(1, min(gemm.slices[1], 2) + 1):
        call.out.tensor.fill_(torch.nan)
        assert torch.equal(call.run(b, splitK=slices).out.tensor.double(), call.exact()[0])


@each_of(PRESENT)
def test_one_bad_token_spoils_only_its_row(gemm):
    call = Call(gemm, 5, gemm.tile[1], 256)
    clean = call.run().out.check().clone()
    call.a_scale[2, 0] = torch.nan
    out = call.run().out.check()
    assert out[2].isnan().all()
    assert torch.equal(out[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@each_of([gemm for gemm in PRESENT if gemm.tile[0] == (16 if gemm.dtype == torch.int8 else 32)])
def test_the_calls_that_name_no_object(gemm):
    call = Call(gemm, 5, 256, 384)
    if call.has_blocks:
        call.bias, x_scale = None, call.a_scale.T.contiguous().view(5, 3)
        out = aiter.gemm_a8w8_blockscale_bpreshuffle(call.a, aiter.shuffle_weight(call.weight), x_scale, call.b_scale)
    else:
        out = aiter.gemm_a8w8_ASM(call.a, aiter.shuffle_weight(call.weight), call.a_scale, call.b_scale, call.bias)
    call.out.tensor.copy_(out)
    call.assert_rounded()


def test_one_object_relies_on_timing():
    with emulated_gpu(RACY.arch), pytest.raises(BackendError, match="LDS race"):
        Call(RACY, 1, 256, 128).run()


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
def test_bimetal_check_runs_each(arch, monkeypatch, capsys):
    with checked_gpu(arch, monkeypatch), emulator.ignoring_lds_races():
        emulator.take_launches()
        assert main(["check", "--only", "AITER's objects"]) == 0, capsys.readouterr().out
    symbols = {gemm.symbol for gemm in PRESENT if gemm.arch == arch}
    assert {launch.symbol for launch in emulator.take_launches()} == symbols
