"""The tiles that one weight can get, over every number of tokens."""

from bimetal.backends.targets import Target
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.selection import _shortlist, _usable, default_loop
from bimetal.tiles.tables import tables_for


def reachable_builds(n: int, k: int, batch: int, variant: Variant, target: Target) -> list[Loop]:
    """All that `select_tile` can give without a config, but for their splits of K, which share a kernel."""
    rows = [row for table in tables_for(target.name) for row in table.rows]
    rows = [row for row in rows if row.covers(Shape(row.ranges[0].start, n, k, batch), target)]
    tuned = [build for _, build in _usable(rows, variant, target)]
    return [*tuned, *_shortlist(n, k, batch, variant, target, default_loop(target))]
