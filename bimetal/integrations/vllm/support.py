"""What linear layers and experts have in common: when they are left to vLLM, and the record of those that are not."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.models import ModelRegistry

from bimetal.backends.jit.kernels import load_kernel
from bimetal.backends.selector import find_gpu
from bimetal.formats import FP8_TYPES
from bimetal.integrations.vllm import log
from bimetal.ops.moe.route import ROUTE_KERNEL

# vLLM's own FP8 kernels also leave their sums in the matrix units for all of K.
FAST_ACCUM = True

# Each of our kernels that is in use, and its kind of layer.
taken: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
say_once = init_logger(log.name).info_once  # and on one rank of each node


def engine_fault(dtype: torch.dtype) -> str | None:
    """Why no layer with such weights can be ours in the engine that is being built, if so."""
    config = get_current_vllm_config()
    model = config.model_config
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if config.load_config.load_format in ("ipc_cache", "model_share"):
        return "the weights come laid out for vLLM's own kernels"
    if getattr(ModelRegistry.models.get(model.architecture), "module_name", "").startswith("vllm.models."):
        return f"{model.architecture} is written around vLLM's own kernels"
    if (model.model_arch_config.quantization_config or {}).get("scale_fmt") == "ue8m0":
        return "the checkpoint asks for scales that are powers of two"
    if (gpu := find_gpu(config.device_config.device)) is None:
        return None
    load_kernel(ROUTE_KERNEL, gpu)  # any would show that there is a compiler
    if dtype in FP8_TYPES and dtype not in gpu.target.fp8_types:
        return f"{gpu.name} has no matrix units for {dtype}"
    return None


def answer(layers: str, find_fault: Callable[..., str | None], *arguments: Any) -> tuple[bool, str | None]:
    """Whether we take them, and why not. vLLM would show the reason only if no kernel at all could serve."""
    try:
        fault = find_fault(*arguments)
    except Exception as error:  # such as a driver's, which must not stop the engine
        fault = repr(error)
    if fault:
        say_once("bimetal leaves %s to vLLM: %s", layers, fault)
    return not fault, fault
