"""The weights of a decoder layer, from a Hugging Face config.json, fused and sharded as serving engines do."""

import json
from pathlib import Path
from typing import Any

from bimetal.tools.bench.settings import Weight


def model_weights(path: Path, ranks: int) -> list[Weight]:
    """N and K on one of `ranks` tensor-parallel GPUs. `path` may be the model's folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict) or not isinstance(config := config.get("text_config") or config, dict):
            raise ValueError("it must hold a JSON object")
        return list(dict.fromkeys([*_attention(config, ranks), *_feed_forward(config, ranks)]))
    except ValueError as error:
        raise ValueError(f"--model {path}: {error}") from None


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
