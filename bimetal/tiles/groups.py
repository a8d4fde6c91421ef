"""The GEMMs of a MoE layer, and what the cost model expects of groups whose sizes only the device will know."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from bimetal.formats import GROUP
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.costs import Costs
from bimetal.tiles.loops.loop import Loop

_QUARTERS = [statistics.NormalDist().inv_cdf(eighths / 8) for eighths in (1, 3, 5, 7)]  # the middle of each


class MoeSize(NamedTuple):
    experts: int
    top: int
    width: int  # H
    inner: int  # I

    def __str__(self) -> str:
        return "x".join(map(str, self))

    def can_have(self, variant: Variant) -> bool:
        return variant.summation != "block" or self.inner % GROUP == 0

    def gemms(self, tokens: int, variant: Variant) -> list[tuple[Shape, Variant]]:
        """Those that `moe` launches, for weights of this variant and measured scales."""
        if not self.can_have(variant):
            raise ValueError(f"I is {self.inner}; with block scales it must be a multiple of {GROUP}")
        up = dataclasses.replace(
            variant, gating="quantized" if variant.summation == "block" else "gated", grouping="gathered"
        )
        rows, down = tokens * self.top, dataclasses.replace(variant, grouping="grouped")
        return [
            (Shape(rows, 2 * self.inner, self.width, self.experts), up),
            (Shape(rows, self.width, self.inner, self.experts), down),
        ]


def expected_groups(shape: Shape) -> tuple[int, float]:
    """How many groups have any rows, if each row picks one at random, and how many rows those have."""
    groups = round(shape.batch * (1 - (1 - 1 / shape.batch) ** shape.m))
    return groups, shape.m / groups


def _even_batches(shape: Shape) -> list[Shape]:
    """Over the spread of the groups' sizes, smallest first: half of them outgrow a tile of just the mean height."""
    groups, rows = expected_groups(shape)
    spread = math.sqrt((rows - 1) * (1 - 1 / groups))
    return [Shape(max(round(rows + spread * quarter), 1), shape.n, shape.k, groups) for quarter in _QUARTERS]


def short_enough(builds: Sequence[Loop], shape: Shape) -> tuple[Loop, ...]:
    """A grouped tile loads its whole height, of which the cost model counts only the group's own rows."""
    height = max(4 * _even_batches(shape)[-1].m - 1, min(build.tile.m for build in builds))
    return tuple(build for build in builds if build.tile.m <= height)


def grouped_microseconds(build: Loop, shape: Shape, split_k: int, costs: Costs) -> float:
    return statistics.fmean(build.microseconds(batch, split_k, costs) for batch in _even_batches(shape))
