"""Saving a transformers model with our layers, as compressed-tensors."""

import collections
import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bimetal.checkpoints.compressed_tensors import quantization_config
from bimetal.checkpoints.files import require_transformers
from bimetal.checkpoints.naming import conversions_of, is_converter, own_stackers, renamed, usual_stackers
from bimetal.checkpoints.replacing import CONFIG, replacing_model
from bimetal.checkpoints.sharding import gathered, is_sharded
from bimetal.checkpoints.takeover import take_over_save_pretrained
from bimetal.nn.eight_bit import EightBitLayer
from bimetal.nn.experts import Experts
from bimetal.nn.fusion.joint import seeming_whole
from bimetal.nn.layouts import layout_of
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
    if not any(isinstance(module, EightBitLayer) for module in model.modules()):
        raise ValueError("model has no bimetal.nn.Linear; call bimetal.quantize_ on it first")
    _check_holds_values(model)
    take_over_save_pretrained()
    if any(map(is_sharded, model.parameters())) and torch.distributed.get_rank():
        model.save_pretrained(folder)  # which only sends its parts to rank 0
        return
    with replacing_model(folder) as staging:
        model.save_pretrained(staging, max_shard_size=max_shard_size)
        for shard in staging.glob("*.safetensors"):  # which safetensors makes private, whatever the umask
            shutil.copymode(staging / CONFIG, shard)


