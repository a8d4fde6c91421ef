"""The cost model: about how many microseconds a build takes on a shape. Only the order of its answers matters.

The constants were fitted to timings of every wgmma candidate on some 400 shapes, on an H100 and an H200. Those for the
mma loop are estimates.
"""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from bimetal.backends.yaml_files import Section, check_keys
from bimetal.tiles.build import GROUP, Build
from bimetal.tiles.config import Shape

_LAUNCH_US = 1.9
_CACHED_SPEEDUP = 2.7  # of tokens, which L2 holds, over weights
_BATCH_US, _BLOCK_SCALE_US = 0.015, 0.0095  # what promotion exposes of each batch, and of each weight scale in it


@dataclass(frozen=True)
class Rates:
    """A chip's speeds, per microsecond and, but for `memory_bytes`, per processor."""

    multiply_adds: float
    load_bytes: float
    memory_bytes: float
    operand_bytes: float = math.inf  # from shared memory to the matrix units

    @classmethod
    def parse(cls, section: Any) -> "Rates":
        if not isinstance(section, Section):
            raise ValueError(f"rates is {section!r}; it must be a mapping")
        with section.blamed():
            names = [field.name for field in dataclasses.fields(cls)]
            check_keys(section, names, required=names[:3])
            return cls(**{name: _rate(name, value) for name, value in section.items()})


def _rate(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < 1e15:  # yaml reads 3e6 as text
            return float(value)
    raise ValueError(f"{name} is {value!r}; it must be a positive number")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_tiles(build: Build, shape: Shape) -> int:
    """With those that only complete a cluster."""
    tile = build.tile
    clusters = ceil_div(shape.m, tile.m * tile.cluster_m) * ceil_div(shape.n, tile.n * tile.cluster_n)
    return shape.batch * clusters * tile.multicast


def _overlapped(power: int, *times: float) -> float:
    """The longest, and a little more when another comes close to it."""
    return float(sum(time**power for time in times) ** (1 / power))


def _usable_processors(build: Build, split_k: int) -> int:
    """A cluster cannot span two groups of SMs, so clusters of more than two leave some over."""
    if not build.is_wgmma or split_k <= 2 or build.blocks_per_processor > 1:
        return build.target.processors
    return max(split_k, build.target.processors - (5 * split_k if split_k % 4 else 12))


def _time_per_k(build: Build, split_k: int, rates: Rates) -> float:
    tile, area = build.tile, build.computed_m * build.tile.n
    multiply = max(area / rates.multiply_adds, area * (1 / 64 + 1 / build.warp_n) / rates.operand_bytes)
    if build.promotes:
        scales = build.warp_n // build.scale_span if build.variant.summation == "block" else 0
        batches = build.computed_m // (16 * tile.warps_m) / GROUP
        multiply += batches * (_BATCH_US / build.partial_sets + scales * _BLOCK_SCALE_US)
    load = (tile.m / tile.cluster_n / _CACHED_SPEEDUP + tile.n / tile.cluster_m) / rates.load_bytes
    if build.is_wgmma and build.blocks_per_processor > 1 and split_k == 1:
        load *= 1.37  # some SMs get two of these blocks while others get none
    # On the mma loop the same warps load and multiply, so the two overlap less.
    return _overlapped(4 if build.is_wgmma else 2, multiply, load)


def estimate(build: Build, shape: Shape, split_k: int, rates: Rates) -> float:
    tile, rows = build.tile, min(build.tile.m, shape.m)
    waves = ceil_div(count_tiles(build, shape) * split_k, _usable_processors(build, split_k))
    k = ceil_div(ceil_div(shape.k, tile.k), split_k) * tile.k
    epilogue = max(rows, 64) * tile.n * (2.75 if tile.store_buffers else 3.7) / rates.load_bytes
    busy = waves * k * _time_per_k(build, split_k, rates) + (waves - 1) * epilogue / tile.teams
    memory = shape.batch * (shape.m + shape.n) * shape.k / rates.memory_bytes

    exchange = 0.0
    if split_k > 1:
        sums = 7 * rows * tile.n / rates.load_bytes
        exchange = 0.27 + 0.34 * split_k + sums * (1 - 1 / split_k) if build.is_wgmma else 1.5 + sums * split_k / 2
        if shape.m > tile.m:
            memory *= 1.46  # tiles that share weights no longer run side by side
    return _LAUNCH_US + _overlapped(3, busy, memory) + epilogue + waves * exchange
