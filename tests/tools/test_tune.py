import json
from pathlib import Path

import pytest
import torch

import bimetal
from bimetal.cli import main
from bimetal.tiles.config import Shape, TileConfig
from bimetal.tiles.groups import MoeSize
from bimetal.tiles.selection import select_tile
from bimetal.tiles.tables import read_table
from bimetal.tools.tune import trials
from bimetal.tools.tune.fit import read_races
from bimetal.tools.tune.model_shapes import model_weights
from tests.cpu_rig import install_cpu_rig

N, K = 48, 256
TUNE = ["tune", "--weights", f"{N}x{K}", "--modes", "int8"]
OUTPUT = Path("tuned.yaml")
# No shipped table has these, and the cost model has no reason to choose either.
WINNER = TileConfig("wgmma", 192, 48, 128, warps_m=4, warps_n=1, stages=3, split_k=2)
OTHER = TileConfig("wgmma", 128, 80, 128, warps_m=4, warps_n=1, stages=3)
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.fixture
def rig(monkeypatch, tmp_path):
    """Every tile takes 10 us on it, but WINNER takes 8."""
    monkeypatch.chdir(tmp_path)
    candidates = f"[{{tile: {WINNER.compiled}}}, {{tile: {OTHER}}}]"
    Path("candidates.yaml").write_text(f"version: 1\narch: sm_90a\ncandidates: {candidates}\n")
    monkeypatch.setenv("BIMETAL_CONFIGS", "candidates.yaml")
    rig = install_cpu_rig(monkeypatch)

    def timed_gemm(*arguments, config, **keywords):
        rig.clock.append(8 if config == WINNER else 10)
        return bimetal.gemm(*arguments, config=config, **keywords)

    monkeypatch.setattr(trials, "gemm", timed_gemm)
    bimetal.reload_configs()
    yield rig
    bimetal.reload_configs()


def intercept(monkeypatch, replacement):
    """`replacement(a, config, out)` runs in place of a call, unless it returns None."""
    timed_gemm = trials.gemm

    def gemm(a, *arguments, **keywords):
        result = replacement(a, keywords["config"], keywords["out"])
        return timed_gemm(a, *arguments, **keywords) if result is None else result

    monkeypatch.setattr(trials, "gemm", gemm)


def token_ranges():
    return [(row.ranges[0].start, row.ranges[0].stop - 1) for row in read_table(OUTPUT).rows]


def test_the_winners_become_what_is_selected(rig, monkeypatch, capsys):
    assert main([*TUNE, "--tokens", "40", "4", "100"]) == 0
    assert capsys.readouterr().out.count("(+25.0%)") == 3
    assert token_ranges() == [(41, 100), (5, 40), (1, 4)]
    assert {build.kernel for build in trials._builds_to_try(rig, rig.variant("int8"))} == set(rig.compiled)

    monkeypatch.setenv("BIMETAL_CONFIGS", str(OUTPUT))
    bimetal.reload_configs()
    cases = [("int8", 1, N), ("int8", 100, N), ("int8", 101, N), ("int8", 1, N + 1), ("fp8", 1, N)]
    tiles = [select_tile(Shape(m, n, K), rig.variant(mode), rig.target).build.tile for mode, m, n in cases]
    assert [tile == WINNER for tile in tiles] == [True, True, False, False, False]


def test_every_mode_and_timing_is_dumped(rig):
    assert main([*TUNE[:3], "--tokens", "20", "--bands", "3", "--dump", "all.jsonl"]) == 0
    lines = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    assert [line["mode"] for line in lines if line["untuned"]] == ["int8", "fp8", "fp8_fast", "fp8_block"]
    assert any(line["tile"]["band"] == 3 for line in lines)
    for line in lines:
        assert (line["m"], line["n"], line["k"]) == (20, N, K)
        assert line["us"] == (8 if TileConfig.parse(line["tile"]) == WINNER else 10)


