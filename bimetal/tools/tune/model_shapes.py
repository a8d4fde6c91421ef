"""The weights that a model multiplies by, from a Hugging Face config.json."""

import contextlib
import fnmatch
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bimetal.integrations.transformers.pretrained import config_and_class
from bimetal.nn.convert import quantize_
from bimetal.nn.experts import Experts
from bimetal.nn.fusion.fuse import joined_layers
from bimetal.nn.linear import Linear
from bimetal.tiles.groups import MoeSize
from bimetal.tools.bench.settings import Weight

_TOPS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")


def model_weights(path: Path, ranks: int) -> list[Weight]:
    """N and K on one of `ranks` tensor-parallel GPUs. `path` may be the model's folder."""
    with _reading(path) as (fields, config):
        # Blocks of scales keep some layers apart.
        models = filter(None, (_on_meta(fields, scheme, experts=False) for scheme in ("int8", "fp8_block")))
        weights = [weight for model in models for weight in _in_transformers(model, ranks)]
        try:
            weights = [*_attention(config, ranks), *_feed_forward(config, ranks), *weights]  # as engines run it
        except ValueError:
            if not weights:  # otherwise it is only unlike Llama
                raise
        return list(dict.fromkeys(weights))


def model_experts(path: Path, ranks: int) -> list[MoeSize]:
    """Its MoE layers, with each expert cut across the ranks, as engines do by default."""
    with _reading(path) as (fields, config):
        model, sizes = _on_meta(fields, "int8", experts=True), []
        for layer in model.modules() if model else ():
            if isinstance(layer, Experts):
                top = _size(config, next((key for key in _TOPS if config.get(key)), _TOPS[0]))
                width = _shard({"the experts' width": layer.intermediate_size}, "the experts' width", ranks)
                sizes.append(MoeSize(layer.num_experts, top, layer.hidden_size, width))
        return list(dict.fromkeys(sizes))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The whole config, and its text model's."""
    path = path / "config.json" if path.is_dir() else path
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or not isinstance(config := fields.get("text_config") or fields, dict):
            raise ValueError("it must hold a JSON object")
        yield fields, config
    except ValueError as error:
        raise ValueError(f"--model {path}: {error}") from None


def _on_meta(fields: dict[str, Any], scheme: str, experts: bool) -> Any:
    """The quantized model without its weights, or None if transformers is absent or cannot build it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            config, kind = config_and_class(fields)
            with torch.device("meta"):
                model = kind(config)
        except Exception:  # a model's errors have no common base
            return None
        head = [name for name, module in model.named_modules() if module is model.get_output_embeddings()]
        return quantize_(model, scheme, skip=head, experts=experts)


def _in_transformers(model: Any, ranks: int) -> list[Weight]:
    layers, weights = {module: name for name, module in model.named_modules() if isinstance(module, Linear)}, []
    for module in list(model.modules()) if ranks == 1 else ():  # its tensor parallelism is not fused
        for group in joined_layers(module):
            weights.append((sum(layer.out_features for layer in group), group[0].in_features))
            layers = {layer: name for layer, name in layers.items() if layer not in group}
    return weights + [_on_one_rank(name, layer, model.tp_plan or {}, ranks) for layer, name in layers.items()]


def _on_one_rank(name: str, layer: Linear, plan: dict[str, str], ranks: int) -> Weight:
    style = next((style for pattern, style in plan.items() if fnmatch.fnmatchcase(name, pattern)), "")
    sizes = {f"{name}.out_features": layer.out_features, f"{name}.in_features": layer.in_features}
    n, k = (
        _shard(sizes, key, ranks if way in style else 1) for key, way in zip(sizes, ("colwise", "rowwise"), strict=True)
    )
    return n, k


def _size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if type(value) is not int or value <= 0:
        raise ValueError(f"{key} is {config.get(key)!r}; it must be a positive integer")
    return value


def _shard(config: dict[str, Any], key: str, ranks: int) -> int:
    if (size := _size(config, key)) % ranks:
        raise ValueError(f"--tp is {ranks}; it must divide {key}, which is {size}")
    return size // ranks


def _attention(config: dict[str, Any], ranks: int) -> list[Weight]:
    hidden, heads = _size(config, "hidden_size"), _shard(config, "num_attention_heads", ranks)
    if config.get("kv_lora_rank"):
        return _latent_attention(config, hidden, heads)
    head_dim = _size(config, "head_dim", hidden // (heads * ranks))
    # With more ranks than key heads, each rank has a copy of one.
    key_heads = max(1, _size(config, "num_key_value_heads", heads * ranks) // ranks)
    return [((heads + 2 * key_heads) * head_dim, hidden), (hidden, heads * head_dim)]


def _latent_attention(config: dict[str, Any], hidden: int, heads: int) -> list[Weight]:
    keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    latent, plain, rotary, value = (_size(config, key) for key in keys)
    query_latent = _size(config, "q_lora_rank") if config.get("q_lora_rank") else 0
    return [
        (query_latent + latent + rotary, hidden),
        (heads * (plain + rotary), query_latent or hidden),
        (heads * (plain + value), latent),
        (hidden, heads * value),
    ]


def _feed_forward(config: dict[str, Any], ranks: int) -> list[Weight]:
    hidden = _size(config, "hidden_size")
    keys = [key for key in ("intermediate_size", "moe_intermediate_size") if config.get(key)] or ["intermediate_size"]
    widths = [_shard(config, key, ranks) for key in keys]
    return [weight for width in widths for weight in ((2 * width, hidden), (hidden, width))]
