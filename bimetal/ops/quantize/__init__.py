"""The quantizers."""

from bimetal.ops.quantize import cases
from bimetal.ops.quantize.scaled import quantize, quantize_asymmetric

__all__ = ["cases", "quantize", "quantize_asymmetric"]
