"""Which tile a problem gets: the first yaml row that covers it, or else the candidate that the cost model prefers."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from bimetal.backends.targets import Target
from bimetal.tiles.config import Shape, TileConfig, Variant
from bimetal.tiles.costs import Costs
from bimetal.tiles.groups import grouped_microseconds, short_enough
from bimetal.tiles.loops import LOOPS, build_loop
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.rounding import ceil_div
from bimetal.tiles.tables import Candidate, costs_for, tables_for

MAX_WORKSPACE_BYTES = 32 << 20

# Each weight gets a shortlist of kernels, those that best cover these token counts, and every count picks among them.
# That bounds what serving one weight compiles, with room for a quantizer, at 12 kernels. The counts lie close, because
# one more row of tiles can start another wave, and then another width wins by far.
_SHORTLIST_LENGTH = 11
_SAMPLE_TOKENS = (
    *(4, 16, 32, 48, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1152, 1280, 1536, 1792, 2048),
    *(2304, 2560, 3072, 3584, 4096, 4608, 5120, 6144, 7168, 8192),
)

_Entry = TypeVar("_Entry", bound=Candidate)


@dataclass(frozen=True)
class Choice:
    build: Loop
    reason: str


def default_loop(target: Target) -> str:
    if (asked := os.environ.get("BIMETAL_LOOP")) and asked not in LOOPS:
        raise ValueError(f"BIMETAL_LOOP is {asked!r}; it must be one of {', '.join(LOOPS)}")
    usable = [name for name, loop in LOOPS.items() if loop.runs_on(target)]
    return asked if asked in usable else usable[0]


def _usable(entries: Sequence[_Entry], variant: Variant, target: Target) -> Iterator[tuple[_Entry, Loop]]:
    for entry in entries:
        serves = entry.schedule == variant.schedule and variant.listed_as in entry.modes
        if serves and not (build := build_loop(entry.tile, variant, target)).fault:
            yield entry, build


@functools.lru_cache(maxsize=256)
def candidate_builds(variant: Variant, target: Target, loop: str) -> dict[Loop, str]:
    """What the cost model chooses from, and where each is listed."""
    listed = [entry for table in tables_for(target.name) for entry in table.candidates if entry.tile.loop == loop]
    return {build: entry.place for entry, build in _usable(listed, variant, target)}


def listed_builds(variant: Variant, target: Target) -> list[Loop]:
    """One for each kernel that a table can select, on any loop."""
    entries = [entry for table in tables_for(target.name) for entry in (*table.candidates, *table.rows)]
    tiles = dict.fromkeys(build.tile.compiled for _, build in _usable(entries, variant, target))
    return [build_loop(tile, variant, target) for tile in tiles]


def most_slices(build: Loop, shape: Shape) -> int:
    """No slice of K may be empty, and the partial sums must fit the workspace."""
    most = min(build.max_split_k, ceil_div(shape.k, build.tile.k))
    if each := build.slice_workspace_bytes(shape):
        most = min(most, MAX_WORKSPACE_BYTES // each)
    return max(most, 1)


def useful_splits(build: Loop, shape: Shape) -> range:
    """Splitting K helps only while processors are idle."""
    room = 2 * build.target.processors // build.count_tiles(shape)
    return range(1, max(1, min(most_slices(build, shape), room)) + 1)


def with_split(build: Loop, split_k: int) -> Loop:
    return dataclasses.replace(build, tile=dataclasses.replace(build.tile, split_k=split_k))


def predicted_microseconds(build: Loop, shape: Shape, split_k: int, costs: Costs) -> float:
    return (grouped_microseconds if build.is_grouped else type(build).microseconds)(build, shape, split_k, costs)


def _fastest(builds: Sequence[Loop], shape: Shape, costs: Costs) -> tuple[float, Loop, int]:
    def splits(build: Loop) -> range:
        useful = useful_splits(build, shape)
        return useful[build.least_split_k(shape) - 1 :] or useful[-1:]

    options = ((predicted_microseconds(build, shape, k, costs), build, k) for build in builds for k in splits(build))
    return min(options, key=lambda option: option[0])


@functools.lru_cache(maxsize=1024)
def _shortlist(n: int, k: int, batch: int, variant: Variant, target: Target, loop: str) -> tuple[Loop, ...]:
    builds, costs = list(candidate_builds(variant, target, loop)), costs_for(target.name, loop)
    if len(builds) <= _SHORTLIST_LENGTH or variant.schedule == "grouped":  # the sampled counts are of dense GEMMs
        return tuple(builds)
    shapes = [Shape(m, n, k, batch) for m in _SAMPLE_TOKENS]
    times = {build: [_fastest([build], shape, costs)[0] for shape in shapes] for build in builds}
    best = list(map(min, zip(*times.values(), strict=True)))
    # Squared, so that several small losses are preferred to a large one.
    regrets = {build: [math.log(time / best[i]) ** 2 for i, time in enumerate(times[build])] for build in builds}
    # Drop what would be missed least: first those that never win, and then, among those, the furthest from winning.
    ranked = sorted(builds, key=lambda build: min(regrets[build]), reverse=True)
    while len(ranked) > _SHORTLIST_LENGTH:
        losses = dict.fromkeys(ranked, 0.0)
        for index in range(len(shapes)):
            winner, runner_up, *_ = sorted(ranked, key=lambda build: regrets[build][index])
            losses[winner] += regrets[runner_up][index] - regrets[winner][index]
        ranked.remove(min(losses, key=losses.__getitem__))
    return tuple(ranked)


def select_tile(shape: Shape, variant: Variant, target: Target, config: TileConfig | None = None) -> Choice:
    def fitted(build: Loop, reason: str) -> Choice:
        return Choice(with_split(build, min(build.tile.split_k, most_slices(build, shape))), reason)

    if config is not None:
        if fault := (build := build_loop(config, variant, target)).fault:
            raise ValueError(f"config is {config}, which cannot run {variant.mode} on {target.name}: {fault}")
        return fitted(build, "the config argument")

    loop = default_loop(target)
    rows = [row for table in tables_for(target.name) for row in table.rows if row.covers(shape, target)]
    for row, build in _usable(rows, variant, target):
        if build.tile.loop == loop or not os.environ.get("BIMETAL_LOOP"):
            return fitted(build, f"the row at {row.place}")

    shortlist = _shortlist(shape.n, shape.k, shape.batch, variant, target, loop)
    if variant.schedule == "grouped":
        shortlist = short_enough(shortlist, shape)
    microseconds, build, split_k = _fastest(shortlist, shape, costs_for(target.name, loop))
    place = candidate_builds(variant, target, loop)[build]
    reason = f"the cost model, which expects {microseconds:.1f} us on {target.processors} processors from {place}"
    return Choice(with_split(build, split_k), reason)


def reachable_builds(n: int, k: int, batch: int, variant: Variant, target: Target) -> list[Loop]:
    """All that `select_tile` can give one weight without a config, but for their splits of K, which share a kernel."""
    rows = [row for table in tables_for(target.name) for row in table.rows]
    rows = [row for row in rows if row.covers(Shape(row.ranges[0].start, n, k, batch), target)]
    tuned = [build for _, build in _usable(rows, variant, target)]
    return [*tuned, *_shortlist(n, k, batch, variant, target, default_loop(target))]


def forget_tables() -> None:
    for cached in (tables_for, costs_for, candidate_builds, _shortlist):
        cached.cache_clear()
