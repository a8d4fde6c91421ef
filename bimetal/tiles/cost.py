"""The cost model: about how many microseconds a build takes on a shape. Only the order of its answers matters."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from bimetal.backends.yaml_files import Section, check_keys
from bimetal.tiles.build import Build
from bimetal.tiles.config import Shape


@dataclass(frozen=True)
class Rates:
    """A chip's speeds, per microsecond and, but for `memory_bytes`, per processor."""

    multiply_adds: float
    load_bytes: float
    memory_bytes: float

    @classmethod
    def parse(cls, section: Any) -> "Rates":
        if not isinstance(section, Section):
            raise ValueError(f"rates is {section!r}; it must be a mapping")
        with section.blamed():
            names = [field.name for field in dataclasses.fields(cls)]
            check_keys(section, names, names)
            for name, rate in section.items():
                if type(rate) not in (int, float) or not 0 < rate < 1e15:
                    raise ValueError(f"{name} is {rate!r}; it must be a positive number")
        return cls(**section)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def count_tiles(build: Build, shape: Shape) -> int:
    """With those that only complete a cluster."""
    tile = build.tile
    clusters = ceil_div(shape.m, tile.m * tile.cluster_m) * ceil_div(shape.n, tile.n * tile.cluster_n)
    return shape.batch * clusters * tile.multicast


def estimate(build: Build, shape: Shape, split_k: int, rates: Rates) -> float:
    tile = build.tile
    waves = ceil_div(count_tiles(build, shape) * split_k, build.target.processors)
    k = ceil_div(ceil_div(shape.k, tile.k), split_k) * tile.k
    multiply = build.computed_m * tile.n * k / rates.multiply_adds
    load = (min(tile.m, shape.m) + tile.n) * k / rates.load_bytes
    exchange = (split_k > 1) * (1 + 8 * min(tile.m, shape.m) * tile.n / rates.load_bytes)
    memory = shape.batch * (shape.m + shape.n) * shape.k / rates.memory_bytes
    return max(waves * (max(multiply, load) + 0.1 * min(multiply, load) + 0.5), memory) + waves * exchange
