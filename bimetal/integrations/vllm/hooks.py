"""Every change that the plugin makes to vLLM."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from vllm import envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON, triton

import bimetal
from bimetal.integrations.vllm.experts import BimetalExperts
from bimetal.integrations.vllm.linear import BimetalBlockLinearKernel, BimetalFp8LinearKernel, BimetalInt8LinearKernel
from bimetal.integrations.vllm.support import say_once, taken


def install() -> None:
    """Nothing is changed until all has been looked up, so a failure leaves vLLM as it was."""
    if "BIMETAL_VLLM" in (variables := envs.environment_variables):
        return
    changes = list(_changes())
    # The key of vLLM's compile cache covers these variables, but not the kernels that it chose. Ray copies them too.
    variables["BIMETAL_VLLM"] = lambda: [bimetal.__version__, *sorted(set(taken.values()))]
    for owner, name, value in changes:
        setattr(owner, name, value)


def _changes() -> Iterator[tuple[object, str, object]]:
    # The first kernel that fits is chosen, and register_linear_kernel would put ours last.
    for name, ours in {
        "_POSSIBLE_INT8_KERNELS": BimetalInt8LinearKernel,
        "_POSSIBLE_FP8_KERNELS": BimetalFp8LinearKernel,
        "_POSSIBLE_FP8_BLOCK_KERNELS": BimetalBlockLinearKernel,
    }.items():
        listed, platform = getattr(kernels, name), current_platform._enum
        yield kernels, name, listed | {platform: [ours, *listed.get(platform, [])]}

    # The backends of experts are a closed enum. We go by the name of Triton's, which leaves the weights as they are.
    for oracle, host in ((fp8, fp8.Fp8MoeBackend.TRITON), (int8, int8.Int8MoeBackend.TRITON)):
        yield oracle, "backend_to_kernel_cls", functools.partial(_experts_of, oracle.backend_to_kernel_cls, host)
    yield fp8, "_get_priority_backends", functools.partial(_fp8_backends, fp8._get_priority_backends)

    # By name, so that only a process that compiles imports inductor.
    yield current_platform, "get_pass_manager_cls", lambda: "bimetal.integrations.vllm.passes.PassManager"
    yield BaseModelLoader, "load_model", _with_last_steps(BaseModelLoader.load_model)


def _experts_of(stock: Callable[[Any], list[type]], host: object, backend: object) -> list[type]:
    return [BimetalExperts, *stock(backend)] if backend is host else stock(backend)


def _fp8_backends(stock: Callable[..., list[Any]], *layer: Any) -> list[Any]:
    """For a layer that we refuse, vLLM's own order must stand."""
    if not BimetalExperts.is_supported_config(BimetalExperts, *layer)[0]:
        return stock(*layer)
    return sorted(stock(*layer), key=lambda backend: backend is not fp8.Fp8MoeBackend.TRITON)


def _with_last_steps(load_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load_model)
    def load(*arguments: Any, **keywords: Any) -> Any:
        model, kinds = load_model(*arguments, **keywords), list(taken.values())
        layers = ", ".join(f"{kinds.count(kind)} {kind} layers" for kind in sorted(set(kinds)))
        say_once("bimetal %s took over %s", bimetal.__version__, layers or "no layers")
        if kinds and HAS_TRITON:
            # Unless this is set, inductor moves Triton's cache in a start that compiles, but not in one that loads the
            # compiled model. The second start would then compile vLLM's own Triton kernels again.
            os.environ["TRITON_CACHE_DIR"] = triton.knobs.cache.dir
        return model

    return load