def test_spaced_launches_each_follow_a_torch_kernel_whose_time_is_left_out(rig, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "add_", lambda *_: rig.clock.append(3))
    clocks, capture = [], type(rig).capture
    monkeypatch.setattr(type(rig), "capture", lambda *given: (capture(*given), clocks.append(rig.clock[:]))[0])
    assert main([*TUNE, "--tokens", "20", "--spaced", "--dump", "all.jsonl"]) == 0
    assert {tuple(clock) for clock in clocks} == {(3, 3), (3, 8, 3, 8), (3, 10, 3, 10)}
    lines = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    assert {(line["spaced"], line["us"]) for line in lines} == {(True, 8), (True, 10)}


def test_a_tile_that_writes_nothing_cannot_win(rig, monkeypatch, capsys):
    intercept(monkeypatch, lambda a, config, out: out if config == OTHER else None)
    assert main([*TUNE, "--tokens", "4"]) == 1
    assert f"first {OTHER}: ValueError: wrong result" in capsys.readouterr().out
    assert [row.tile for row in read_table(OUTPUT).rows] == [WINNER]


def test_an_interrupted_run_resumes(rig, monkeypatch):
    tried, interrupts = set(), [KeyboardInterrupt]

    def note(a, config, out):
        tried.add(len(a))
        if len(a) == 8 and interrupts:
            raise interrupts.pop()

    intercept(monkeypatch, note)
    assert main([*TUNE, "--tokens", "4", "8"]) == 130
    assert token_ranges() == [(1, 4)]
    tried.clear()
    assert main([*TUNE, "--tokens", "4", "8"]) == 0
    assert (tried, token_ranges()) == ({8}, [(5, 8), (1, 4)])
    assert main([*TUNE, "--tokens", "6"]) == 0
    assert token_ranges()[0] == (5, 6)
    assert sorted(path.name for path in Path().glob("[!.]*")) == ["candidates.yaml", "tuned.yaml"]


def test_two_runs_on_one_output_keep_each_others_rows(rig, monkeypatch):
    others = [["--tokens", "40", "4"]]
    intercept(monkeypatch, lambda *_: main([*TUNE, *others.pop()]) or None if others else None)
    assert main([*TUNE, "--tokens", "4", "8"]) == 0
    assert sorted(most for _, most in token_ranges()) == [4, 8, 40]


@pytest.mark.parametrize(("percent", "rows"), [("24", 1), ("26", 0)])
def test_a_small_gain_gets_no_row_but_counts_as_done(rig, capsys, percent, rows):
    for _ in range(2):
        assert main([*TUNE, "--tokens", "4", "--min-gain", percent]) == 0
    assert len(token_ranges()) == rows
    assert "0 shapes to tune, and 1 already" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rest", "rows"),
    [
        ("", 0),
        ("rows: []", 0),
        (f"rows:  # mine\n# first\n- m: 7\n  tile: {OTHER}\ncandidates:\n- tile: {OTHER}\n", 1),
        (f"rows:\r\n    - {{m: 7, tile: {OTHER}}}", 1),
    ],
)
def test_an_existing_file_keeps_what_it_holds(rig, rest, rows):
    before = f"# a note\nversion: 1\narch: sm_*\n{rest}"
    OUTPUT.write_text(before)
    assert main([*TUNE, "--tokens", "64"]) == 0
    assert token_ranges() == [(33, 64), *[(7, 7)] * rows]
    assert set(before.replace(" []", "").splitlines()) <= set(OUTPUT.read_text().splitlines())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 1\narch: gfx942\n", "is for gfx942, but this GPU is sm_90a"),
        (f"version: 1\narch: sm_90a\nrows: [{{tile: {OTHER}}}]\n", "rows in brackets"),
        ("my notes\n", "expected a mapping"),
    ],
)
def test_an_unsuitable_file_is_left_alone(rig, capsys, text, message):
    OUTPUT.write_text(text)
    assert main(TUNE) == 1
    assert message in capsys.readouterr().err
    assert OUTPUT.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to tune"),
        (["--weights", "8x8", "--tp", "2"], "--tp is 2"),
        (["--weights", "8x8", "--min-gain", "nan"], "--min-gain is nan"),
        (["--model", "config.json", "--tp", "3"], "--tp is 3; it must divide num_attention_heads, which is 64"),
        (["--model", "empty.json"], "hidden_size is None"),
        (["--model", "candidates.yaml"], "--model candidates.yaml"),
    ],
)
def test_bad_arguments_are_named(rig, capsys, arguments, message):
    Path("config.json").write_text(json.dumps(LLAMA_70B))
    Path("empty.json").write_text("{}")
    assert main(["tune", *arguments]) == 1
    assert message in capsys.readouterr().err


