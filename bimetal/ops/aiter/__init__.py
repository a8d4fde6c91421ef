"""AITER's asm GEMMs, on its own code objects where they can run."""

from bimetal.ops.aiter import cases

__all__ = ["cases"]
