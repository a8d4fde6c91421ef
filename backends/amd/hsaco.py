"""Reads what an AMD code object says about itself: its target, and each kernel's parameters and resources."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import BackendError

_ELF_MACHINE_AMDGPU = 224
_NOTE_SEGMENT = 4
_METADATA_NOTE = (b"AMDGPU\0", 32)
# The low byte of the ELF flags. Old objects name their target nowhere else.
_PROCESSORS = {0x3F: "gfx90a", 0x4C: "gfx942", 0x4F: "gfx950", 0x41: "gfx1100", 0x4E: "gfx1201"}


@dataclass(frozen=True)
class KernelInfo:
    parameters: tuple[tuple[int, int], ...]  # offset and size, without those that the runtime fills in
    vector_registers: int  # accumulation registers included
    lds_bytes: int
    scratch_bytes: int  # per thread


@dataclass(frozen=True)
class CodeObject:
    target: str
    kernels: dict[str, KernelInfo]


def read_code_object(image: bytes) -> CodeObject:
    try:
        import msgpack
    except ImportError as error:
        raise BackendError("AMD code objects need the msgpack package: pip install msgpack") from error
    if image[:4] != b"\x7fELF" or int.from_bytes(image[18:20], "little") != _ELF_MACHINE_AMDGPU:
        raise BackendError("the code object is not an ELF file for an AMD GPU")
    try:
        documents = [msgpack.unpackb(note) for note in _metadata_notes(image)]
        kernels = {entry[".name"]: _kernel(entry) for document in documents for entry in document["amdhsa.kernels"]}
        named = documents[0].get("amdhsa.target", "another chip").rpartition("--")[2].partition(":")[0]
        return CodeObject(_PROCESSORS.get(image[48], named), kernels)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BackendError(f"the code object's metadata is missing or damaged ({error!r})") from None


def _metadata_notes(image: bytes) -> Iterator[bytes]:
    (table,) = struct.unpack_from("<Q", image, 32)
    entry_size, entries = struct.unpack_from("<HH", image, 54)
    for index in range(entries):
        kind, at, size = struct.unpack_from("<I4xQ16xQ", image, table + index * entry_size)
        end = at + size
        while kind == _NOTE_SEGMENT and at < end:
            name_size, body_size, note_type = struct.unpack_from("<III", image, at)
            body = at + 12 + name_size + -name_size % 4
            if (image[at + 12 : at + 12 + name_size], note_type) == _METADATA_NOTE:
                yield image[body : body + body_size]
            at = body + body_size + -body_size % 4


def _kernel(entry: dict[str, Any]) -> KernelInfo:
    explicit = [arg for arg in entry.get(".args", ()) if not arg[".value_kind"].startswith("hidden_")]
    return KernelInfo(
        parameters=tuple((arg[".offset"], arg[".size"]) for arg in explicit),
        vector_registers=entry[".vgpr_count"],
        lds_bytes=entry[".group_segment_fixed_size"],
        scratch_bytes=entry[".private_segment_fixed_size"],
    )
