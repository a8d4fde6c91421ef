"""The `quantization_config` of `quant_method: fp8`, as AutoFP8, DeepSeek and transformers write it."""

import math
from typing import Any

import torch

from bimetal.checkpoints.compressed_tensors import is_our_block, unsupported
from bimetal.checkpoints.files import StoredTensors
from bimetal.formats import GROUP
from bimetal.nn.scheme import SCHEMES, Scheme

# Despite its name, weight_scale_inv multiplies.
OTHER_NAMES = {"weight_scale_inv": "weight_scale", "activation_scale": "input_scale"}


class Fp8:
    def __init__(self, config: dict[str, Any]) -> None:
        activations, block = config.get("activation_scheme", "dynamic"), config.get("weight_block_size")
        if activations not in ("dynamic", "static"):
            raise ValueError(f"activation_scheme is {activations!r}; it must be 'dynamic' or 'static'")
        if block is not None and not is_our_block(block):
            raise ValueError(f"weight_block_size is {block!r}; it must be {[GROUP, GROUP]} or null")
        if block and activations == "static":
            raise ValueError("activation_scheme is 'static'; with weight_block_size it must be 'dynamic'")
        if config.get("kv_cache_scheme"):
            raise unsupported("a quantized KV cache (kv_cache_scheme)")
        self._has_blocks, self._inputs = bool(block), "static" if activations == "static" else "token"

    def scheme_for(self, name: str, module: torch.nn.Module, tensors: StoredTensors) -> Scheme | None:
        """The tensors decide. Lists of ignored layers differ in name and meaning by writer, and often omit lm_head."""
        weight, scale = f"{name}.weight", f"{name}.weight_scale"
        if scale not in tensors and not (weight in tensors and tensors.is_8_bit(weight)):
            return None
        if self._has_blocks:
            return SCHEMES["fp8_block"]
        has_one_scale = scale not in tensors or math.prod(tensors.shape(scale)) == 1
        return Scheme(torch.float8_e4m3fn, "tensor" if has_one_scale else "channel", self._inputs)
