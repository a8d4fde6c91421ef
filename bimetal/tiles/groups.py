"""What the cost model expects of groups whose sizes only the device will know."""

import dataclasses
import functools
import math
import statistics

from bimetal.tiles.config import Shape
from bimetal.tiles.costs import Costs
from bimetal.tiles.loops.loop import Loop

_QUARTERS = [statistics.NormalDist().inv_cdf(eighths / 8) for eighths in (1, 3, 5, 7)]  # the middle of each


def expected_groups(shape: Shape) -> tuple[int, float]:
    """How many groups have any rows, if each row picks one at random, and how many rows those have."""
    groups = round(shape.batch * (1 - (1 - 1 / shape.batch) ** shape.m))
    return groups, shape.m / groups


@functools.cache
def _as_dense(build: Loop) -> Loop:
    return dataclasses.replace(build, variant=dataclasses.replace(build.variant, grouping="dense"))


def grouped_microseconds(build: Loop, shape: Shape, split_k: int, costs: Costs) -> float:
    """As a batch of equal groups, over the spread of their sizes: half outgrow a tile of just the mean height."""
    groups, rows = expected_groups(shape)
    spread = math.sqrt((rows - 1) * (1 - 1 / groups))
    batches = (Shape(max(round(rows + spread * quarter), 1), shape.n, shape.k, groups) for quarter in _QUARTERS)
    return statistics.fmean(_as_dense(build).microseconds(batch, split_k, costs) for batch in batches)
