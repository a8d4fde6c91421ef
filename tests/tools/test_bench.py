import dataclasses
import functools
import json
import math
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import bimetal
from bimetal.backends.errors import BackendError, CompileError
from bimetal.backends.jit.compiler import compile_source
from bimetal.backends.targets import find_target
from bimetal.cli import bench, main
from bimetal.compat import aiter
from bimetal.tiles.config import MODES
from bimetal.tiles.groups import MoeSize
from bimetal.tools.bench import grid, host, peers, sections
from bimetal.tools.bench.moe import section as moe
from bimetal.tools.bench.plot import curves
from bimetal.tools.bench.results import Results
from bimetal.tools.bench.settings import Settings
from bimetal.tools.timing import experts, limit, operands
from bimetal.tools.timing.contest import Contest
from bimetal.tools.timing.rig import Rig
from tests.cpu_rig import CpuRig, install_cpu_rig

SMALL = ["--tokens", "3", "128", "--weights", "160x288"]


@pytest.fixture
def rig(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "Settings", functools.partial(Settings, square=256, stream_bytes=1 << 16))
    monkeypatch.setattr(limit, "read_once", lambda weight, found, prefetch_bytes: found)
    return install_cpu_rig(monkeypatch)


def saved():
    return json.loads(Path("bench.json").read_text())


def fake_peer(rig, times, factor=1):
    def contestants(mode, weight, copies):
        def call(us, a, i):
            rig.clock.append(us)
            return factor * a.real @ weight.real.t()

        for name, us in times.items():
            yield name, lambda a, us=us: functools.partial(call, us, a)

    return contestants


def cells(text, first):
    """Of each table row that starts with this cell."""
    rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines())
    return [row[1:] for row in rows if row[0] == first]


def test_a_contest_checks_first_then_cycles_through_the_copies_in_turns(rig, monkeypatch):
    events = []

    def capture(_, launch):
        launch()
        name, times = events[-1][0], iter([600, 6, 12, 18, 0.6])
        return lambda: events.append(name) or next(times)

    monkeypatch.setattr(CpuRig, "capture", capture)
    contest = Contest(rig, copies=3, launches=7)
    for name in "ab":
        contest.enter(name, lambda i, name=name: events.append((name, i)), lambda _: events.append("check") or 0)
    assert events[:8] == [("a", 2), "check", *[("a", i) for i in (0, 1, 2, 0, 1, 2)]]
    assert contest.run() == {"a": 2, "b": 2}
    assert events[16:] == ["a", "b"] * 5


def test_a_contestant_that_breaks_the_device_is_named(rig, monkeypatch):
    def broken(*_):
        raise RuntimeError("illegal address")

    monkeypatch.setattr(CpuRig, "synchronize", broken)
    with pytest.raises(BackendError, match="culprit left the device unusable: RuntimeError: illegal address"):
        Contest(rig).enter("culprit", broken, float)


def test_cold_copies_outgrow_the_cache():
    copies = operands.cold_copies(torch.empty(100 << 20, dtype=torch.int8))
    assert len({copy.data_ptr() for copy in copies}) == 3


@pytest.mark.parametrize("damage", [math.nan, 0.0])
def test_the_check_sees_one_wrong_element(damage):
    expected = torch.ones(512, 512)
    actual = expected.clone()
    assert operands.relative_error(actual, expected) == 0
    actual[100, 200] = damage
    with pytest.raises(ValueError, match="wrong result"):
        operands.relative_error(actual, expected)


