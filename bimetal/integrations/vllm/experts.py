"""vLLM's kernel for the experts of a MoE layer. vLLM routes the tokens, and moves them between ranks."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

import bimetal
from bimetal.formats import BYTE_TYPES, GROUP
from bimetal.integrations.vllm.support import FAST_ACCUM, answer, engine_fault, taken
from bimetal.ops.moe.route import MAX_EXPERTS
from bimetal.ops.warm_up import warm_up_moe

_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu"}
_PER_TENSOR, _PER_CHANNEL, _PER_TOKEN, _PER_GROUP, _PER_BLOCK = (-1, -1), (-1, 1), (1, -1), (1, GROUP), (GROUP, GROUP)
# What shares a scale, in the weights and in their inputs. Where vLLM would measure a batch, we measure each token.
_SCHEMES = [(weights, inputs) for weights in (_PER_TENSOR, _PER_CHANNEL) for inputs in (_PER_TENSOR, _PER_TOKEN)]
_SCHEMES += [(_PER_BLOCK, _PER_GROUP)]


def _scheme_fault(weights: Any, inputs: Any) -> str | None:
    quantization = get_current_vllm_config().model_config.quantization
    if inputs is None or (weights.dtype == torch.int8 and quantization not in ("compressed-tensors", "quark")):
        return f"{quantization} quantizes only their weights"  # though for int8 its keys say otherwise
    is_plain = all(
        key.dtype in BYTE_TYPES and key.symmetric and key.scale.dtype == torch.float32 for key in (weights, inputs)
    )
    if not is_plain or (weights.scale.group_shape, inputs.scale.group_shape) not in _SCHEMES:
        return f"it has no kernel for {weights} by {inputs}"
    return None


def _layer_fault(layer: Any, weights: Any) -> str | None:
    parallel, inner = layer.moe_parallel_config, layer.intermediate_size_per_partition
    faults = {
        f"--moe-backend is {layer.moe_backend}": layer.moe_backend != "auto",
        "AITER's are turned on": layer.rocm_aiter_fmoe_enabled,  # expert_map is then a mask
        "they have LoRA adapters": layer.is_lora_enabled,
        f"their activation is {layer.activation.value}": layer.activation.value not in _ACTIVATIONS,
        f"a rank has more than {MAX_EXPERTS} experts": layer.num_local_experts > MAX_EXPERTS,
        f"a rank's {inner} channels are not whole blocks": weights.scale.group_shape == _PER_BLOCK and inner % GROUP,
        f"{parallel.all2all_backend} sends tokens quantized": parallel.use_all2all_kernels
        and not parallel.use_ag_rs_all2all_kernels,
    }
    return next((fault for fault, holds in faults.items() if holds), None) or engine_fault(weights.dtype)


def _late_fault(layer: Any, scales: Any) -> str | None:
    """What vLLM tells only once the weights have been loaded."""
    if scales.gemm1_clamp_limit is not None or layer.swiglu_limit is not None:
        return "their activation is clamped"
    if scales.block_shape not in (None, list(_PER_BLOCK)):
        return f"their blocks are {scales.block_shape}"
    return None


class BimetalExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    expects_unquantized_inputs = True

    def __new__(cls, moe_config: Any, quant_config: Any, **others: Any) -> Any:
        if answer("MoE layers", _late_fault, moe_config, quant_config)[0]:
            return super().__new__(cls)
        return TritonExperts(moe_config, quant_config, **others)  # whose place we took, so the weights suit it

    def __init__(self, moe_config: Any, quant_config: Any, **_: Any) -> None:
        super().__init__(moe_config, quant_config)
        dtype, has_blocks = self.weight_quant_dtype, self.block_shape is not None
        sizes = moe_config.num_local_experts, moe_config.hidden_dim, moe_config.intermediate_size_per_partition
        warm_up_moe(self.w1_scale.device, *sizes, dtype, has_blocks, moe_config.in_dtype, FAST_ACCUM)
        taken[self] = f"{'int8' if dtype == torch.int8 else 'block FP8' if has_blocks else 'FP8'} MoE"

    @staticmethod
    def is_supported_config(_: type, layer: Any, weights: Any, inputs: Any, *__: Any) -> tuple[bool, str | None]:
        """Takes a FusedMoEConfig, and two QuantKeys."""
        return answer("MoE layers", lambda: _scheme_fault(weights, inputs) or _layer_fault(layer, weights))

    # These are abstract, though only the method above, as vLLM has it, would ask them.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = None
    _supports_activation = _supports_parallel_config = None

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, _: int, width: int, *__: Any) -> tuple[tuple[int, ...], ...]:
        """Only the output's. `moe` allocates its own scratch, which vLLM sees when it profiles the model's memory."""
        return (0,), (0,), (tokens, width)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has already done that
            topk_weights = torch.ones_like(topk_weights)
        bimetal.moe(
            *(hidden_states, w1, self.w1_scale, w2, self.w2_scale, topk_ids, topk_weights),
            activation=_ACTIVATIONS[activation.value],
            up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            expert_map=expert_map,
            fast_accum=FAST_ACCUM,
            out=output,
            up_input_scale=self.a1_scale,
            down_input_scale=self.a2_scale,
        )
