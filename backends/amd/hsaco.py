"""Reads what an AMD code object says about itself: its target, and each kernel's parameters and resources."""

import struct
from dataclasses import dataclass
from typing import Any

from ..elf import AMDGPU, Elf
from ..errors import BackendError

_METADATA_NOTE = (b"AMDGPU", 32)
# Old objects name their target nowhere but in the ELF header.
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
    try:
        if (elf := Elf(image)).machine != AMDGPU:
            raise BackendError("the code object is not an ELF file for an AMD GPU")
        documents = [msgpack.unpackb(note) for note in elf.notes(*_METADATA_NOTE)]
        kernels = {entry[".name"]: _kernel(entry) for document in documents for entry in document["amdhsa.kernels"]}
        named = documents[0].get("amdhsa.target", "another chip").rpartition("--")[2].partition(":")[0]
        return CodeObject(_PROCESSORS.get(elf.processor, named), kernels)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise BackendError(f"the code object's metadata is missing or damaged ({error!r})") from None


def _kernel(entry: dict[str, Any]) -> KernelInfo:
    explicit = [arg for arg in entry.get(".args", ()) if not arg[".value_kind"].startswith("hidden_")]
    return KernelInfo(
        parameters=tuple((arg[".offset"], arg[".size"]) for arg in explicit),
        vector_registers=entry[".vgpr_count"],
        lds_bytes=entry[".group_segment_fixed_size"],
        scratch_bytes=entry[".private_segment_fixed_size"],
    )
