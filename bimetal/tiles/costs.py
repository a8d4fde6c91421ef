"""What the cost models share. Their constants are in the tile tables, under `rates` and `costs`."""

import contextlib
from collections.abc import Collection
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from bimetal.backends.yaml_files import Section, check_keys

RATES = ("multiply_adds", "load_bytes", "memory_bytes")


class Costs(SimpleNamespace):
    """One loop's constants on one chip, by name."""

    if TYPE_CHECKING:

        def __getattribute__(self, name: str) -> float: ...


def overlapped(sharpness: float, *times: float) -> float:
    """The longest, and a little more when another comes close to it."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def read_section(parent: Section, key: str) -> Section:
    if not isinstance(section := parent[key], Section):
        raise ValueError(f"{key} is {section!r}; it must be a mapping")
    return section


def read_constants(section: Section, known: Collection[str], required: Collection[str] = ()) -> dict[str, float]:
    with section.blamed():
        check_keys(section, known, required)
        return {name: _constant(name, value) for name, value in section.items()}


def _constant(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < 1e15:  # yaml reads 3e6 as text
            return float(value)
    raise ValueError(f"{name} is {value!r}; it must be a positive number")
