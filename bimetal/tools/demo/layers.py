"""The demo's layers, and their safetensors file: NAME.weight, with NAME.bias and NAME.input where there are any."""

import importlib.util
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_TOKENS = 64
_GENERATED = {"attention": (576, 576), "up": (1536, 576), "down": (576, 1536)}
_FLOATS = ("F16", "BF16", "F32", "F64")


def _random(rows: int, cols: int) -> Tensor:
    return torch.randn(rows, cols, generator=torch.Generator().manual_seed(rows))


@dataclass(frozen=True)
class Layer:
    """All in bf16, on the CPU."""

    name: str
    weight: Tensor
    bias: Tensor | None
    input: Tensor
    has_real_input: bool

    @classmethod
    def of(cls, name: str, weight: Tensor, bias: Tensor | None = None, given: Tensor | None = None) -> "Layer":
        def own(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", torch.bfloat16, copy=True).contiguous()

        k = weight.shape[1]
        x = _random(_TOKENS, k) if given is None else given.reshape(-1, k)
        return cls(name, own(weight), None if bias is None else own(bias), own(x), given is not None)


def generated_layers() -> list[Layer]:
    return [Layer.of(name, _random(n, k) / k**0.5) for name, (n, k) in _GENERATED.items()]


def _require_safetensors(option: str) -> None:
    if not importlib.util.find_spec("safetensors"):
        raise ValueError(f"{option} needs safetensors: pip install 'bimetal[models]'")


def _layers_in(file: Any) -> Iterator[Layer]:
    keys = set(file.keys())
    # Embeddings are large and are not multiplied, so they come last.
    for key in sorted(keys, key=lambda key: ("embed" in key or "wte" in key, key)):
        name, header = key.removesuffix(".weight"), file.get_slice(key)
        shape = header.get_shape()
        if key.endswith(".input") or len(shape) != 2 or 0 in shape or header.get_dtype() not in _FLOATS:
            continue
        bias, x = (file.get_tensor(other) if other in keys else None for other in (f"{name}.bias", f"{name}.input"))
        if x is not None and (list(x.shape[-1:]) != shape[1:] or not x.numel()):
            raise ValueError(
                f"{name}.input has shape {list(x.shape)}; it must be [..., {shape[1]}], as {key} is {shape}"
            )
        # GPT-2 stores its weights as [K, N], so their biases do not fit.
        yield Layer.of(name, file.get_tensor(key), bias if bias is not None and [*bias.shape] == shape[:1] else None, x)


def read_layers(path: Path, most: int) -> list[Layer]:
    _require_safetensors("--layers")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(str(path), "pt") as file:
            layers = list(itertools.islice(_layers_in(file), most))
    except (OSError, SafetensorError) as error:
        raise ValueError(f"--layers is {path}; it must be a safetensors file ({error})") from None
    if not layers:
        raise ValueError(f"--layers is {path}, which has no 2-D weights; it needs some in bf16, fp16 or fp32")
    return layers


def write_layers(path: Path, layers: list[Layer]) -> None:
    _require_safetensors("--save-layers")
    from safetensors.torch import save

    tensors: dict[str, Tensor] = {}
    for layer in layers:
        parts = {"weight": layer.weight, "bias": layer.bias, "input": layer.input if layer.has_real_input else None}
        tensors |= {f"{layer.name}.{part}": tensor for part, tensor in parts.items() if tensor is not None}
    path.write_bytes(save(tensors))
