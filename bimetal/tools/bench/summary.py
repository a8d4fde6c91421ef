"""The figures that are worked out from the main section's records."""

import statistics
from collections.abc import Iterable

from bimetal.tools.bench.settings import Record


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def best_peer_us(record: Record) -> float | None:
    times: Iterable[float] = record["peer_us"].values()
    return min(times, default=None)


def speed_over(record: Record, peer: str | None = None) -> float | None:
    """Our speed over one peer's, or else over the best one's."""
    return ratio(record["peer_us"].get(peer) if peer else best_peer_us(record), record["us"])


def _operations(record: Record) -> float:
    return float(2 * record["m"] * record["n"] * record["k"])


def tops(record: Record, us: float | None) -> float | None:
    return ratio(_operations(record) / 1e6, us)


def limit_us(record: Record, peak_tops: float | None) -> float | None:
    """The longer of the arithmetic at the chip's peak rate and one read of the weight."""
    if not peak_tops or not record["read_us"]:
        return None
    return max(_operations(record) / peak_tops / 1e6, float(record["read_us"]))
