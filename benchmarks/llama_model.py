"""A Llama-3-8B-shaped transformers model with random weights, and its decode and prefill steps."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import bimetal

SIZES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    "tiny": {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2},
}
VOCABULARIES = {"8b": 128256, "tiny": 512}


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Reads each KV head once. Given a mask, transformers' own copies it for every query head."""
    if mask is None:
        result = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=True
        )
        return result.transpose(1, 2), None
    batch, heads, _one, width = query.shape
    scores = query.reshape(batch, key.shape[1], -1, width) @ key.mT
    weights = torch.where(mask, scores.float() * scaling, -torch.inf).softmax(-1).to(value.dtype)
    return (weights @ value).view(batch, 1, heads, width), None


transformers.AttentionInterface.register("grouped", _attention)


class _Part(torch.nn.Module):
    """One of several float layers that are one matmul. The first to be called computes them all."""

    def __init__(self, weight: Tensor | None, sizes: list[int], waiting: list[Tensor]) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.sizes, self.waiting = sizes, waiting

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is not None:
            self.waiting.extend(functional.linear(x, self.weight).split(self.sizes, -1))
        return self.waiting.pop(0)


def _join(owner: torch.nn.Module, names: tuple[str, ...]) -> None:
    weights, waiting = [getattr(owner, name).weight for name in names], []
    for name in names:
        setattr(owner, name, _Part(torch.cat(weights) if name == names[0] else None, list(map(len, weights)), waiting))


def build_model(size: str, layers: int, vocabulary: int, scheme: str, attention: str, device: torch.device) -> Any:
    config = transformers.LlamaConfig(
        **SIZES[size], num_hidden_layers=layers, vocab_size=vocabulary, max_position_embeddings=8192
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        )
    model.eval().requires_grad_(False)
    if scheme.startswith("torchao"):
        from torchao import quantization as ao

        if scheme == "torchao_int8":
            ao.quantize_(model.model, ao.Int8DynamicActivationInt8WeightConfig())
        else:
            ao.quantize_(model.model, ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()))
    elif scheme == "bf16_fused":
        for layer in model.model.layers:
            _join(layer.self_attn, ("q_proj", "k_proj", "v_proj"))
            _join(layer.mlp, ("gate_proj", "up_proj"))
    elif scheme != "bf16":
        bimetal.fuse_(bimetal.quantize_(model, scheme))
    return model


class LayerCache:
    """One layer's static KV cache. With no layer index in it, one compiled layer serves them all."""

    def __init__(self, shape: tuple[int, ...], positions: Tensor) -> None:
        self.keys, self.values = (torch.randn(shape, dtype=torch.bfloat16, device=positions.device) for _ in range(2))
        self.positions = positions

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.keys[:, :, self.positions] = keys
        self.values[:, :, self.positions] = values
        is_prefill = keys.shape[2] > 1
        return (keys, values) if is_prefill else (self.keys, self.values)


def run_layer(layer: Any, hidden: Tensor, mask: Tensor | None, rotation: Any, cache: LayerCache) -> Tensor:
    return layer(hidden, mask, None, cache, position_embeddings=rotation)  # releases differ in their name for the cache


class Steps:
    """Greedy decoding of `batch` sequences, or with `tokens` above 1 a prefill. All its state is on the device."""

    def __init__(self, model: Any, batch: int, tokens: int, context: int, start: int) -> None:
        self.model, self.start, config, device = model, start, model.config, model.device
        torch.manual_seed(1)
        self.ids = torch.randint(config.vocab_size, (batch, tokens), device=device)
        self.positions = torch.arange(start, start + tokens, device=device)
        self.slots = torch.arange(context, device=device)
        shape = (batch, config.num_key_value_heads, context, config.head_dim)
        self.caches = [LayerCache(shape, self.positions) for _ in model.model.layers]
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0  # or the compiler may specialize on it

    def rewind(self) -> None:
        self.positions -= self.positions[0] - self.start

    def step(self, run: Callable[..., Tensor]) -> Tensor:
        """Returns the last token's logits."""
        body, is_decode = self.model.model, self.ids.shape[1] == 1
        hidden = body.embed_tokens(self.ids)
        rotation = body.rotary_emb(hidden, self.positions[None])
        mask = self.slots <= self.positions if is_decode else None
        for layer, cache in zip(body.layers, self.caches, strict=True):
            hidden = run(layer, hidden, mask, rotation, cache)
        logits = self.model.lm_head(body.norm(hidden[:, -1]))
        if is_decode:
            self.ids.copy_(logits.argmax(-1, keepdim=True))
            self.positions += 1
        return logits
