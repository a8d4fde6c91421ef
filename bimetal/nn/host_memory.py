"""Keeps a process near the size of its model while layers are replaced one by one."""

import ctypes
import sys

# glibc keeps freed blocks of under 32 MiB, and cannot reuse one for an aligned tensor of the same size.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def return_freed_memory() -> None:
    if _trim:
        _trim(0)
