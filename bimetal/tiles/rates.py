"""What a tile table tells the cost model about a chip."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from bimetal.backends.yaml_files import Section, check_keys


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
            check_keys(section, names, required=names)
            return cls(**{name: _rate(name, value) for name, value in section.items()})


def _rate(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < 1e15:  # yaml reads 3e6 as text
            return float(value)
    raise ValueError(f"{name} is {value!r}; it must be a positive number")
