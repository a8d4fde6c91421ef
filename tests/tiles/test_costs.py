"""The cost models against their timings, and the command that fits them."""

import json
import math
import statistics
from pathlib import Path

import pytest

import bimetal
from bimetal.backends.yaml_files import FileError
from bimetal.cli import main
from bimetal.tiles.costs import RATES, Costs
from bimetal.tiles.selection import select_tile
from bimetal.tiles.tables import costs_for
from bimetal.tools.tune.fit import hold_out, read_races, regret

SHIPPED = costs_for("sm_90a", "wgmma")
TIMINGS = Path(__file__).parents[2] / "benchmarks/timings"


@pytest.fixture(scope="module")
def races():
    return read_races(TIMINGS / "h100.jsonl.xz")


@pytest.fixture
def overlay(monkeypatch):
    def use(path):
        monkeypatch.setenv("BIMETAL_CONFIGS", str(path))
        bimetal.reload_configs()

    yield use
    monkeypatch.undo()
    bimetal.reload_configs()


def is_good(races, costs):
    errors = [abs(math.log(race[0].predicted(costs) / race[0].us)) for race in races]
    return regret(races, costs) < 0.0205 and statistics.median(errors) < 0.09


def test_the_shipped_constants_choose_well_and_predict_the_time(races):
    assert len(races) > 800
    assert is_good(races, SHIPPED)
    assert regret(hold_out(races)[1], SHIPPED) < 0.0205


@pytest.mark.parametrize("name", vars(SHIPPED))
def test_the_timings_notice_each_constant_being_ten_times_off_or_absent(races, name):
    factors = (10, 0.1) if name in (*RATES, "overlap") else (10, 0)  # those are divisors
    wrong = (Costs(**vars(SHIPPED) | {name: getattr(SHIPPED, name) * factor}) for factor in factors)
    assert not all(is_good(races, costs) for costs in wrong)


@pytest.mark.parametrize(
    ("loop", "timings", "most"), [("wgmma", "h100", 1.022), ("wgmma", "h100_moe", 1.0075), ("mma", "h200_mma", 1.04)]
)
def test_the_tiles_that_calls_get_are_close_to_the_best(monkeypatch, loop, timings, most):
    """A candidate without timings fails this: time it, and add to the file."""
    monkeypatch.setenv("BIMETAL_LOOP", loop)
    ratios = []
    for race in read_races(TIMINGS / f"{timings}.jsonl.xz"):
        _, build, shape = race[0]
        times = {sample.build.tile: sample.us for sample in race}
        ratios.append(times[select_tile(shape, build.variant, build.target).build.tile] / race[0].us)
    assert statistics.geometric_mean(ratios) < most


def test_the_mma_model_chooses_well_and_would_not_with_the_estimates_of_other_chips():
    races, shipped = read_races(TIMINGS / "h200_mma.jsonl.xz"), costs_for("sm_90a", "mma")
    assert max(regret(part, shipped) for part in hold_out(races)) < 0.015
    estimates = vars(costs_for("gfx1100", "mma")) | {name: getattr(shipped, name) for name in RATES}
    assert regret(races, Costs(**estimates)) > 0.025


def write_dump(path, races, truth):
    rows = (
        {"arch": "sm_90a", "processors": 132, "mode": sample.build.variant.mode, "tile": sample.build.tile.fields()}
        | sample.shape._asdict()
        | {"us": sample.predicted(truth)}
        for race in races
        for sample in race[:12]
    )
    path.write_text("".join(f"{json.dumps(row)}\r\n\r\n" for row in rows))


def test_fit_finds_planted_constants_and_writes_an_overlay(races, overlay, tmp_path, capsys):
    truth = Costs(**vars(SHIPPED) | {"launch_us": 2 * SHIPPED.launch_us, "last_slice_us": 3 * SHIPPED.last_slice_us})
    write_dump(dump := tmp_path / "dump.jsonl", few := races[::13], truth)
    output = tmp_path / "costs.yaml"
    assert main(["fit", str(dump), "--output", str(output)]) == 0
    assert "left out" in capsys.readouterr().out
    overlay(output)
    found = costs_for("sm_90a", "wgmma")
    assert found.launch_us == pytest.approx(truth.launch_us, rel=0.15)
    assert statistics.mean(abs(race[0].predicted(found) / race[0].predicted(truth) - 1) for race in few) < 0.04
    assert all(getattr(found, name) == getattr(SHIPPED, name) for name in RATES)
    assert main(["fit", str(dump), "--output", str(output)]) == 1
    assert "which exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("a.jsonl", "", "too few weights"), ("a.jsonl", '{"us": 1', "is not as"), ("a.xz", "{}", "is not as")],
)
def test_fit_refuses_a_bad_dump(tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    assert main(["fit", str(tmp_path / name), "--output", str(tmp_path / "costs.yaml")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "costs.yaml").exists()


def test_fit_does_not_take_a_moe_layers_time_for_one_gemms(tmp_path, capsys):
    assert main(["fit", str(TIMINGS / "h100_moe.jsonl.xz"), "--output", str(tmp_path / "costs.yaml")]) == 1
    assert "besides experts" in capsys.readouterr().err


def test_an_overlay_changes_only_the_constants_that_it_has(overlay, tmp_path):
    (path := tmp_path / "mine.yaml").write_text("version: 1\narch: sm_90a\ncosts:\n  wgmma: {launch_us: 3e0}\n")
    overlay(path)
    assert vars(costs_for("sm_90a", "wgmma")) == vars(SHIPPED) | {"launch_us": 3}
    for fault, cause in (("lunch_us: 3", "did you mean 'launch_us'"), ("launch_us: -1", "must be a positive number")):
        path.write_text(f"version: 1\narch: sm_90a\ncosts:\n  wgmma: {{{fault}}}\n")
        overlay(path)
        with pytest.raises(FileError, match=f"mine.yaml:4: .*{cause}"):
            costs_for("sm_90a", "wgmma")
