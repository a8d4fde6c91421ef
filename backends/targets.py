"""What is known of each architecture without a device to ask."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import torch

from .errors import BackendError

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str  # as compilers spell it
    vendor: Literal["nvidia", "amd"]
    warp_size: int
    shared_bytes: int  # the most that one block can have
    processors: int  # SMs or compute units: the device's own, or else the best-known chip's
    fp8_types: tuple[torch.dtype, ...]  # what its matrix units can be given

    @property
    def is_hopper(self) -> bool:
        return self.name == "sm_90a"

    @property
    def widens_fp8(self) -> bool:
        """Whether FP8 mma.sync is really fp16's, with operands that take twice the registers."""
        return self.name in ("sm_90a", "sm_100", "sm_103", "sm_107", "sm_110")


_FN, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz

AMD_TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", "amd", 64, 64 * KIB, 104, ()),
        Target("gfx942", "amd", 64, 64 * KIB, 304, (_FN, _FNUZ)),
        Target("gfx950", "amd", 64, 160 * KIB, 256, (_FN,)),
        # HIP counts RDNA's workgroup processors, which are pairs of compute units.
        Target("gfx1100", "amd", 32, 64 * KIB, 48, ()),
        Target("gfx1201", "amd", 32, 64 * KIB, 32, (_FN,)),
    )
}

# Smaller chips with the same instructions, and so the same tile table: its name, and the chip's processors.
AMD_RELATIVES = {
    "gfx1101": ("gfx1100", 30),
    "gfx1102": ("gfx1100", 16),
    "gfx1150": ("gfx1100", 8),
    "gfx1151": ("gfx1100", 20),
    "gfx1200": ("gfx1201", 16),
}
AMD_NAMES = (*AMD_TARGETS, *AMD_RELATIVES)

# Compute capability: KiB of shared memory per block, SMs. A chip that is not listed gets the least memory of any.
_NVIDIA = {80: (163, 108), 86: (99, 84), 89: (99, 128), 90: (227, 132), 100: (227, 148), 120: (99, 170)}
# Where a K loop uses instructions that only that chip has, its code is compiled with the suffix that allows them.
_SUFFIXES = {90: "a"}


def nvidia_name(capability: int) -> str:
    return f"sm_{capability}{_SUFFIXES.get(capability, '')}"


def find_target(name: str) -> Target:
    """Takes `sm_90a`, `sm90`, `gfx942` or a device's own `gfx942:sramecc+:xnack-`."""
    if (chip := name.split(":")[0]) in AMD_TARGETS:
        return AMD_TARGETS[chip]
    if chip in AMD_RELATIVES:
        return replace(AMD_TARGETS[AMD_RELATIVES[chip][0]], name=chip, processors=AMD_RELATIVES[chip][1])
    nvidia = re.fullmatch(r"sm_?(\d{2,3})a?", name)
    if nvidia and (capability := int(nvidia[1])) >= 80:
        shared_kib, processors = _NVIDIA.get(capability, (99, 128))
        fp8_types = (_FN,) if capability >= 89 else ()
        return Target(nvidia_name(capability), "nvidia", 32, shared_kib * KIB, processors, fp8_types)
    raise BackendError(f"architecture {name!r} is not supported: use sm_80 or later, or {', '.join(AMD_NAMES)}")
