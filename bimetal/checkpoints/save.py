"""save_pretrained."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from bimetal.checkpoints.compressed_tensors import quantization_config
from bimetal.checkpoints.files import read_json
from bimetal.checkpoints.replacing import CONFIG, replacing_model
from bimetal.checkpoints.skeleton import is_stored_in_other_shapes, require_transformers
from bimetal.nn.linear import Linear
from bimetal.nn.scheme import Scheme

_COMPILED = "_orig_mod"  # the child in which torch.compile's wrapper holds a module


def save_pretrained(model: Any, path: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
    """Writes a transformers model with our layers to the folder `path`, in compressed-tensors format.

    A model that is already there is replaced as a whole, once the new one has been written in full.
    """
    require_transformers("save_pretrained")
    from transformers import PreTrainedModel

    if not isinstance(model := _uncompiled(model), PreTrainedModel):
        raise TypeError(f"model is {type(model).__name__}; it must be a transformers model")
    if (folder := Path(path).expanduser()).exists() and not folder.is_dir():
        raise NotADirectoryError(f"path is {folder}, a file; it must be a folder")
    state, ignore = {_plain_name(name): tensor for name, tensor in model.state_dict().items()}, []
    layers: dict[Scheme, list[str]] = {}
    for name, module in {_plain_name(name): module for name, module in model.named_modules()}.items():
        if isinstance(module, Linear):
            layers.setdefault(module.scheme, []).append(name)
            if module.input_zero_point is not None:
                state[f"{name}.input_zero_point"] = module.input_zero_point.to(torch.int8)
        elif getattr(state.get(f"{name}.weight"), "ndim", 0) == 2 and not isinstance(module, torch.nn.Embedding):
            ignore.append(name)  # not only torch.nn.Linear: to vLLM an expert router is a "Linear" too
    if not layers:
        raise ValueError("model has no bimetal.nn.Linear; call bimetal.quantize_ on it first")
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"model's {empty[0]} is on the meta device; it must hold values")

    with replacing_model(folder) as staging:
        # from_pretrained renames tensors, but does not fuse or split them.
        as_held: dict[str, Any] = {"save_original_format": False} if is_stored_in_other_shapes(model) else {}
        model.save_pretrained(staging, state_dict=state, max_shard_size=max_shard_size, **as_held)
        config = read_json(staging / CONFIG) | {"quantization_config": quantization_config(layers, ignore)}
        if isinstance(_uncompiled(model.get_output_embeddings()), Linear):
            config["tie_word_embeddings"] = False
        (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        for shard in staging.glob("*.safetensors"):  # which safetensors makes private, whatever the umask
            shutil.copymode(staging / CONFIG, shard)


def _uncompiled(module: Any) -> Any:
    return getattr(module, _COMPILED, module)


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)
