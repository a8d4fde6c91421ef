"""AITER's present asm calls. Of their objects only flatmm is in a wheel: with_checkout.py runs the others."""

import hashlib
import re
import struct
from types import SimpleNamespace

import numpy
import pytest
import torch

from bimetal.backends.amd.aiter_manifest import SHIPPED
from bimetal.cli import main
from bimetal.compat import aiter
from bimetal.ops.aiter import launch, plan
from tests import emulator
from tests.emulated_gpu import emulated_gpu
from tests.emulator.aiter_objects import hsa_folder
from tests.ops.aiter.present_calls import FLATMM, FOLDERED, PRESENT, Call, name_of
from tests.support import (
    FNUZ,
    FP8,
    Guarded,
    assert_gemm,
    assert_same_bits,
    embedded,
    random_block_problem,
    random_problem,
)
from tests.tools.test_check import checked_gpu

NAMED = {name_of(gemm): gemm for gemm in PRESENT}
INT8, BLOCK, WIDE = (NAMED[f"gfx942-{name}"] for name in ("i8gemm-16x128", "fp8gemm-32x128", "i8gemm-112x256"))


@pytest.fixture(autouse=True)
def _no_objects(monkeypatch, tmp_path):
    monkeypatch.setenv("AITER_ASM_DIR", str(tmp_path))
    torch.manual_seed(0)


# Our kernel.


def block_calls(a, b, a_scale, b_scale):
    """Every way to give the scales."""
    by_column, flat = a_scale.T.contiguous(), b_scale.T.contiguous()
    for x_scale in (by_column.T, by_column.view(a_scale.shape), by_column, embedded(by_column, pad=3).T):
        yield aiter.gemm_a8w8_blockscale_bpreshuffle(a, b, x_scale, b_scale)
    yield aiter.flatmm_a8w8_blockscale_ASM(a, b, by_column, flat)


@pytest.mark.needs("fp8")
def test_block_scales_on_our_kernel(backend):
    for m, n, k in [(5, 272, 416), (3, 384, 384), (1, 16, 128)]:
        a, b, *scales = problem = random_block_problem(m, n, k, backend.operand_types[-1], backend.device)
        for result in block_calls(a, aiter.shuffle_weight(b), *scales):
            assert_gemm(result, *problem, blocks=True)


@pytest.mark.needs("fp8")
def test_the_block_asm_call_on_our_kernel(backend):
    a, b, a_scale, b_scale = problem = random_block_problem(5, 272, 416, backend.operand_types[-1], backend.device)
    bias, shuffled = torch.randn(1, 272).to(backend.device), aiter.shuffle_weight(b)
    for weight, settings in [
        (shuffled, {"bias": bias, "splitK": 3, "kernelName": "any"}),
        (shuffled, {"zero_bias_buf": bias * 0}),
        (b, {"bpreshuffle": False}),
    ]:
        out = Guarded((5, 272), torch.bfloat16, backend.device, pad=8)
        scales = a_scale.T.contiguous(), b_scale
        assert aiter.gemm_a8w8_blockscale_bpreshuffle_asm(a, weight, out.tensor, *scales, **settings) is out.tensor
        assert_gemm(out.check(), *problem, settings.get("bias"), blocks=True)


def test_the_int8_call_that_makes_its_output():
    call = Call(INT8, 5, 48, 160)
    result = aiter.gemm_a8w8_ASM(call.a, call.shuffled_weight(), call.a_scale, call.b_scale, call.bias, torch.float16)
    assert result.dtype == torch.float16
    assert_gemm(result, call.a, call.weight, call.a_scale, call.b_scale, call.bias)


def test_they_trace_as_one_graph():
    a, b, *scales = random_block_problem(5, 256, 384)
    operands = a, aiter.shuffle_weight(b), *scales

    def run(a, b, a_scale, b_scale):
        by_column = a_scale.T.contiguous()
        forms = by_column.T, by_column.view(a_scale.shape)
        return [aiter.gemm_a8w8_blockscale_bpreshuffle(a, b, x_scale, b_scale) for x_scale in forms]

    for actual in torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")(*operands):
        assert_same_bits(actual, run(*operands)[0])
    int8 = random_problem(5, 32, 64, torch.int8)  # opcheck cannot compare FP8
    torch.library.opcheck(torch.ops.bimetal.gemm_asm, (*int8, torch.zeros(5, 32), None, "any", 2))


