"""Packed kernel arguments. The layouts of our own kernels are declared once, in hip/*/args.h, and read from there."""

import ctypes
import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .jit.sources import source_files


class KernelArgs(ctypes.Structure):
    """A kernel's arguments, as the bytes that the driver copies at launch."""

    __slots__ = ()  # so that a misspelt field is an error

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


class Field(NamedTuple):
    name: str
    type: Any  # a ctypes type
    alignment: int = 1  # where it needs more than its type's own


SCALAR_TYPES: dict[str, Any] = {
    "pointer": ctypes.c_void_p,
    "bool": ctypes.c_bool,
    "i32": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "float": ctypes.c_float,
}


def pack_layout(name: str, fields: Sequence[Field]) -> type[KernelArgs]:
    """Lays fields out as C does. Padding is spelt out because ctypes knows only natural alignment."""
    members: list[tuple[str, Any]] = []
    size = 0

    def pad_to(alignment: int) -> None:
        nonlocal size
        if gap := -size % alignment:
            members.append((f"_padding_{size}", ctypes.c_uint8 * gap))
            size += gap

    for field in fields:
        pad_to(field.alignment)
        pad_to(ctypes.alignment(field.type))
        members.append((field.name, field.type))
        size += ctypes.sizeof(field.type)
    pad_to(max((field.alignment for field in fields), default=1))
    return type(name, (KernelArgs,), {"_fields_": members, "__slots__": ()})


@functools.cache
def _declarations() -> str:
    return re.sub(r"//.*", "", "".join(text for name, text in source_files().items() if name.endswith("args.h")))


@functools.cache
def _enumerators(enum: str) -> list[str] | None:
    match = re.search(rf"enum class {enum} : i32 \{{(.*?)\}}", _declarations(), re.DOTALL)
    return re.findall(r"\w+", match[1]) if match else None


def enumerator(name: str) -> str:
    """`zero_point` is `kZeroPoint` in the source."""
    return "k" + "".join(word.capitalize() for word in name.split("_"))


def enum_value(enum: str, name: str) -> int:
    return (_enumerators(enum) or []).index(enumerator(name))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_code(dtype: torch.dtype) -> int:
    return enum_value("DType", dtype_name(dtype))


def set_indices(field: KernelArgs, tensor: torch.Tensor) -> None:
    field.stride, field.choice_stride, field.is_wide = tensor.stride(0), tensor.stride(-1), tensor.itemsize == 8


def set_divisor(field: KernelArgs, value: int) -> None:
    shift = 31 + (value - 1).bit_length()
    field.value, field.multiplier, field.shift = value, -(-(1 << shift) // value), shift


def _struct(name: str) -> tuple[int, list[Field]]:
    """A struct's declared alignment, and its fields."""
    match = re.search(rf"struct (?:alignas\((\d+)\) )?{name} \{{(.*?)\}}", _declarations(), re.DOTALL)
    if match is None:
        raise LookupError(f"hip/*/args.h declare no struct {name}")
    fields = []
    for type_name, pointer, field, length in re.findall(r"(\w+)(\*?) (\w+)(?:\[(\d+)\])?;", match[2]):
        scalar = SCALAR_TYPES.get("pointer" if pointer else "i32" if _enumerators(type_name) else type_name)
        ctype, alignment = (scalar, 1) if scalar else (layout(type_name), _struct(type_name)[0])
        fields.append(Field(field, ctype * int(length) if length else ctype, alignment))
    return int(match[1] or 1), fields


@functools.cache
def layout(name: str) -> type[KernelArgs]:
    """The struct of that name in hip/*/args.h."""
    return pack_layout(name, _struct(name)[1])


def layout_assertions(name: str) -> Iterator[str]:
    """C++ that compiles only if the device compiler puts every field where the host does."""
    yield f'static_assert(sizeof(bimetal::{name}) == {ctypes.sizeof(layout(name))}, "size of {name}");'
    fields = _struct(name)[1]
    for field in fields:
        offset = getattr(layout(name), field.name).offset
        yield f'static_assert(BIMETAL_OFFSET_OF(bimetal::{name}, {field.name}) == {offset}, "{name}::{field.name}");'
    for nested in sorted({field.type.__name__ for field in fields if issubclass(field.type, KernelArgs)}):
        yield from layout_assertions(nested)
