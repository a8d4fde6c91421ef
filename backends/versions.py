"""Versions of the GPU software and hardware, as the integers that fused-attention code compares."""

import re

import torch

from .selector import require_gpu


def runtime_version() -> int | None:
    """Of the runtime that torch was built with: 12080 for CUDA 12.8, 60342131 for HIP 6.3.42131, None for neither."""
    if torch.version.hip:
        major, minor, patch = map(int, re.findall(r"\d+", torch.version.hip)[:3])
        return major * 10_000_000 + minor * 100_000 + patch
    if torch.version.cuda:
        major, minor = map(int, torch.version.cuda.split(".")[:2])
        return major * 1000 + minor * 10
    return None


def cudnn_version() -> int | None:
    """Of the cuDNN that torch uses (91002 for 9.10.2), or of MIOpen on ROCm. None where there is neither."""
    version: int | None = torch.backends.cudnn.version()
    return version


def compute_capability(device: torch.device | str | int | None = None) -> int:
    """10 x major + minor of a GPU, by default the current one: 90 for an H100, 94 for gfx942."""
    if device is not None:
        index = device if isinstance(device, int) else None
        if index is None and (named := torch.device(device)).type == "cuda":
            index = named.index or 0
        if index is not None and not 0 <= index < (count := torch.cuda.device_count()):
            raise ValueError(f"device is {device!r}; it must be one of the {count} GPUs that torch sees")
    name = require_gpu(device).target.name
    # An AMD name ends in a stepping of one character, which is no part of the capability.
    return int(name[3:-1] if name.startswith("gfx") else name[3:].removesuffix("a"))
