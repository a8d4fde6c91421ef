"""The GEMMs."""

from bimetal.ops.gemm import cases, shuffled
from bimetal.ops.gemm.dense import gemm

__all__ = ["cases", "gemm", "shuffled"]
