"""A run's results, their JSON file, and the figures that are worked out from them."""

import dataclasses
import datetime
import importlib.metadata
import json
import platform
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import bimetal
from bimetal.backends.files import save_file
from bimetal.tools.bench.settings import Record
from bimetal.tools.timing.rig import Rig

VERSION = 1
_PACKAGES = (
    "cuda-bindings",
    "hip-python",
    "triton",
    "sgl-deep-gemm",
    "deep-gemm",
    "humming-kernels",
    "mslk-cuda",
    "vllm",
    "amd-aiter",
)


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@dataclass
class Results:
    device: dict[str, Any]
    versions: dict[str, str]
    date: str
    peak_tops: float | None
    sections: dict[str, list[Record]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # why a section stopped early

    @classmethod
    def start(cls, rig: Rig, peak_tops: float | None) -> "Results":
        versions = {"bimetal": bimetal.__version__, "python": platform.python_version(), "torch": torch.__version__}
        others = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
        others |= {package: installed_version(package) for package in _PACKAGES}
        device = {"name": rig.name, "target": rig.target.name, "processors": rig.target.processors}
        date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        return cls(device, {name: str(each) for name, each in (versions | others).items() if each}, date, peak_tops)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not JSON ({error}); it must be a file that bimetal bench wrote") from None
        if (found := document.pop("version", None) if isinstance(document, dict) else None) != VERSION:
            raise ValueError(f"{path} has version {found!r}; this release reads results of version {VERSION}")
        try:
            return cls(**document)
        except TypeError as error:
            raise ValueError(f"{path} is not a file that bimetal bench wrote: {error}") from None

    def save(self, path: Path) -> None:
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        save_file(path, json.dumps({"version": VERSION, **fields}).encode() + b"\n")

    @property
    def has_failures(self) -> bool:
        """Of ours. A peer's or a baseline's do not count."""
        return bool(self.failures) or any(row.get("failure") for rows in self.sections.values() for row in rows)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def spaced(records: Iterable[Record]) -> list[Record]:
    """Those that were also timed after a torch kernel, with those times in place of the chained ones."""
    return [record | record["spaced"] for record in records if "spaced" in record]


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