def test_bad_arguments_are_named_and_nothing_is_written(recorded):
    call = Call(BLOCK, 5, 128, 384)
    a, b, by_column, out = call.a, call.shuffled_weight(), call.a_scale.T.contiguous(), call.out.tensor
    good = {"A": a, "B": b, "out": out, "A_scale": by_column, "B_scale": call.b_scale}
    for change, error, message in [
        ({"A": None}, TypeError, "A is NoneType"),
        ({"A": a[None]}, ValueError, r"A has shape \[1, 5, 384\]; it must be \[M, K\]"),
        ({"B": aiter.shuffle_weight(call.weight, (32, 16))}, ValueError, r"B was shuffled with layout \(32, 16\)"),
        ({"B": b.view(FP8)}, TypeError, "B's dtype is float8_e4m3fn; it must be float8_e4m3fnuz"),
        ({"B": b.to("meta")}, ValueError, "B is on meta"),
        ({"A_scale": by_column[:2]}, ValueError, r"A_scale has shape \[2, 5\]; it must be \[5, 3\] or \[3, 5\]"),
        ({"A_scale": embedded(call.a_scale, pad=1)}, ValueError, r"A_scale has strides \(4, 1\)"),
        ({"B_scale": call.b_scale[:, :2]}, ValueError, r"B_scale has shape \[1, 2\]"),
        ({"out": out[:4]}, ValueError, r"out has shape \[4, 128\]; it must be \[5, 128\]"),
        ({"out": None}, TypeError, "out is NoneType"),
        ({"zero_bias_buf": torch.zeros(64)}, ValueError, r"zero_bias_buf has shape \[64\]"),
        ({"splitK": "2"}, TypeError, "splitK is str"),
        ({"kernelName": 3}, TypeError, "kernelName is int"),
        ({"bias": out.view(torch.float32).view(-1)[:128]}, ValueError, "out shares memory with bias"),
    ]:
        with emulated_gpu("gfx942"), pytest.raises(error, match=message):
            aiter.gemm_a8w8_blockscale_bpreshuffle_asm(**good | {"splitK": 3} | change)
    assert (call.out.is_untouched(), recorded) == (True, [])
    with pytest.raises(TypeError, match="dtype is int8"):
        aiter.gemm_a8w8_blockscale_bpreshuffle(a, b, by_column, call.b_scale, torch.int8)


# The flatmm object.


@pytest.fixture
def flatmm(monkeypatch):
    monkeypatch.setenv("AITER_ASM_DIR", str(hsa_folder()))
    with checked_gpu("gfx942", monkeypatch):
        emulator.take_launches()
        yield
        assert {launch.symbol for launch in emulator.take_launches()} == {FLATMM.symbol}


@pytest.mark.usefixtures("flatmm")
@pytest.mark.parametrize("shape", [(1, 256, 128), (15, 256, 384), (130, 512, 512)], ids=str)
def test_flatmm_stays_in_bounds_and_is_right(shape):
    Call(FLATMM, *shape).run().assert_rounded()


@pytest.mark.usefixtures("flatmm")
def test_bimetal_check_runs_the_objects_that_are_present(capsys):
    assert main(["check", "--only", "AITER's objects"]) == 0
    assert "AITER's objects: 1 of 1" in capsys.readouterr().out


# What would be launched, with a text file in the place of each object.


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """Each launch's object, packed arguments and grid, or None for one of our kernel."""
    launches, digest = [], hashlib.sha256(b"stand-in").hexdigest()
    for gemm in PRESENT:
        (path := tmp_path / gemm.arch / gemm.file).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"stand-in")
    (manifest := tmp_path / "manifest.yaml").write_text(re.sub(r"[0-9a-f]{64}", digest, SHIPPED.read_text()))
    monkeypatch.setenv("BIMETAL_AITER_MANIFEST", str(manifest))

    def load_object(gemm, gpu):
        def prepare(args, geometry):
            return lambda _: launches.append(SimpleNamespace(name=name_of(gemm), args=bytes(args), grid=geometry.grid))

        return SimpleNamespace(prepare=prepare, gpu=gpu)

    monkeypatch.setattr(launch, "load_object", load_object)
    monkeypatch.setattr(plan, "plan_shuffled", lambda *_: lambda *given: launches.append(None) or given[5])
    return launches


