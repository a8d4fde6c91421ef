"""int8 and FP8 kernels for LLM inference, written once in HIP and run as torch ops on NVIDIA and AMD GPUs."""

from typing import Any

from bimetal import nn
from bimetal.backends.errors import BackendError, CompileError
from bimetal.backends.jit.module import Module
from bimetal.backends.versions import compute_capability, cudnn_version, runtime_version
from bimetal.checkpoints.files import require_transformers
from bimetal.checkpoints.save import save_pretrained
from bimetal.integrations.transformers.pretrained import from_pretrained
from bimetal.nn.compiling import compile_options
from bimetal.nn.convert import quantize_
from bimetal.nn.fusion.fuse import fuse_, fusions
from bimetal.ops.aiter.a8w8 import gemm_a8w8_asm
from bimetal.ops.attention.merge import merge_prefill_decode_output
from bimetal.ops.attention.rng_state import AttentionBackend, get_rng_offset, populate_rng_state, set_rng_offset
from bimetal.ops.attention.segments import num_segments, num_segments_on_device
from bimetal.ops.core.plans import reload_configs
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.gated import gated_gemm, gated_gemm_quantize
from bimetal.ops.gemm.linear import conv1x1, linear
from bimetal.ops.gemm.shuffle import shuffle_weight
from bimetal.ops.moe.grouped import grouped_gemm
from bimetal.ops.moe.layer import moe
from bimetal.ops.quantize.fused import gated_quantize, rms_norm_quantize
from bimetal.ops.quantize.scaled import quantize, quantize_asymmetric
from bimetal.tiles.config import TileConfig

__version__ = "0.1.0"

__all__ = [
    "AttentionBackend",
    "BackendError",
    "CompileError",
    "Module",
    "TileConfig",
    "compile_options",
    "compute_capability",
    "conv1x1",
    "cudnn_version",
    "from_pretrained",
    "fuse_",
    "fusions",
    "gated_gemm",
    "gated_gemm_quantize",
    "gated_quantize",
    "gemm",
    "gemm_a8w8_asm",
    "get_rng_offset",
    "grouped_gemm",
    "linear",
    "merge_prefill_decode_output",
    "moe",
    "nn",
    "num_segments",
    "num_segments_on_device",
    "populate_rng_state",
    "quantize",
    "quantize_",
    "quantize_asymmetric",
    "reload_configs",
    "rms_norm_quantize",
    "runtime_version",
    "save_pretrained",
    "set_rng_offset",
    "shuffle_weight",
]


def __getattr__(name: str) -> Any:
    """`BimetalConfig` imports transformers, so it is not in `__all__`."""
    if name != "BimetalConfig":
        raise AttributeError(f"module 'bimetal' has no attribute {name!r}")
    require_transformers(name)
    from bimetal.integrations.transformers.quantizer import BimetalConfig

    return BimetalConfig