DEEPSEEK_V3 = {
    **{"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_attention_heads": 128},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
}
DEEPSEEK_V3_ATTENTION = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)]


@pytest.mark.parametrize(
    ("config", "ranks", "weights"),
    [
        (LLAMA_70B, 8, [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]),
        ({"text_config": LLAMA_70B | {"head_dim": 64}}, 16, [(384, 8192), (8192, 256), (3584, 8192), (8192, 1792)]),
        (DEEPSEEK_V3, 1, [*DEEPSEEK_V3_ATTENTION, (36864, 7168), (7168, 18432), (4096, 7168), (7168, 2048)]),
    ],
)
def test_a_models_weights(tmp_path, config, ranks, weights):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert model_weights(tmp_path, ranks) == weights


@pytest.mark.needs("gpu")
def test_tune_launches_every_candidate_on_the_backend(backend, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if backend.is_emulated:
        install_cpu_rig(monkeypatch, backend.gpu.target)
    monkeypatch.setattr("bimetal.tools.timing.operands.COLD_BYTES", 1)
    assert main([*TUNE, "--tokens", "4"]) == 0
    assert token_ranges() == [(1, 4)]


def test_a_moe_layer_gets_rows_for_both_its_gemms_and_no_dense_gemm_takes_them(rig, monkeypatch, capsys):
    winners = [
        TileConfig("wgmma", 128, 256, 128, 4, 2, 4, store_buffers=1),
        TileConfig("wgmma", 64, 128, 256, 4, 2, 4, store_buffers=1),
    ]
    plan_steps = trials.plan_steps

    def timed(*arguments, tiles):
        plan = plan_steps(*arguments, tiles=tiles)
        return lambda layer: (
            rig.clock.append(8 if tiles in ([winners[0], None], [None, winners[1]]) else 10) or plan(layer)
        )

    monkeypatch.setattr(trials, "plan_steps", timed)
    command = ["tune", "--moe", "3x2x256x128", "--modes", "fp8_block", "--tokens", "2", "9", "--dump", "all.jsonl"]
    assert main(command) == 0
    assert token_ranges() == [(5, 18), (5, 18), (1, 4), (1, 4)]
    assert {race[0].build.tile for race in read_races(Path("all.jsonl"))} == set(winners)
    assert main(command) == 0
    assert "0 shapes to tune, and 4 already" in capsys.readouterr().out

    monkeypatch.setenv("BIMETAL_CONFIGS", str(OUTPUT))
    bimetal.reload_configs()
    gemms = MoeSize(3, 2, 256, 128).gemms(7, rig.variant("fp8_block"))
    assert [select_tile(*gemm, rig.target).build.tile for gemm in gemms] == winners
    assert "cost model" in select_tile(gemms[1][0], rig.variant("fp8_block"), rig.target).reason


def test_a_models_experts_are_tuned_in_the_modes_that_they_can_have(rig):
    sizes = {"hidden_size": 128, "intermediate_size": 48, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"num_hidden_layers": 1, "vocab_size": 8, "num_local_experts": 3, "num_experts_per_tok": 2}
    Path("config.json").write_text(json.dumps({"model_type": "mixtral", **sizes}))
    assert main(["tune", "--model", "config.json", "--tokens", "2", "--modes", "int8", "fp8_block"]) == 0
    grouped = [row for row in read_table(OUTPUT).rows if row.schedule == "grouped"]
    found = [(*row.modes, *(allowed.stop - 1 for allowed in row.ranges[:4])) for row in grouped]
    assert found == [("int8", 4, 128, 48, 3), ("int8", 4, 96, 128, 3)]