def test_the_grid_compares_like_with_like_and_survives_bad_peers(rig, monkeypatch, capsys):
    def timed_gemm(*arguments, activation, fast_accum):
        rig.clock.append(4 if fast_accum else 5)
        return bimetal.gemm(*arguments, fast_accum=fast_accum)

    monkeypatch.setattr(grid, "gemm", timed_gemm)
    monkeypatch.setitem(peers.PEERS, "torch", fake_peer(rig, {"tiled/a": 10, "tiled/b": 30, "quick_fast": 6}))
    monkeypatch.setitem(peers.PEERS, "bf16", fake_peer(rig, {"cheat": 1}, factor=1.02))
    monkeypatch.setitem(sys.modules, "humming.layer", None)
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    monkeypatch.setitem(sys.modules, "mslk", None)
    monkeypatch.setitem(sys.modules, "aiter", None)
    monkeypatch.setenv("CUTLASS_PEERS", "nowhere")
    assert main(["bench", *SMALL]) == 0

    document = saved()
    assert (document["version"], document["device"]["target"]) == (1, "sm_90a")
    assert document["versions"]["torch"] == torch.__version__
    rows = {(row["mode"], row["m"]): row for row in document["sections"]["gemm"]}
    assert set(rows) == {(mode, m) for mode in MODES for m in (3, 128)}
    assert (rows["fp8", 3]["us"], rows["fp8", 3]["peer_us"]) == (5, {"tiled": 10})
    assert (rows["fp8_fast", 3]["us"], rows["fp8_fast", 3]["peer_us"]) == (4, {"tiled": 10, "quick_fast": 6})
    # The spacers alone take this rig one microsecond, which two launches share.
    assert rows["fp8", 3]["spaced"] == {"us": 4.5, "peer_us": {"tiled": 9.5}}
    assert len(rig.compiled) == 8
    text = capsys.readouterr().out
    assert cells(text, "fp8")[0][:4] == ["2.00", "2.00", "-", "2.00"]
    assert cells(text, "fp8_fast")[0][:4] == ["1.50", "1.50", "-", "1.50"]
    assert cells(text, "fp8")[1][:4] == ["2.11", "2.11", "-", "2.11"]
    for note in (
        "humming is absent",
        "mslk is absent",
        "deepgemm is absent from 2 rows",
        "no builds in nowhere",
        "wrong result",
    ):
        assert note in text


def test_torchs_own_peers_pass_the_check(rig):
    assert main(["bench", *SMALL, "--modes", "int8", "--peers", "torch", "bf16"]) == 0
    assert set(saved()["sections"]["gemm"][1]["peer_us"]) == {"int_mm_unscaled", "bf16_matmul"}


def test_amds_peers_pass_the_check_on_a_stand_in_for_aiter(rig, monkeypatch):
    def hipb_mm(a, columns, solution_index, out_dtype, scaleA, scaleB, bpreshuffle):
        assert (scaleA.shape, scaleB.shape) == ((len(a), 1), (1, columns.shape[1]))
        matmul = aiter.gemm_a8w8_bpreshuffle if bpreshuffle else aiter.gemm_a8w8
        return matmul(a, columns.t(), scaleA, scaleB, dtype=out_dtype)

    stand_in = mock.Mock(**{name: getattr(aiter, name) for name in aiter.__all__}, hipb_mm=hipb_mm)
    monkeypatch.setitem(sys.modules, "aiter", stand_in)
    monkeypatch.setattr(peers, "_hipblaslt_matmul", functools.cache(peers._hipblaslt_matmul.__wrapped__))
    assert main(["bench", *SMALL, "--peers", "aiter", "hipblaslt"]) == 0
    stand_in.hipb_create_extension.assert_called_once()
    rows = saved()["sections"]["gemm"]
    assert [row["peer_failures"] for row in rows] == [{}] * 8
    for row in rows:
        names = ["aiter", "hipblaslt"] if row["mode"] in ("fp8", "fp8_fast") else ["aiter"]
        assert sorted(row["peer_us"]) == names
        assert set(row["errors"]) > {f"{name}/{weight}" for name in names for weight in ("plain", "shuffled")}


def test_a_wrong_result_of_ours_gets_no_time_and_fails_the_run(rig, monkeypatch, capsys):
    monkeypatch.setattr(grid, "gemm", lambda *arguments, **_: bimetal.gemm(*arguments, alpha=1.02))
    assert main(["bench", *SMALL, "--modes", "int8", "--peers"]) == 1
    assert [row["us"] for row in saved()["sections"]["gemm"]] == [None, None]
    assert "FAILED: int8, 160x288, M=3" in capsys.readouterr().out


def test_a_layers_twin_shares_settings_but_no_memory():
    layer = torch.nn.BatchNorm1d(4).eval()
    layer.settings, layer.weight.data = object(), torch.rand(4)
    twin, x = peers.with_own_tensors(layer), torch.rand(2, 4)
    assert twin.settings is layer.settings
    assert torch.equal(twin(x), layer(x))
    assert all(tensor.data_ptr() != getattr(layer, name).data_ptr() for name, tensor in twin.state_dict().items())


@pytest.mark.parametrize(("section", "count"), [("epilogue", 16), ("linear", 6), ("shuffled", 2), ("quantize", 6)])
def test_a_section_checks_and_times_every_case(rig, monkeypatch, section, count):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert main(["bench", *SMALL, "--sections", section]) == 0
    rows = saved()["sections"][section]
    assert len(rows) == count
    assert all(row["us"] and row["baseline_us"] for row in rows)


