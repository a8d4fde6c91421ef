"""Kinds of layer that the tiny models lack."""

from types import SimpleNamespace as Fields

import pytest
import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config as quant_config
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from bimetal.integrations.vllm import support
from bimetal.integrations.vllm.experts import BimetalExperts
from bimetal.integrations.vllm.linear import BimetalBlockLinearKernel
from tests.integrations.vllm.engine import engines  # noqa: F401

EXPERTS, WIDTH = 3, 128
BLOCKS, GROUPS = keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    """What the plugin reads of its config."""
    model = Fields(architecture="Qwen3MoeForCausalLM", quantization="fp8")
    model.model_arch_config = Fields(quantization_config=None)
    config = Fields(model_config=model, load_config=Fields(load_format="auto"))
    config.device_config = Fields(device=torch.device("cpu"))
    monkeypatch.setattr("vllm.config.vllm._current_vllm_config", config)
    return config


def layer(**changes):
    sizes = {"num_experts": EXPERTS, "num_local_experts": EXPERTS, "num_logical_experts": EXPERTS}
    sizes |= {"experts_per_token": 1, "hidden_dim": WIDTH, "intermediate_size": WIDTH}
    usual = {"activation": MoEActivation.SILU, "device": "cpu", "in_dtype": torch.float32}
    usual |= {"routing_method": RoutingMethodType.Default}
    return FusedMoEConfig(**sizes | usual | changes, moe_parallel_config=FusedMoEParallelConfig.make_no_parallel())


def test_experts_with_biases_gelu_and_weights_on_their_inputs():
    torch.manual_seed(0)
    up, down = (torch.randn(EXPERTS, n, WIDTH).to(torch.float8_e4m3fn) for n in (2 * WIDTH, WIDTH))
    scale, up_bias, down_bias = (
        torch.rand(EXPERTS) / 10 + 0.1,
        torch.randn(EXPERTS, 2 * WIDTH),
        torch.randn(EXPERTS, WIDTH),
    )
    x, ids, weights = torch.randn(9, WIDTH), torch.randint(EXPERTS, (9, 1)), torch.rand(9, 1)
    experts = BimetalExperts(layer(), quant_config(scale, scale, w1_bias=up_bias, w2_bias=down_bias))
    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts)
    result = kernel.apply(x, up, down, weights, ids, MoEActivation.GELU_TANH, EXPERTS, None, True)

    for token, expert in enumerate(ids.flatten()):
        gate, other = (up[expert].float() @ (x * weights)[token] * scale[expert] + up_bias[expert]).chunk(2)
        between = torch.nn.functional.gelu(gate, approximate="tanh") * other
        expected = down[expert].float() @ between * scale[expert] + down_bias[expert]
        assert (result[token] - expected).norm() < 0.06 * expected.norm()


@pytest.mark.parametrize(
    ("changes", "weights", "inputs", "reason"),
    [
        ({}, BLOCKS, GROUPS, None),
        ({"intermediate_size": 192}, BLOCKS, GROUPS, "192 channels are not whole blocks"),
        ({"activation": MoEActivation.GELU}, BLOCKS, GROUPS, "their activation is gelu"),
        ({"activation": MoEActivation.SWIGLUOAI}, BLOCKS, GROUPS, "their activation is swigluoai"),
        ({"is_lora_enabled": True}, BLOCKS, GROUPS, "LoRA"),
        ({}, keys.kMxfp8Static, keys.kMxfp8Dynamic, "no kernel for"),
        ({}, keys.kFp8StaticChannelSym, None, "only their weights"),
        ({}, keys.kInt8StaticChannelSym, keys.kInt8DynamicTokenSym, "only their weights"),  # not from a checkpoint
    ],
)
def test_experts_that_are_left(changes, weights, inputs, reason):
    is_ours, fault = BimetalExperts.is_supported_config(BimetalExperts, layer(**changes), weights, inputs)
    assert is_ours == (reason is None)
    assert is_ours or reason in fault


def test_blocks_of_another_size_are_left():
    weights = keys.create_fp8_quant_key(True, keys.GroupShape(64, 64))
    inputs = keys.create_fp8_quant_key(False, keys.GroupShape(1, 64))
    assert BimetalBlockLinearKernel.can_implement(Fields(weight_quant_key=BLOCKS, activation_quant_key=GROUPS))[0]
    assert not BimetalBlockLinearKernel.can_implement(Fields(weight_quant_key=weights, activation_quant_key=inputs))[0]


def test_engines_that_are_left(engine, monkeypatch):
    engine.model_config.architecture = "DeepseekV4ForCausalLM"
    assert "written around vLLM's own kernels" in support.engine_fault(torch.int8)
    engine.load_config.load_format = "ipc_cache"
    assert "laid out for vLLM's own kernels" in support.engine_fault(torch.int8)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert "VLLM_BATCH_INVARIANT" in support.engine_fault(torch.int8)
