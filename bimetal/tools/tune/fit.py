"""Fits a cost model's constants to the timings that `tune --dump` wrote."""

import dataclasses
import functools
import json
import lzma
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from bimetal.backends.files import save_file
from bimetal.backends.targets import find_target
from bimetal.tiles.config import Shape, TileConfig, Variant
from bimetal.tiles.costs import RATES, Costs
from bimetal.tiles.loops import build_loop
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.selection import predicted_microseconds
from bimetal.tiles.tables import VERSION, costs_for
from bimetal.tools.output import progress, table

_CONTENDERS = 24  # of a shape's tiles, the fastest; how slow the others are decides nothing
_SHARPNESS = 100  # a tile that is predicted 1% slower is taken to be chosen e times less often
_PULL = 2e-4  # the regret that a constant must save to move by a factor of e, so that few timings change little
_FACTORS = (1.5, 1.5, 1.2, 1.2, 1.2, 1.08, 1.08, 1.03)


class Sample(NamedTuple):
    us: float
    build: Loop
    shape: Shape

    def predicted(self, costs: Costs) -> float:
        return predicted_microseconds(self.build, self.shape, self.build.tile.split_k, costs)


Race = list[Sample]  # the tiles that were timed together, fastest first


def read_races(path: Path) -> list[Race]:
    races: dict[object, Race] = {}
    shared_build = functools.cache(build_loop)
    try:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rb") as file:
            for row in (row for row in map(json.loads, filter(bytes.strip, file)) if row["us"] and row["us"] > 0):
                target = dataclasses.replace(find_target(row["arch"]), processors=row["processors"])
                variant = dataclasses.replace(Variant.of_mode(row["mode"]), grouping=row.get("schedule", "dense"))
                build = shared_build(TileConfig.parse(row["tile"]), variant, target)
                shape = Shape(*(row[name] for name in Shape._fields))
                key = target, build.tile.loop, build.variant, shape, row.get("spaced")
                races.setdefault(key, []).append(Sample(row["us"], build, shape))
    except (EOFError, KeyError, TypeError, ValueError, lzma.LZMAError) as error:
        raise ValueError(f"{path} is not as `bimetal tune --dump` wrote it: {error!r}") from None
    return [sorted(race, key=lambda sample: sample.us) for race in races.values()]


def hold_out(races: Sequence[Race]) -> tuple[list[Race], list[Race]]:
    """Those to fit to, and those of every fifth weight, to judge the fit by."""
    held = list(dict.fromkeys(race[0].shape[1:] for race in races))[4::5]
    return [race for race in races if race[0].shape[1:] not in held], [r for r in races if r[0].shape[1:] in held]


def regret(races: Sequence[Race], costs: Costs) -> float:
    """How much longer the model's choices take than the best tiles, as a geometric mean. A tie goes badly."""
    ratios = (min(race[::-1], key=lambda sample: sample.predicted(costs)).us / race[0].us for race in races)
    return statistics.geometric_mean(ratios) - 1


def _loss(races: Sequence[Race], costs: Costs, start: Costs) -> float:
    """The regret, made smooth, and the error of the times, without which the units would drift."""
    total = 0.0
    for race in races:
        times = [sample.predicted(costs) for sample in race[:_CONTENDERS]]
        least = min(times)
        odds = [(least / time) ** _SHARPNESS for time in times]
        all_odds = sum(odds)
        for sample, time, chance in zip(race, times, odds, strict=False):
            error = math.log(time / sample.us) ** 2
            total += chance / all_odds * (math.log(sample.us / race[0].us) + error)
    drift = sum(math.log(value / getattr(start, name)) ** 2 for name, value in vars(costs).items())
    return total / len(races) + _PULL * drift


def fit(races: Sequence[Race], start: Costs) -> Costs:
    """Scales one constant at a time, by ever smaller factors, and keeps what helps. The chip's rates stay."""
    costs, loss, names = start, _loss(races, start, start), [name for name in vars(start) if name not in RATES]
    for factor, name in progress([(factor, name) for factor in _FACTORS for name in names], "fitting"):
        for value in (getattr(costs, name) * factor, getattr(costs, name) / factor):
            tried = Costs(**vars(costs) | {name: float(f"{value:.3g}")})
            if (tried_loss := _loss(races, tried, start)) < loss:
                costs, loss = tried, tried_loss
                break
    return costs


def fit_table(dumps: Sequence[Path], output: Path) -> str:
    """Writes a tile table with the new constants, and says how good they are."""
    if output.exists():
        raise ValueError(f"--output is {output}, which exists; it must be a new file")
    # A grouped tile's time is that of its whole MoE layer, which the model does not predict.
    training, held = hold_out([race for dump in dumps for race in read_races(dump) if not race[0].build.is_grouped])
    if not held:
        raise ValueError(
            "the dumps have too few weights; they need 5 or more besides experts, since every fifth is left out"
        )
    (arch, loop), *others = sorted({(race[0].build.target.name, race[0].build.tile.loop) for race in training + held})
    if others:
        raise ValueError(f"the dumps have {loop} on {arch}, and {others[0][1]} on {others[0][0]}; fit one at a time")
    costs = fit(training, start := costs_for(arch, loop))
    constants = {name: value for name, value in vars(costs).items() if name not in RATES}
    save_file(
        output, yaml.safe_dump({"version": VERSION, "arch": arch, "costs": {loop: constants}}, sort_keys=False).encode()
    )
    parts = {"fitted to": training, "left out": held}
    rows = (
        [name, len(races), *(f"{regret(races, each):.2%}" for each in (start, costs))] for name, races in parts.items()
    )
    return table(["time over the best tile's", "shapes", "before", "after"], rows)
