"""The demo's model: fetching it without hanging offline, and recording what its layers are given."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bimetal.tools.demo.layers import Layer, generated_layers, read_layers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "A bimetallic strip is two metals joined along their length. One expands more than the other as it warms, so the "
    "strip bends, and that small movement can open a switch, turn a needle or correct the swing of a clock. Explain to "
    "an apprentice why the choice of the two metals matters, and name three devices in a kitchen that may hold one."
)
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_PROBE_SECONDS = 10


class ModelUnavailable(Exception):
    """Says why, in words for the user."""


def load_model() -> tuple[Any, Any]:
    """The model, in bf16 on the CPU, and its tokenizer."""
    if not importlib.util.find_spec("transformers"):
        raise ModelUnavailable("transformers is not installed (pip install 'bimetal[models]')")
    try:
        import huggingface_hub as hub

        is_cached = all(isinstance(hub.try_to_load_from_cache(MODEL, name), str) for name in _FILES)
        if not is_cached:
            # A download would retry for minutes when offline; this one request does not.
            hub.get_hf_file_metadata(hub.hf_hub_url(MODEL, "config.json"), timeout=_PROBE_SECONDS)
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.utils import logging

        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, local_files_only=is_cached)
        return model, AutoTokenizer.from_pretrained(MODEL, local_files_only=is_cached)
    except Exception as error:  # the hub's HTTP library, and so its errors, differ by version
        cause = " ".join(str(error).split())[:120]
        raise ModelUnavailable(f"{MODEL} could not be fetched; offline? ({type(error).__name__}: {cause})") from error


def record_layers(model: Any, token_ids: Tensor) -> list[Layer]:
    """The linear layers of the middle block, each with the input that it got."""
    index = len(model.model.layers) // 2
    modules = model.model.layers[index].named_modules(prefix=f"layers.{index}")
    names = {module: name for name, module in modules if isinstance(module, torch.nn.Linear)}
    layers = []

    def record(module: torch.nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        layers.append(Layer.of(names[module], module.weight, module.bias, inputs[0]))

    hooks = [module.register_forward_pre_hook(record) for module in names]
    try:
        with torch.no_grad():
            model.model(token_ids)
    finally:
        for hook in hooks:
            hook.remove()
    return layers


def find_layers(path: Path | None, most: int) -> tuple[list[Layer], str, tuple[Any, Any] | None]:
    """Also says what they are, and gives the model and tokenizer if they came from one."""
    if path:
        layers = read_layers(path, most)
        real = sum(layer.has_real_input for layer in layers)
        return layers, f"{len(layers)} from {path}: {real} on its activations, {len(layers) - real} on random", None
    try:
        model, tokenizer = load_model()
    except ModelUnavailable as reason:
        return generated_layers(), f"generated data, because {reason}", None
    layers = record_layers(model, tokenizer(PROMPT, return_tensors="pt").input_ids)
    return layers, f"the middle block of {MODEL}, on its activations for a prompt", (model, tokenizer)
