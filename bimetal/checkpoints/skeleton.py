"""A transformers model without its weights, and the names by which it knows a checkpoint's tensors."""

import importlib.util
import json
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from bimetal.checkpoints.fp8 import OTHER_NAMES
from bimetal.checkpoints.replacing import CONFIG
from bimetal.formats import FLOAT_TYPES


def require_transformers(caller: str) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "safetensors"))):
        raise ImportError(f"{caller} needs transformers and safetensors: pip install 'bimetal[models]'")


def build_skeleton(fields: dict[str, Any], dtype: torch.dtype | None, attn_implementation: str | None) -> Any:
    """Its parameters are on the meta device. Its buffers are real, since some (RoPE's) are in no checkpoint."""
    import transformers

    if not isinstance(kind := fields.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"model_type is {kind!r}; it must be one that transformers {transformers.__version__} has")
    with tempfile.TemporaryDirectory() as folder:  # AutoConfig applies its fixes for old configs only to a file
        Path(folder, CONFIG).write_text(json.dumps(fields))
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # its validators' errors have no common base
            raise ValueError(f"transformers refuses it: {error}") from error
    dtype = dtype or (config.dtype if config.dtype in FLOAT_TYPES else torch.bfloat16)
    thread = threading.get_ident()

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:  # the hook is global
            return None
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        try:
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
                return named._from_config(config, dtype=dtype, attn_implementation=attn_implementation)
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, attn_implementation=attn_implementation, trust_remote_code=False
            )
        except KeyError as error:  # it looks up an activation or a kind of RoPE only here
            keys = [key for key, value in _leaves(fields) if error.args[:1] == (value,)] or ["a setting"]
            raise ValueError(
                f"{keys[0]} is {error}; it must be one that transformers {transformers.__version__} has"
            ) from error


def _leaves(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        yield from _leaves(value) if isinstance(value, dict) else [(key, value)]


def _conversions(model: Any) -> tuple[list[Any], list[Any]]:
    """What transformers 5 does to a checkpoint's tensors as it loads them: renamings, and the rest."""
    if not importlib.util.find_spec("transformers.conversion_mapping"):
        return [], []
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    return renamings, [each for each in conversions if not isinstance(each, WeightRenaming)]


def is_stored_in_other_shapes(model: Any) -> bool:
    """Such as experts, which the model holds fused and its usual checkpoints one by one."""
    return bool(_conversions(model)[1])


def names_in_model(model: Any, stored_names: Iterable[str]) -> dict[str, str]:
    renamings, modules = _conversions(model)[0], dict(model.named_modules(remove_duplicate=False))
    names = {}
    for stored in stored_names:
        name = stored
        for renaming in renamings:
            name = renaming.rename_source_key(name)[0]
        owner, dot, part = name.rpartition(".")
        if owner not in modules and f"{model.base_model_prefix}.{owner}" in modules:
            owner = f"{model.base_model_prefix}.{owner}"
        is_linear = isinstance(modules.get(owner), torch.nn.Linear)
        names[stored] = owner + dot + (OTHER_NAMES.get(part, part) if is_linear else part)
    return names
