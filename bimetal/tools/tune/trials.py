"""Times every candidate tile on one shape."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bimetal.backends.targets import Target
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.problem import Options
from bimetal.ops.moe.steps import plan_steps
from bimetal.tiles.config import Shape, TileConfig, Variant
from bimetal.tiles.groups import MoeSize
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.selection import candidate_builds, default_loop, select_tile, useful_splits, with_split
from bimetal.tools.output import progress
from bimetal.tools.timing.contest import ROUNDS, Call, Check, Contest, rest_for
from bimetal.tools.timing.experts import Batch, Experts, random_batch, random_experts
from bimetal.tools.timing.operands import Operand, cold_copies, random_tokens, random_weight, relative_error
from bimetal.tools.timing.rig import Rig

_FINALISTS = 4
_FINALIST_MARGIN = 1.1
_LONG_MULTIPLY_ADDS = 10**11  # from here a few launches time a tile well enough


class Task(NamedTuple):
    """What one row of a table is tuned for."""

    mode: str
    shape: Shape
    schedule: str = "dense"

    @classmethod
    def of(cls, shape: Shape, variant: Variant) -> "Task":
        return cls(variant.listed_as, shape, variant.schedule)


@dataclass(frozen=True)
class Timing:
    tile: TileConfig
    us: float | None
    rounds: int
    failure: str | None


@dataclass(frozen=True)
class Trial:
    task: Task
    timings: list[Timing]
    untuned: Timing
    best: Timing | None  # None if every candidate failed

    @property
    def gain(self) -> float | None:
        """How many percent longer the untuned choice takes than the best."""
        if not (self.best and self.best.us and self.untuned.us):
            return None
        return 100 * (self.untuned.us / self.best.us - 1)


def _builds_to_try(rig: Rig, variant: Variant) -> list[Loop]:
    return list(candidate_builds(variant, rig.target, default_loop(rig.target)))


def _tiles_to_try(rig: Rig, variant: Variant, shape: Shape, bands: Sequence[int]) -> Iterator[TileConfig]:
    for build in _builds_to_try(rig, variant):
        for split_k in useful_splits(build, shape):
            yield (tile := with_split(build, split_k).tile)
            if shape.m > tile.m * shape.batch and split_k == 1:
                yield from (dataclasses.replace(tile, band=band) for band in bands)


def _race(
    rig: Rig,
    contest: Contest,
    shape: Shape,
    variant: Variant,
    bands: Sequence[int],
    bind: Callable[[TileConfig], Call],
    check: Check,
) -> Trial:
    untuned = select_tile(shape, variant, rig.target).build.tile
    tiles = {str(tile): tile for tile in (untuned, *_tiles_to_try(rig, variant, shape, bands))}
    for name, tile in tiles.items():
        contest.enter(name, bind(tile), check)

    # One round for all, then the full method for those that could win. Their first round, a lucky one, is dropped.
    times = contest.run(1, rest := rest_for(shape.m) / 4)
    leaders = sorted(times, key=times.__getitem__)[:_FINALISTS]
    close = [name for name in leaders if times[name] <= _FINALIST_MARGIN * times[leaders[0]]]
    finalists = [name for name in times if name in (str(untuned), *close)]
    for name in finalists:
        contest.samples[name].clear()
    times = contest.run(ROUNDS, rest, finalists)
    timings = {
        name: Timing(tile, times.get(name), len(contest.samples.get(name, ())), contest.failed.get(name))
        for name, tile in tiles.items()
    }
    best = timings[min(finalists, key=times.__getitem__)] if finalists else None
    return Trial(Task.of(shape, variant), list(timings.values()), timings[str(untuned)], best)


def _try_shape(
    rig: Rig, mode: str, m: int, weight: Operand, copies: list[Tensor], bands: Sequence[int], spaced: bool
) -> Trial:
    shape = Shape(m, *weight.q.shape)
    a = random_tokens(rig, mode, m, shape.k)
    check = functools.partial(relative_error, expected=a.real @ weight.real.t())
    out = torch.empty(m, shape.n, dtype=torch.bfloat16, device=rig.device)

    def bind(tile: TileConfig) -> Call:
        out.fill_(torch.nan)  # or a tile that wrote nothing would pass on the result of the one before
        return lambda i: gemm(
            a.q, copies[i], a.scale, weight.scale, out=out, fast_accum=mode == "fp8_fast", config=tile
        )

    contest = Contest(rig, len(copies), 4 if m * shape.n * shape.k >= _LONG_MULTIPLY_ADDS else None, spaced)
    return _race(rig, contest, shape, rig.variant(mode), bands, bind, check)


def run_trials(
    rig: Rig, todo: dict[tuple[str, int, int], list[int]], bands: Sequence[int], spaced: bool
) -> Iterator[Trial]:
    """`todo` has the token counts for each mode, N and K."""
    modes, held = dict.fromkeys(mode for mode, _, _ in todo), None
    rig.compile_ahead(build.kernel for mode in modes for build in _builds_to_try(rig, rig.variant(mode)))
    for key, m in progress([(key, m) for key, tokens in todo.items() for m in tokens], "tuning"):
        if key != held:
            held, weight = key, random_weight(rig, *key)
            copies = cold_copies(weight.q)
        yield _try_shape(rig, key[0], m, weight, copies, bands, spaced)


def _bind_layer(experts: Experts, batch: Batch, mode: str, which: int, tile: TileConfig) -> Call:
    options = Options(batch.x.dtype, "silu", mode == "fp8_fast")
    tiles = [tile if index == which else None for index in range(2)]
    plan = functools.cache(lambda: plan_steps(batch.layer(experts, 0), options, tiles=tiles))
    return lambda i: plan()(batch.layer(experts, i))


def run_moe_trials(
    rig: Rig, mode: str, size: MoeSize, tokens: Sequence[int], bands: Sequence[int], is_done: Callable[[Task], bool]
) -> Iterator[Trial]:
    """The whole layer is timed, with each tile for one of its GEMMs and the selected one for the other."""
    gemms = [(count, *each) for count in tokens for each in enumerate(size.gemms(count, rig.variant(mode)))]
    if not (todo := [(count, which, gemm) for count, which, gemm in gemms if not is_done(Task.of(*gemm))]):
        return
    rig.compile_ahead(build.kernel for *_, (_, variant) in gemms[:2] for build in _builds_to_try(rig, variant))
    experts = random_experts(rig, mode.removesuffix("_fast"), size)
    for count, which, (shape, variant) in progress(todo, "tuning"):
        batch = random_batch(rig, experts, count)
        bind = functools.partial(_bind_layer, experts, batch, mode, which)
        yield _race(rig, Contest(rig, len(batch.ids), launches=1), shape, variant, bands, bind, batch.check)


def dump(path: Path, target: Target, trial: Trial, spaced: bool) -> None:
    """Appends a JSON line for each timing, which fit.py reads."""
    task = trial.task
    context = {"arch": target.name, "processors": target.processors, "mode": task.mode, "spaced": spaced}
    context |= {"schedule": task.schedule, **task.shape._asdict()}
    with path.open("a", encoding="utf-8") as file:
        for timing in trial.timings:
            row = context | dataclasses.asdict(timing) | {"untuned": timing is trial.untuned}
            print(json.dumps(row), file=file)
