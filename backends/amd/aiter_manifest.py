"""The manifest of AITER's prebuilt GEMMs: configs/aiter.yaml, or the file that BIMETAL_AITER_MANIFEST names."""

import dataclasses
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ..jit.sources import PACKAGE_ROOT
from ..kernel_args import SCALAR_TYPES, Field, KernelArgs, pack_layout
from ..targets import AMD_TARGETS
from ..yaml_files import Section, check_keys, read_yaml, sections, whole_number

VERSION = 1
SHIPPED = PACKAGE_ROOT / "configs" / "aiter.yaml"
POINTERS = ("c", "a", "b", "a_scale", "b_scale", "bias")
_INTEGERS = ("m", "n", "k", "lda", "ldb", "ldc", "ks")
_MAX_U32 = 2**32 - 1


@dataclass(frozen=True)
class AiterGemm:
    """One code object. docs/aiter.md explains the fields."""

    file: str
    sha256: str
    arch: str
    symbol: str
    threads: int
    arguments: tuple[str, ...]
    slot_bytes: int
    tile: tuple[int, ...]  # M, N, K
    weight_layout: tuple[int, ...]
    ks: str
    slices: tuple[int, ...]  # least, most
    least_slice_k: int
    reads_whole_tile_scales: bool
    max_row_bytes: int
    max_tensor_bytes: int
    zeroing_store: int | None = None

    def new_args(self) -> KernelArgs:
        types = {name: SCALAR_TYPES["pointer" if name in POINTERS else "u32"] for name in self.arguments}
        return pack_layout("AiterArgs", [Field(name, ctype, self.slot_bytes) for name, ctype in types.items()])()


def _integer(name: str, value: Any, least: int = 1, most: int = _MAX_U32) -> int:
    if type(number := whole_number(value)) is not int or not least <= number <= most:
        raise ValueError(f"{name} has {value!r}; it takes integers from {least} to {most}")
    return number


def _integers(section: Section, key: str, count: int) -> tuple[int, ...]:
    if not isinstance(section[key], list) or len(section[key]) != count:
        raise ValueError(f"{key} is {section[key]!r}; it must be a list of {count} integers")
    return tuple(_integer(key, value) for value in section[key])


def _text(section: Section, key: str, pattern: str, needed: str) -> str:
    if not isinstance(text := section[key], str) or not re.fullmatch(pattern, text):
        raise ValueError(f"{key} is {text!r}; it must be {needed}")
    return text


def _parse(section: Section) -> AiterGemm:
    known = [field.name for field in dataclasses.fields(AiterGemm)]
    check_keys(section, known, [name for name in known if name != "zeroing_store"])
    arguments, names = section["arguments"], (*POINTERS, *_INTEGERS)
    if not isinstance(arguments, list) or sorted(map(str, arguments)) != sorted(names):
        raise ValueError(f"arguments is {arguments!r}; it must list {', '.join(names)}, in the kernel's order")
    if type(reads_whole := section["reads_whole_tile_scales"]) is not bool:
        raise ValueError(f"reads_whole_tile_scales is {reads_whole!r}; it must be true or false")
    if (file := PureWindowsPath(str(section["file"]))).anchor or ".." in file.parts:  # it knows both kinds of slash
        raise ValueError(f"file is {section['file']!r}; it must be a path below the architecture's folder")
    store = section.get("zeroing_store")
    return AiterGemm(
        file=_text(section, "file", r".+", "a path below the architecture's folder"),
        sha256=_text(section, "sha256", r"[0-9a-fA-F]{64}", "64 hexadecimal digits").lower(),
        arch=_text(section, "arch", "|".join(AMD_TARGETS), f"one of {', '.join(AMD_TARGETS)}"),
        symbol=_text(section, "symbol", r"\S+", "the kernel's name"),
        threads=_integer("threads", section["threads"], most=1024),
        arguments=tuple(arguments),
        slot_bytes=_integer("slot_bytes", section["slot_bytes"], most=64),
        tile=_integers(section, "tile", 3),
        weight_layout=_integers(section, "weight_layout", 2),
        ks=_text(section, "ks", "log2|count", "log2 or count"),
        slices=_integers(section, "slices", 2),
        least_slice_k=_integer("least_slice_k", section["least_slice_k"]),
        reads_whole_tile_scales=reads_whole,
        max_row_bytes=_integer("max_row_bytes", section["max_row_bytes"]),
        max_tensor_bytes=_integer("max_tensor_bytes", section["max_tensor_bytes"]),
        zeroing_store=None if store is None else _integer("zeroing_store", store),
    )


@functools.lru_cache(maxsize=4)
def _read(path: Path, _modified: int | None) -> tuple[AiterGemm, ...]:
    document = read_yaml(path, VERSION)
    with document.blamed():
        check_keys(document, ("version", "objects"), ("objects",))
    objects = []
    for section in sections(document, "objects"):
        with section.blamed():
            objects.append(_parse(section))
    return tuple(objects)


def listed_objects() -> tuple[AiterGemm, ...]:
    """In order of preference."""
    path = Path(os.environ.get("BIMETAL_AITER_MANIFEST") or SHIPPED).expanduser()
    return _read(path, path.stat().st_mtime_ns if path.exists() else None)
