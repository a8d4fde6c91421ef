"""A run's results, and their JSON file."""

import dataclasses
import datetime
import importlib.metadata
import json
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import bimetal
from bimetal.backends.files import save_file
from bimetal.tools.bench.settings import Record
from bimetal.tools.timing.rig import Rig

VERSION = 1
_PACKAGES = ("cuda-bindings", "hip-python", "triton", "sgl-deep-gemm", "deep-gemm", "humming-kernels")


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
        versions = {
            "bimetal": bimetal.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "CUDA": torch.version.cuda,
            "ROCm": torch.version.hip,
            **{package: installed_version(package) for package in _PACKAGES},
        }
        device = {"name": rig.name, "target": rig.target.name, "processors": rig.target.processors}
        date = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        return cls(device, {name: version for name, version in versions.items() if version}, date, peak_tops)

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
