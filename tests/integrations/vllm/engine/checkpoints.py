"""Tiny checkpoints with random weights, quantized here without bimetal, and transformers' model of each."""

import functools
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

VOCABULARY, LAYERS = 48, 2
INT8, FP8 = torch.int8, torch.float8_e4m3fn
_SIZES = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
_SIZES |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "intermediate_size": 256}
_CONFIGS = {
    "dense": functools.partial(transformers.LlamaConfig, attention_bias=True, mlp_bias=True),
    "moe": functools.partial(
        transformers.Qwen3MoeConfig,
        num_experts=4,
        num_experts_per_tok=3,
        moe_intermediate_size=256,
        norm_topk_prob=True,
    ),
}


class Scheme(NamedTuple):
    dtype: torch.dtype
    method: str  # the checkpoint's format; None for float weights, which vLLM quantizes
    weights: str = "channel"
    is_static: bool = False
    is_symmetric: bool = True
    block: int = 128


SCHEMES = {
    "int8": Scheme(INT8, "compressed-tensors"),
    "int8_static": Scheme(INT8, "compressed-tensors", "tensor", is_static=True),
    "int8_zero_point": Scheme(INT8, "compressed-tensors", is_symmetric=False),
    "int8_static_zero_point": Scheme(INT8, "compressed-tensors", is_static=True, is_symmetric=False),
    "fp8": Scheme(FP8, "compressed-tensors"),
    "fp8_static": Scheme(FP8, "fp8", "tensor", is_static=True),
    "fp8_block": Scheme(FP8, "fp8", "block"),
    "fp8_online": Scheme(FP8, None),
}


def _quantization_config(scheme):
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS)]
    if scheme.method == "fp8":
        blocks = {"weight_block_size": [scheme.block] * 2} if scheme.weights == "block" else {}
        inputs = "static" if scheme.is_static else "dynamic"
        return {"quant_method": "fp8", "activation_scheme": inputs, "ignored_layers": ["lm_head", *routers], **blocks}
    kind = "int" if scheme.dtype == INT8 else "float"
    inputs = {"strategy": "tensor" if scheme.is_static else "token", "dynamic": not scheme.is_static}
    group = {
        "targets": ["Linear"],
        "weights": {"type": kind, "num_bits": 8, "strategy": scheme.weights},
        "input_activations": {"type": kind, "num_bits": 8, "symmetric": scheme.is_symmetric, **inputs},
    }
    layers = {"config_groups": {"all": group}, "ignore": ["lm_head", *routers]}
    return {"quant_method": "compressed-tensors", "format": f"{kind}-quantized", **layers}


def _quantized(name, weight, scheme):
    """Its tensors in the checkpoint. `weight` becomes what they stand for."""
    largest, (n, k) = 127 if scheme.dtype == INT8 else 448, weight.shape
    height, width = {"tensor": (n, k), "channel": (1, k), "block": (scheme.block,) * 2}[scheme.weights]
    tiles = weight.view(n // height, height, k // width, width)
    tiles *= torch.rand(len(tiles), 1, k // width, 1) * 0.5 + 0.6  # so that no scale would do for another
    scale = tiles.abs().amax((1, 3), keepdim=True) / largest
    codes = ((tiles / scale).round() if scheme.dtype == INT8 else tiles / scale).to(scheme.dtype)
    tiles.copy_(codes.float() * scale)
    scale = scale.view(1) if scheme.weights == "tensor" else scale[:, 0, :, 0]
    tensors = {f"{name}.weight": codes.view(n, k), f"{name}.weight_scale{'_inv' * (scheme.weights == 'block')}": scale}
    if scheme.is_static:
        reach = 8.0 if "down" in name else 4.5  # of the inputs, as the weights below leave them
        tensors[f"{name}.input_scale"] = torch.tensor([reach / largest])
        if not scheme.is_symmetric:
            tensors[f"{name}.input_zero_point"] = torch.tensor([-20], dtype=INT8)
    return tensors


def _by_checkpoint_name(model):
    """transformers stacks the experts, and checkpoints do not."""
    for name, tensor in model.state_dict().items():
        experts, _, projection = name.rpartition(".")
        if tensor.dim() < 3:
            yield name, tensor
            continue
        names = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for index, expert in enumerate(tensor):
            for part, weight in zip(names, expert.chunk(len(names)), strict=True):
                yield f"{experts}.{index}.{part}.weight", weight


def write(folder, kind, scheme, **settings):
    """Returns the model in float32, with the weights that the checkpoint stands for."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(_CONFIGS[kind](**_SIZES | settings)).eval()
    tensors = {}
    for name, tensor in _by_checkpoint_name(model):
        spread = 1 if "embed" in name else 0.2 if tensor.dim() == 1 else tensor.shape[1] ** -0.5
        tensor.copy_(tensor.normal_("norm" in name, spread).bfloat16())
        if name.endswith("_proj.weight") and scheme.method:
            tensors |= _quantized(name.removesuffix(".weight"), tensor, scheme)
        else:
            tensors[name] = tensor.bfloat16()
    config = model.config.__class__(**model.config.to_dict() | {"architectures": [type(model).__name__]})
    if scheme.method:
        config.quantization_config = _quantization_config(scheme)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return model