def test_each_object_gets_aiters_struct_and_grid(recorded):
    for gemm in FOLDERED:
        slices, call = 1 if gemm is WIDE else 3, Call(gemm, 170, 512, 640, pad_a=16, pad_b=32, pad_c=8)
        with emulated_gpu(gemm.arch):
            call.run(b := call.shuffled_weight(), splitK=numpy.int64(slices))
        seen, rest = recorded.pop(), [0] * 4 if gemm is WIDE else [slices, 170, 4, 5][: 4 if call.has_blocks else 1]
        c, a, weight, _, b_scale, bias, *sizes = struct.unpack("<" + "Q8x" * 6 + "I12x" * (6 + len(rest)), seen.args)
        tensors = call.out.tensor, call.a, b, call.b_scale, call.bias
        assert [c, a, weight, b_scale, bias] == [tensor.data_ptr() for tensor in tensors]
        assert sizes == [170, 512, 640, 656, 672, 1040, *rest]
        assert (seen.name, seen.grid) == (name_of(gemm), (512 // gemm.tile[1] * slices, -(-170 // gemm.tile[0]), 1))
        assert call.out.is_untouched() if slices == 1 else not call.out.check().any()


def changed(call, **changes):
    vars(call).update({name: change(getattr(call, name)) for name, change in changes.items()})
    return call


def in_bf16(tensor):
    return tensor.bfloat16()


def as_given(call, shape, bias=None):
    """Through the one call that takes any scales as they are."""
    out = call.out.tensor.view(shape)
    aiter.gemm_a8w8_asm(call.a, call.shuffled_weight(), call.a_scale, call.b_scale, out, "", bias)


TRAPS = {
    "an unknown name": lambda: Call(INT8, 5, 128, 256).run(kernelName="another"),
    "another type's name": lambda: Call(INT8, 5, 128, 256).run(kernelName=BLOCK.symbol),
    "an empty slice": lambda: Call(INT8, 5, 128, 512).run(splitK=3),
    "too many slices": lambda: Call(INT8, 1, 128, 128 * 33).run(splitK=33),
    "slices for an object that ignores them": lambda: Call(WIDE, 5, 256, 256).run(splitK=2),
    "half a tile of N": lambda: Call(WIDE, 5, 384, 256).run(),
    "a tail of K": lambda: Call(BLOCK, 5, 128, 288).run(),
    "a tail of N": lambda: Call(BLOCK, 5, 144, 256).run(),
    "no tokens": lambda: Call(BLOCK, 0, 128, 256).run(),
    "e4m3fn on gfx942": lambda: Call(NAMED["gfx950-fp8gemm-32x128"], 5, 128, 256).run(),
    "odd rows": lambda: Call(BLOCK, 5, 128, 256, pad_a=3).run(),
    "leading dimensions": lambda: as_given(changed(Call(INT8, 1, 128, 256), a=lambda a: a[None]), (1, 1, 128)),
    "a number for a scale": lambda: changed(Call(INT8, 5, 128, 256), b_scale=lambda _: 0.5).run(),
    "FP8 with scales by token": lambda: changed(
        Call(INT8, 5, 128, 256), a=lambda a: a.view(FNUZ), weight=lambda b: b.view(FNUZ)
    ).run(kernelName=""),
    "16-bit token scales": lambda: changed(Call(BLOCK, 5, 128, 256), a_scale=in_bf16).run(),
    "a 16-bit bias": lambda: changed(Call(BLOCK, 5, 128, 256), bias=in_bf16).run(),
    "block scales by column": lambda: changed(Call(BLOCK, 5, 256, 256), b_scale=lambda s: s.T.contiguous().T).run(),
    "token scales by row": lambda: as_given(Call(BLOCK, 5, 128, 256), (5, 128)),
    "flatmm with pad_a": lambda: Call(FLATMM, 5, 256, 256, pad_a=16).run(),
    "flatmm with pad_b": lambda: Call(FLATMM, 5, 256, 256, pad_b=32).run(),
    "flatmm with pad_c": lambda: Call(FLATMM, 5, 256, 256, pad_c=8).run(),
    "flatmm with a bias": lambda: as_given(Call(FLATMM, 1, 256, 128), (1, 256), torch.ones(256)),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_the_objects_would_get_wrong_goes_to_our_kernel(recorded, trap):
    with emulated_gpu("gfx942"):
        TRAPS[trap]()
    assert recorded == [None]


@pytest.mark.usefixtures("recorded")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("1 4096 4096 --slices 1", "AITER's i8gemm/.*_16x128.co"),
        ("256 4096 4096 --slices 1", "_32x128.co"),
        ("256 4096 4096 --slices 4", "_128x128.co"),
        ("8192 1536 5120 --slices 1", "_112x256.co"),
        (f"1 4096 4096 --kernel-name {WIDE.symbol}", "_112x256.co"),
        ("1 4096 4096 --dtype fp8_block", "AITER's fp8gemm_blockscale/.*_32x128.co"),
        ("1 4096 512 --dtype fp8_block --slices 3", "bimetal's kernel.*\n.*the last slice of K would have 0"),
    ],
)
def test_explain_names_the_object_that_loads_least(capsys, arguments, expected):
    assert main(["explain", "--aiter", "--arch", "gfx942", *arguments.split()]) == 0
    assert re.search(f"runs .*{expected}", capsys.readouterr().out)


def test_explain_keeps_the_two_signatures_apart(capsys):
    assert main(["explain", "1", "128", "256", "--aiter", "--slices", "2", "--split-k", "1"]) == 1
    assert "do not go with --slices" in capsys.readouterr().err
