"""The grouped GEMM, and the mixture-of-experts layer that is made of it."""

from bimetal.ops.moe import cases

__all__ = ["cases"]