def test_the_fused_ops_face_torch_compile_and_a_copy_and_name_an_absent_vllm(rig, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["bench", "--sections", "fused", "gated", "--tokens", "64", "--weights", "512x288"]) == 0
    sections = saved()["sections"]
    assert (len(sections["fused"]), len(sections["gated"])) == (3 * 3 * 7, 4 * 4)
    for row in sections["fused"] + sections["gated"]:
        assert row["us"]
        if "vLLM" in row["case"]:
            assert "ModuleNotFoundError" in row["baseline_failure"]
        else:  # on a CPU, torch has no GEMM with block scales
            assert row["baseline_us"] or row["case"].startswith("fp8_block, gated_gemm_quantize beside torch")


def test_a_moe_layer_faces_each_peers_best_settings_with_both_routings(rig, monkeypatch, capsys):
    def peer(mode, experts):
        def bind(us, order, batch):
            return lambda i: rig.clock.append(us) or bimetal.moe(*batch.layer(experts, order(i))[:7])

        yield "triton/slow", functools.partial(bind, 9, lambda i: i)
        yield "triton/quick", functools.partial(bind, 3, lambda i: i)
        yield "triton/wrong", functools.partial(bind, 1, lambda i: 0)
        yield "triton/for other sizes", lambda batch: None

    monkeypatch.setitem(moe.MOE_PEERS, "triton", peer)
    monkeypatch.setattr(moe, "moe", lambda *given, **options: rig.clock.append(2) or bimetal.moe(*given, **options))
    monkeypatch.setitem(sys.modules, "humming", None)
    command = ["bench", "moe", "--moe", "6x2x256x128", "--tokens", "1", "20", "--modes", "int8", "fp8_block"]
    assert main([*command, "--peers", "triton", "humming"]) == 0
    report, records = capsys.readouterr().out, saved()["sections"]["moe"]
    assert [(each["routing"], each["us"], each["peer_us"]) for each in records[1:3]] == [
        ("even", 2, {"triton": 3}),
        ("skewed", 2, {"triton": 3}),
    ]
    assert records[0]["read_us"] == pytest.approx(1.5 * 2 / 6 / 32, abs=1e-3)  # two of six experts, in a graph of 32
    assert cells(report, "fp8_block, skewed routing")[0][:4] == ["1.50", "1.50", "-", "1.50"]
    assert "humming is absent from 8 rows" in report
    assert "triton/wrong is absent" in report


def test_skewed_routing_favours_some_experts(rig):
    layer = experts.random_experts(rig, "int8", MoeSize(32, 2, 16, 16))
    even, skewed = (
        experts.random_batch(rig, layer, 2000, name).ids[0].flatten().bincount() for name in experts.ROUTINGS
    )
    assert even.max() < 2 * even.min()
    assert skewed.max() > 10 * skewed.min()


def test_a_fused_op_with_its_halves_swapped_fails(rig, monkeypatch):
    gated_gemm = bimetal.gated_gemm
    monkeypatch.setattr(bimetal, "gated_gemm", lambda a, b, *scales, **_: gated_gemm(a, b.roll(256, 0), *scales))
    assert main(["bench", "--sections", "gated", "--modes", "int8", "--tokens", "3", "--weights", "512x288"]) == 1
    assert "more than a step of rounding off" in saved()["sections"]["gated"][0]["failure"]


def test_bandwidth_counts_the_bytes_that_must_move(rig):
    assert main(["bench", "--sections", "bandwidth"]) == 0
    rows = {row["case"]: row for row in saved()["sections"]["bandwidth"]}
    elements = 128 * 256
    expected = {
        "int8 per tensor, one read counted": 3 * elements + 4,
        "int8 per tensor, both reads counted": 5 * elements + 4,
        "int8 static": 3 * elements + 4,
        "float8_e4m3fn per group": 3 * elements + 4 * 256,
        "int8 asymmetric": 3 * elements + 8 * 128,
        "merge, sequences of 64": 4 * elements,
    }
    assert {case: rows[case]["bytes"] for case in expected} == expected
    assert rows["merge, sequences of 64"]["baseline_us"] == rows["merge, sequences of 64"]["us"]