@contextlib.contextmanager
def described(model: Any, state: dict[str, Tensor] | None) -> Iterator[dict[str, Any]]:
    """Within this, transformers saves the model as compressed-tensors, given the keywords that are yielded."""
    modules = {_plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    layers = {name: module for name, module in modules.items() if isinstance(module, EightBitLayer)}
    if not layers or getattr(model, "_hf_peft_config_loaded", False):  # then it saves only the adapter
        yield {}
        return
    state = {_plain_name(name): tensor for name, tensor in (state or _state_of(model)).items()}
    stacks = {}
    for name, layer in layers.items():
        own = gathered(layer, {part: state.pop(f"{name}.{part}") for part in layer.state_dict()})
        if isinstance(layer, Linear):
            state |= {f"{name}.{part}": tensor for part, tensor in _as_stored(layer, own).items()}
        else:
            stacks[name] = own
    state |= _one_by_one(model, stacks) if stacks else {}

    conversions = getattr(model, "_weight_conversions", None) or conversions_of(model)
    backwards = [each.reverse_transform() for each in reversed(conversions)]
    is_renamed = all(_travels_with_its_scale(name, backwards) for name in layers if name not in stacks)
    is_renamed &= bool(stacks) or not own_stackers(model)  # beside int8, transformers reads float experts only stacked
    settings: dict[str, Any] = {"quantization_config": _config(model, modules, backwards if is_renamed else [])}
    if is_untied := isinstance(_uncompiled(model.get_output_embeddings()), Linear):
        settings["tie_word_embeddings"] = False
    places = set()
    for name, tensor in state.items():  # of tensors that share memory, transformers would keep one and tie the rest
        if is_untied or name.rpartition(".")[0] in layers:
            state[name] = tensor.clone() if tensor.data_ptr() in places else tensor
            places.add(tensor.data_ptr())
    with patch.dict(vars(model.config), settings), patch.dict(vars(model), hf_quantizer=None):
        yield {"state_dict": state} | ({} if is_renamed else {"save_original_format": False})


def _config(model: Any, modules: dict[str, torch.nn.Module], backwards: list[Any]) -> dict[str, Any]:
    """It has each name as transformers holds it, and as it is stored, by which vLLM knows it."""
    targets, ignore = collections.defaultdict[Scheme, list[str]](list), list[str]()
    for name, module in modules.items():
        names = list(dict.fromkeys([name, renamed(f"{name}.", backwards)[:-1]]))
        if isinstance(module, EightBitLayer):
            targets[module.scheme] += names if isinstance(module, Linear) else [rf"re:{re.escape(n)}\." for n in names]
        elif getattr(getattr(module, "weight", None), "ndim", 0) == 2 and not isinstance(module, torch.nn.Embedding):
            ignore += names  # not only torch.nn.Linear: to vLLM an expert router is a "Linear" too
    # Plain transformers has no way to read a Conv1D in 8 bits, nor Llama 4's experts in floats beside 8-bit layers,
    # nor 8-bit experts that it does not know one by one.
    is_plain = not any(getattr(module, "was_transposed", False) for module in modules.values())
    is_plain &= not any(layout.takes_sorted_rows for each in modules.values() if (layout := layout_of(each)))
    is_plain &= bool(own_stackers(model)) or Experts not in map(type, modules.values())
    return quantization_config(targets, ignore, is_plain)


def _check_holds_values(model: Any) -> None:
    if not _is_offloaded(model) and (empty := [name for name, each in model.state_dict().items() if each.is_meta]):
        raise ValueError(f"model's {_plain_name(empty[0])} is on the meta device; it must hold values")


def _is_offloaded(model: Any) -> bool:
    return any(getattr(getattr(module, "_hf_hook", None), "offload", False) for module in model.modules())


def _state_of(model: Any) -> dict[str, Tensor]:
    _check_holds_values(model)
    if _is_offloaded(model):
        from accelerate.utils.modeling import get_state_dict_offloaded_model

        return get_state_dict_offloaded_model(model)  # type: ignore[no-any-return]
    return model.state_dict()  # type: ignore[no-any-return]


def _travels_with_its_scale(name: str, backwards: list[Any]) -> bool:
    """To the model's published names. If a layer does not, as when q, k and v are joined, all keep the model's own."""
    weight = f"{name}.weight"
    is_converted = any(each.rename_source_key(weight)[1] for each in backwards if is_converter(each))
    return not is_converted and renamed(f"{weight}_scale", backwards) == f"{renamed(weight, backwards)}_scale"


def _as_stored(layer: Linear, state: dict[str, Tensor]) -> dict[str, Tensor]:
    if "input_zero_point" in state:
        state["input_zero_point"] = state["input_zero_point"].to(torch.int8)
    if layer.was_transposed:
        state["weight"] = state["weight"].T.contiguous()
        if layer.scheme.weights == "block":
            state["weight_scale"] = state["weight_scale"].T.contiguous()
    return state


def _one_by_one(model: Any, stacks: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """compressed-tensors has each expert's gate, up and down as linear layers. These are views, not copies."""
    from transformers.core_model_loading import revert_weight_conversion

    # Each is given a number, and transformers unstacks the numbers, which tells its name.
    pieces, numbers = list[dict[str, Tensor]](), {}
    for name, state in stacks.items():
        for weight, count in zip(Experts._weight_names, (2, 1), strict=True):
            start, suffixes = len(pieces), {"weight": "", "weight_scale": "_scale", "bias": "_bias"}
            parts = {part: state[weight + suffix] for part, suffix in suffixes.items() if weight + suffix in state}
            for index in range(len(state[weight]) * count):
                pieces.append({part: each[index // count].chunk(count)[index % count] for part, each in parts.items()})
                if (input_scale := state.get(f"{weight}_input_scale")) is not None:
                    pieces[-1]["input_scale"] = input_scale.clone()
            numbers[f"{name}.{weight}"] = torch.arange(start, len(pieces)).view(-1, count, 1)
    stackers = SimpleNamespace(_weight_conversions=own_stackers(model) or usual_stackers(), config=model.config)
    return {
        name.removesuffix("weight") + part: seeming_whole(tensor)
        for name, number in revert_weight_conversion(stackers, numbers).items()  # type: ignore[arg-type]
        for part, tensor in pieces[int(number)].items()
    }


def _uncompiled(module: Any) -> Any:
    return getattr(module, _COMPILED, module)


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)
