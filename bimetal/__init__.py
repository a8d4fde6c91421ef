"""int8 and FP8 kernels for LLM inference, written once in HIP and run as torch ops on NVIDIA and AMD GPUs."""

from bimetal.backends.errors import BackendError, CompileError
from bimetal.backends.module import Module
from bimetal.ops.gemm import gemm
from bimetal.ops.linear import conv1x1, linear
from bimetal.ops.plans import reload_configs
from bimetal.ops.quantize import quantize, quantize_asymmetric
from bimetal.tiles.config import TileConfig

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "CompileError",
    "Module",
    "TileConfig",
    "conv1x1",
    "gemm",
    "linear",
    "quantize",
    "quantize_asymmetric",
    "reload_configs",
]