def test_host_times_eager_calls_and_a_fresh_process(rig, monkeypatch):
    monkeypatch.setattr(host, "_ROUNDS", 1)
    monkeypatch.setattr(host, "_CALLS", 2)
    assert main(["bench", "--sections", "host"]) == 0
    rows = saved()["sections"]["host"]
    assert [row["case"].split(",")[0] for row in rows if row["us"]] == [
        "gemm",
        "gemm with out",
        "linear",
        "import bimetal",
        "first gemm of 256x256x256",
    ]


def test_a_failing_section_keeps_its_rows_and_spares_the_rest(rig, monkeypatch, capsys):
    def measure(*_):
        yield {"case": "first", "us": 1}
        assert len(saved()["sections"]["host"]) == 1
        raise RuntimeError("out of memory")

    monkeypatch.setitem(sections.SECTIONS, "host", sections.SECTIONS["host"]._replace(measure=measure))
    assert main(["bench", "--sections", "host", "epilogue", "--modes", "int8"]) == 1
    assert {name: len(rows) for name, rows in saved()["sections"].items()} == {"host": 1, "epilogue": 4}
    assert "stopped early: RuntimeError: out of memory" in capsys.readouterr().out


def block_row(m, us, **peer_us):
    row = {"mode": "fp8_block", "m": m, "n": 4096, "k": 4096, "us": us, "peer_us": peer_us, "read_us": 5}
    return row | {"tile": "", "failure": None, "peer_failures": {}}


def test_saved_results_give_the_summary_and_the_plot(tmp_path, capsys):
    rows = [
        block_row(1, 10, deepgemm=40, humming=10),
        block_row(64, 10, deepgemm=40, humming=50),
        block_row(4096, 100, deepgemm=50),
    ]
    device = {"name": "a GPU", "target": "sm_90a", "processors": 132}
    Results(device, {}, "", 1700, {"gemm": rows}).save(tmp_path / "run.json")
    assert main(["bench", "--from", str(tmp_path / "run.json"), "--plot", str(tmp_path / "plot.png")]) == 0
    text = capsys.readouterr().out
    speed, share, tops = cells(text, "fp8_block")
    assert speed == ["2.00", "-", "0.50", "1.26", "0.50 at 4096x4096, M=4096", "3 of 3"]
    assert cells(text, "fp8_block, DeepGEMM alone")[0][:4] == ["4.00", "-", "0.50", "2.00"]
    assert share[:3] == ["50%", "-", "81%"]
    assert tops == ["1374", "2749"]
    assert curves(rows)["humming"] == pytest.approx({1: 1, 64: 0.8})
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "has version None"),
        ('{"version": 2}', "version 2"),
        ('{"version": 1}', "not a file"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "run.json").write_text(text)
    assert main(["bench", "--from", str(tmp_path / "run.json")]) == 1
    assert message in capsys.readouterr().err


def test_compiling_ahead_does_each_kernel_once_and_leaves_errors_to_the_call():
    compiled = []

    class Kernel(str):
        def compile(self, target):
            compiled.append(self)
            raise CompileError("no")

    Rig(torch.device("cpu"), "", find_target("sm_90a")).compile_ahead(map(Kernel, "abab"))
    assert sorted(compiled) == ["a", "b"]


def test_the_read_kernel_compiles_for_nvidia():
    assert b"read_once" in compile_source(limit.SOURCE, find_target("sm_90a"))


@pytest.mark.needs("gpu")
def test_the_read_kernel_reaches_the_last_word(backend, monkeypatch):
    if backend.is_emulated:
        monkeypatch.setattr(backend.gpu, "target", dataclasses.replace(backend.gpu.target, processors=1))
    weight, found = (torch.zeros(size, dtype=torch.int32, device=backend.device) for size in (20004, 1))
    assert limit.read_once(weight, found, 1024).item() == 0
    weight[-1] = limit.MARKER
    assert limit.read_once(weight, found, 1024).item() == 1


@pytest.mark.needs("hardware")
def test_a_replay_runs_what_was_captured(backend):
    counter = torch.zeros(1, device=backend.device)
    replay = Rig.open().capture(lambda: counter.add_(1))
    assert counter.item() == 0
    assert replay() > 0
    assert counter.item() == 2


@pytest.mark.needs("hardware")
def test_bench_runs_on_a_gpu(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--modes", "int8", "--tokens", "32", "--weights", "4096x4096", "--peers", "bf16"]) == 0
    (row,) = saved()["sections"]["gemm"]
    assert all([row["us"], row["read_us"], row["peer_us"]["bf16_matmul"]])
