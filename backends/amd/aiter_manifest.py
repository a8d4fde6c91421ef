"""The manifest of AITER's prebuilt GEMMs: configs/aiter.yaml, or the file that BIMETAL_AITER_MANIFEST names."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from ..jit.sources import PACKAGE_ROOT
from ..kernel_args import SCALAR_TYPES, Field, KernelArgs, dtype_name, pack_layout
from ..targets import AMD_TARGETS
from ..yaml_files import Section, check_keys, read_yaml, sections, whole_number

VERSION = 1
SHIPPED = PACKAGE_ROOT / "configs" / "aiter.yaml"
# A scale's dimensions in memory, outermost first. "k" counts groups of 128, and so does "n" beside it.
_SCALE_ORDERS = {"a_scale_order": ("m", "km"), "b_scale_order": ("n", "nk", "kn")}
_POINTERS = ("c", "a", "b", "a_scale", "b_scale", "bias")
_INTEGERS = ("m", "n", "k", "lda", "ldb", "ldc", "ks", "scale_m", "scale_n", "scale_k")
_REQUIRED_ARGUMENTS = ("c", "a", "b", "a_scale", "b_scale", "m", "n", "k")
_UNUSED = {"unused_pointer": "pointer", "unused_u32": "u32"}
_ARGUMENT_TYPES = dict.fromkeys(_POINTERS, "pointer") | dict.fromkeys(_INTEGERS, "u32") | _UNUSED
_DTYPES = {
    "dtype": (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    "out_dtype": (torch.bfloat16, torch.float16),
}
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
    slices: tuple[int, ...]  # least, most
    least_slice_k: int
    reads_whole_tile_scales: bool
    max_row_bytes: int
    max_tensor_bytes: int
    dtype: torch.dtype = torch.int8
    out_dtype: torch.dtype = torch.bfloat16
    a_scale_order: str = "m"
    b_scale_order: str = "n"
    ks: str = "count"
    short_last_slice: bool = False
    reads_past_a: int = 0
    zeroing_store: int | None = None

    def new_args(self, **integers: int) -> KernelArgs:
        """With those of the integers that it takes."""
        fields = [
            Field(f"{name}_{index}" if name in _UNUSED else name, SCALAR_TYPES[_ARGUMENT_TYPES[name]], self.slot_bytes)
            for index, name in enumerate(self.arguments)
        ]
        taken = {name: value for name, value in integers.items() if name in self.arguments}
        return pack_layout("AiterArgs", fields)(**taken)


def _number(name: str, value: Any, most: int = _MAX_U32) -> int:
    if type(number := whole_number(value)) is not int or not 1 <= number <= most:
        raise ValueError(f"{name} has {value!r}; it takes integers from 1 to {most}")
    return number


def _integer(section: Section, key: str, most: int = _MAX_U32) -> int:
    return _number(key, section[key], most)


def _integers(section: Section, key: str, count: int) -> tuple[int, ...]:
    if not isinstance(section[key], list) or len(section[key]) != count:
        raise ValueError(f"{key} is {section[key]!r}; it must be a list of {count} integers")
    return tuple(_number(key, value) for value in section[key])


def _text(section: Section, key: str, pattern: str, needed: str) -> str:
    if not isinstance(text := section[key], str) or not re.fullmatch(pattern, text):
        raise ValueError(f"{key} is {text!r}; it must be {needed}")
    return text


def _choice(section: Section, key: str, choices: Collection[str]) -> str:
    return _text(section, key, "|".join(choices), " or ".join(choices))


def _dtype(section: Section, key: str) -> torch.dtype:
    named = {dtype_name(dtype): dtype for dtype in _DTYPES[key]}
    return named[_choice(section, key, named)]


def _flag(section: Section, key: str) -> bool:
    if type(flag := section[key]) is not bool:
        raise ValueError(f"{key} is {flag!r}; it must be true or false")
    return flag


def _file(section: Section, key: str) -> str:
    needed = "a path below the architecture's folder"
    if (path := PureWindowsPath(str(section[key]))).anchor or ".." in path.parts:  # it knows both kinds of slash
        raise ValueError(f"{key} is {section[key]!r}; it must be {needed}")
    return _text(section, key, r".+", needed)


def _arguments(section: Section, key: str) -> tuple[str, ...]:
    names = tuple(map(str, section[key])) if isinstance(section[key], list) else ()
    used = [name for name in names if name not in _UNUSED]
    if len(used) != len(set(used)) or not set(_REQUIRED_ARGUMENTS) <= set(used) <= set(_ARGUMENT_TYPES):
        optional = [name for name in _ARGUMENT_TYPES if name not in _REQUIRED_ARGUMENTS]
        raise ValueError(
            f"{key} is {section[key]!r}; it must list {', '.join(_REQUIRED_ARGUMENTS)} once each, in the kernel's "
            f"order, and may have {', '.join(optional)}"
        )
    return names


_READERS: dict[str, Callable[[Section, str], Any]] = {
    "file": _file,
    "sha256": lambda section, key: _text(section, key, r"[0-9a-fA-F]{64}", "64 hexadecimal digits").lower(),
    "arch": partial(_choice, choices=AMD_TARGETS),
    "symbol": partial(_text, pattern=r"\S+", needed="the kernel's name"),
    "threads": partial(_integer, most=1024),
    "arguments": _arguments,
    "slot_bytes": partial(_integer, most=64),
    "tile": partial(_integers, count=3),
    "ks": partial(_choice, choices=("log2", "count")),
    **dict.fromkeys(("weight_layout", "slices"), partial(_integers, count=2)),
    **dict.fromkeys(("least_slice_k", "max_row_bytes", "max_tensor_bytes"), _integer),
    **dict.fromkeys(("reads_past_a", "zeroing_store"), _integer),
    **dict.fromkeys(("reads_whole_tile_scales", "short_last_slice"), _flag),
    **dict.fromkeys(_DTYPES, _dtype),
    **{key: partial(_choice, choices=orders) for key, orders in _SCALE_ORDERS.items()},
}


def _parse(section: Section) -> AiterGemm:
    required = [field.name for field in dataclasses.fields(AiterGemm) if field.default is dataclasses.MISSING]
    check_keys(section, _READERS, required)
    # null takes back an optional field that `<<` brought.
    given = [key for key in section if key in required or section[key] is not None]
    gemm = AiterGemm(**{key: _READERS[key](section, key) for key in given})
    if gemm.slices[1] > 1 and "ks" not in gemm.arguments:
        raise ValueError(f"slices is {list(gemm.slices)}; it must be [1, 1], since arguments has no ks")
    return gemm


@lru_cache(maxsize=4)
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
