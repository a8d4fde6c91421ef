"""Tile tables: the yaml files in configs/, and those that BIMETAL_CONFIGS lays over them."""

import fnmatch
import functools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bimetal.backends.errors import BackendError
from bimetal.backends.jit.sources import PACKAGE_ROOT
from bimetal.backends.targets import AMD_RELATIVES, Target, find_target
from bimetal.backends.yaml_files import FileError, Section, check_keys, read_yaml, sections, whole_number
from bimetal.tiles.config import MODES, QUANTIZING, SCHEDULES, Shape, TileConfig, Variant
from bimetal.tiles.costs import RATES, Costs, read_constants, read_section
from bimetal.tiles.loops import LOOPS, build_loop

VERSION = 1
SHIPPED = PACKAGE_ROOT / "configs"
_UNBOUNDED = 2**63
_CONDITIONS = ("m", "n", "k", "batch", "processors")


@dataclass(frozen=True)
class Candidate:
    """A tile that the cost model may choose."""

    tile: TileConfig
    modes: tuple[str, ...]
    schedule: str
    place: str


@dataclass(frozen=True)
class Row(Candidate):
    """A tile that some shapes get whatever the cost model says."""

    ranges: tuple[range, ...]  # one for each of _CONDITIONS

    def covers(self, shape: Shape, target: Target) -> bool:
        return all(value in allowed for value, allowed in zip((*shape, target.processors), self.ranges, strict=True))


@dataclass(frozen=True)
class Table:
    path: Path
    architectures: tuple[str, ...]  # names, or patterns with a *
    rates: dict[str, float]
    costs: dict[str, Section]  # by loop
    candidates: tuple[Candidate, ...]
    rows: tuple[Row, ...]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _modes(section: Section) -> tuple[str, ...]:
    modes, known = tuple(_as_list(section.get("dtype", list(MODES)))), (*MODES, QUANTIZING)
    if not modes or any(mode not in known for mode in modes):
        raise ValueError(f"dtype is {section['dtype']!r}; it must be one, or a list, of {', '.join(known)}")
    return modes


def _range(section: Section, key: str) -> range:
    bounds = [whole_number(bound) for bound in _as_list(section.get(key, [0, None]))]
    if len(bounds) in (1, 2):
        least, most = bounds[0], _UNBOUNDED if bounds[-1] is None else bounds[-1]
        if type(least) is int and type(most) is int and 0 <= least <= most:
            return range(least, most + 1)
    raise ValueError(f"{key} is {section[key]!r}; it must be a number, [least, most] or [least, null]")


def _architecture(name: Any) -> str:
    if isinstance(name, str) and re.fullmatch(r"(sm_|gfx)\w*\*", name):
        return name
    try:
        return find_target(str(name)).name
    except BackendError as error:
        raise ValueError(str(error)) from None


def _candidate(section: Section, architectures: tuple[str, ...]) -> Candidate:
    """A tile must fit every chip that its file names outright. Under a pattern it is skipped where it does not."""
    modes = _modes(section)
    if (schedule := section.get("schedule", "dense")) not in SCHEDULES:
        raise ValueError(f"schedule is {schedule!r}; it must be one of {', '.join(SCHEDULES)}")
    variants = {mode: replace(Variant.of_mode(mode), grouping=schedule) for mode in modes}
    with (section["tile"] if isinstance(section["tile"], Section) else section).blamed():
        tile = TileConfig.parse(section["tile"])
        for target in (find_target(name) for name in architectures if "*" not in name):
            faults = {mode: build_loop(tile, variant, target).fault for mode, variant in variants.items()}
            if (any if "dtype" in section else all)(faults.values()):
                mode = next(mode for mode in modes if faults[mode])
                raise ValueError(f"this tile cannot run {mode} on {target.name}: {faults[mode]}")
    return Candidate(tile, modes, schedule, section.place)


def read_table(path: Path) -> Table:
    document = read_yaml(path, VERSION)
    with document.blamed():
        check_keys(document, ("version", "arch", "rates", "costs", "candidates", "rows"), ("arch",))
        architectures = tuple(map(_architecture, _as_list(document["arch"])))
        if not architectures:
            raise ValueError("arch is []; it must name an architecture")
        rates = read_constants(read_section(document, "rates"), RATES, RATES) if "rates" in document else {}
        by_loop = read_section(document, "costs") if "costs" in document else Section()
        check_keys(by_loop, LOOPS)
        costs = {loop: read_section(by_loop, loop) for loop in by_loop}
    candidates = []
    for section in sections(document, "candidates"):
        with section.blamed():
            check_keys(section, ("dtype", "schedule", "tile"), ("tile",))
            candidates.append(_candidate(section, architectures))
    rows: dict[object, Row] = {}
    for section in sections(document, "rows"):
        with section.blamed():
            check_keys(section, ("dtype", "schedule", *_CONDITIONS, "tile"), ("tile",))
            candidate = _candidate(section, architectures)
            row = Row(**vars(candidate), ranges=tuple(_range(section, key) for key in _CONDITIONS))
            if (first := rows.setdefault((frozenset(row.modes), row.schedule, row.ranges), row)).tile != row.tile:
                raise ValueError(f"this row has the conditions of the one at {first.place}, but another tile")
    return Table(path, architectures, rates, costs, tuple(candidates), tuple(rows.values()))


def _overlay_paths() -> list[Path]:
    paths = []
    for entry in filter(None, os.environ.get("BIMETAL_CONFIGS", "").split(os.pathsep)):
        path = Path(entry).expanduser()
        if not path.exists():
            raise FileError(f"BIMETAL_CONFIGS names {path}, which does not exist")
        # Editors and macOS leave hidden files, with the same suffix, beside the real ones.
        paths += sorted([*path.glob("[!.]*.yaml"), *path.glob("[!.]*.yml")]) if path.is_dir() else [path]
    return paths


@functools.cache
def tables_for(target_name: str) -> tuple[Table, ...]:
    """In order of precedence: the user's, then the chip's own, its vendor's, and every chip's."""
    own = SHIPPED / f"{AMD_RELATIVES[target_name][0] if target_name in AMD_RELATIVES else target_name}.yaml"
    shipped = [own] * own.exists() + [SHIPPED / "nvidia.yaml"] * target_name.startswith("sm_")
    tables = map(read_table, [*_overlay_paths(), *shipped, SHIPPED / "mma.yaml"])
    return tuple(table for table in tables if any(fnmatch.fnmatch(target_name, name) for name in table.architectures))


@functools.cache
def costs_for(target_name: str, loop: str) -> Costs:
    """Each constant from the first table that has it. A table's rates are for its candidates' loops, or for all."""
    tables, constants = tables_for(target_name), {}
    shipped = next(table.costs[loop] for table in reversed(tables) if loop in table.costs)
    for table in reversed(tables):
        if not table.candidates or any(entry.tile.loop == loop for entry in table.candidates):
            constants.update(table.rates)
        if loop in table.costs:
            constants.update(read_constants(table.costs[loop], [*RATES, *shipped]))
    return Costs(**constants)
