"""The one reader of ELF files, which both cubins and AMD's code objects are."""

import struct
from collections.abc import Iterator

CUDA, AMDGPU = 190, 224  # values of `machine`
_HEADER = struct.Struct("<4s4xB9xH12xQQI2xHHHH2x")
_NOTE_SEGMENT = 4


class Elf:
    def __init__(self, image: bytes, name: str = "the code object") -> None:
        """Refuses a truncated image, since drivers take one without its length, and would read past its end."""
        if len(image) < _HEADER.size or image[:4] != b"\x7fELF":
            raise ValueError(f"{name} starts with {image[:8]!r}; it must be an ELF code object")
        _, self.abi_version, self.machine, segments_at, sections_at, self.flags, *sizes = _HEADER.unpack_from(image)
        segment_bytes, segments, section_bytes, sections = sizes
        end = max(segments_at + segment_bytes * segments, sections_at + section_bytes * sections)
        if end > len(image):
            raise ValueError(f"{name} is truncated: it has {len(image)} bytes, and its header describes {end}")
        self.image, self._segments = image, [segments_at + index * segment_bytes for index in range(segments)]

    @property
    def processor(self) -> int:
        """NVIDIA's compute capability, or AMD's number for the chip."""
        is_shifted = self.machine == CUDA and self.abi_version >= 8
        return int(self.flags >> 8 * is_shifted & 0xFF)

    def notes(self, owner: bytes, kind: int) -> Iterator[bytes]:
        for segment in self._segments:
            segment_kind, at, size = struct.unpack_from("<I4xQ16xQ", self.image, segment)
            end = at + size
            while segment_kind == _NOTE_SEGMENT and at < end:
                owner_size, body_size, note_kind = struct.unpack_from("<III", self.image, at)
                body = at + 12 + owner_size + -owner_size % 4
                if (self.image[at + 12 : at + 12 + owner_size], note_kind) == (owner + b"\0", kind):
                    yield self.image[body : body + body_size]
                at = body + body_size + -body_size % 4
