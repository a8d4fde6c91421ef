"""`bimetal check` passes on a sound GPU, and fails on planted faults."""

import contextlib
import re

import pytest
import torch

import bimetal
from bimetal.backends.jit import sources
from bimetal.backends.jit.kernels import load_kernel
from bimetal.backends.jit.module import Function
from bimetal.backends.targets import AMD_RELATIVES
from bimetal.cli import main
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.tools import check
from tests.emulated_gpu import amd_compiler, emulated_gpu, plain_cpu
from tests.support import sampled


@contextlib.contextmanager
def checked_gpu(name, monkeypatch, *, fresh=False):
    """On the emulator both sides have CPU tensors, so the expected results need it suspended."""
    monkeypatch.setattr(check, "_on_cpu", plain_cpu()(check._on_cpu))
    with emulated_gpu(name, fresh=fresh) as gpu:
        yield gpu


@pytest.fixture
def launched(monkeypatch):
    """The functions that have been launched."""
    functions, prepare = set(), Function.prepare

    def noting(function, *rest):
        launch = prepare(function, *rest)
        return lambda stream: (functions.add(id(function)), launch(stream))

    monkeypatch.setattr(Function, "prepare", noting)
    bimetal.reload_configs()
    yield functions
    bimetal.reload_configs()


def never_launched(gpu, launched):
    return [kernel for kernel in all_kernels(gpu.target) if id(load_kernel(kernel, gpu)) not in launched]


@pytest.mark.parametrize("name", ["gfx942", *sampled(["gfx1100", *AMD_RELATIVES], 6)])
def test_it_passes_and_launches_every_kernel(name, launched, monkeypatch, capsys):
    with checked_gpu(name, monkeypatch) as gpu:
        status = main(["check"])
    report = capsys.readouterr().out
    assert status == 0, report
    assert f"({name}, {gpu.target.processors} processors)" in report
    assert sum(map(int, re.findall(r"ok +tiles.*: (\d+) of", report))) == len(gemm_builds(gpu.target))
    assert never_launched(gpu, launched) == []


@pytest.mark.parametrize("name", AMD_RELATIVES)
def test_the_smaller_chips_run_a_whole_layer(name, monkeypatch, capsys):
    with checked_gpu(name, monkeypatch):
        assert main(["check", "--only", "moe:"]) == 0, capsys.readouterr().out


@pytest.mark.needs("hardware")
def test_it_passes_on_hardware(backend, launched, capsys):
    assert main(["check", "--device", str(backend.device)]) == 0, capsys.readouterr().out
    assert never_launched(backend.gpu, launched) == []


@pytest.mark.parametrize(
    ("file", "sound", "faulty", "only", "symptom"),
    [
        (
            "hip/gemm/mma/amd/cdna.h",
            "{lane % 16, lane / 16}",
            "{lane % 16 ^ 1, lane / 16}",
            "int8: {loop: mma, m: 16,",
            "wrong",
        ),
        ("hip/gemm/mma/amd/cdna.h", "kRecodesToFnuz ? 4 : 1", "1", "fp8_block: {loop: mma, m: 16,", "wrong"),
        ("hip/gemm/mma/amd/chunks.h", "| nans;", ";", "every float8_e4m3fn byte", "has 16 wrong"),
        ("hip/gemm/mma/amd/feed.h", "kPiece == kFirstRefill", "false", "int8: {loop: mma, m: 64,", "race"),
        (
            "hip/gemm/mma/stage.h",
            "row = lesser(row, work.size.row - 1);",
            "",
            "int8: {loop: mma, m: 16,",
            "out of bounds",
        ),
    ],
    ids=["lane map", "FP8 factor", "FP8 NaN", "barrier", "edge"],
)
def test_a_planted_fault_fails_it(file, sound, faulty, only, symptom, monkeypatch, capsys):
    files = dict(sources.source_files())
    assert sound in files[file]
    files[file] = files[file].replace(sound, faulty)
    monkeypatch.setattr(sources, "source_files", lambda: files)
    with checked_gpu("gfx942", monkeypatch, fresh=True):
        assert main(["check", "--only", only]) == 1
    report = capsys.readouterr().out
    assert re.search(rf"^FAIL .*{symptom}.*0 passed, 1 failed", report, re.MULTILINE | re.DOTALL), report


def test_a_kernel_that_cannot_be_built_is_a_failure_in_the_report(monkeypatch, capsys):
    with amd_compiler("absent"), checked_gpu("gfx942", monkeypatch, fresh=True):
        assert main(["check", "--only", "attention", "--verbose"]) == 1
    report = capsys.readouterr().out
    assert "FAIL  attention helpers: 0 of 3" in report
    assert "BackendError: BIMETAL_AMD_COMPILER is 'absent'" in report


def test_checking_nothing_is_not_a_pass(monkeypatch, capsys):
    assert main(["check", "--device", "cpu"]) == 1
    assert "needs a GPU" in capsys.readouterr().err
    with checked_gpu("gfx942", monkeypatch):
        assert main(["check", "--only", "no such check"]) == 1
    assert "in no check's name" in capsys.readouterr().err


@pytest.mark.parametrize("device", ["gpu", f"cuda:{torch.cuda.device_count()}"])
def test_a_bad_device(device, capsys):
    with pytest.raises(SystemExit):
        main(["check", "--device", device])
    assert device in capsys.readouterr().err
