"""Moves a checkpoint's tensors into a model, checking each against what its place needs."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor

from bimetal.checkpoints.compressed_tensors import unsupported
from bimetal.checkpoints.files import StoredTensors
from bimetal.formats import FLOAT_TYPES
from bimetal.nn.linear import Linear, scale_fault
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.refusals import one_of, shape_error

_ZERO_POINT_TYPES = (torch.int8, torch.int32)


def _read(tensors: StoredTensors, name: str, like: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    tensor, stored = tensors.read(name), tensors.stored_name(name)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{stored} is {one_of([tensor.dtype])}; by the config it must be {one_of(dtypes)}")
    # Writers differ on whether one scale is [], [1] or [1, 1], and a channel's [N] or [N, 1].
    if tensor.squeeze().shape != like.squeeze().shape or (name.endswith("weight") and tensor.shape != like.shape):
        raise shape_error(stored, tensor, str(list(like.shape)))
    return tensor.reshape(like.shape)


def read_layer(tensors: StoredTensors, name: str, empty: Any, scheme: Scheme, device: torch.device) -> Linear:
    layer = Linear(
        empty.in_features, empty.out_features, empty.bias is not None, "meta", empty.weight.dtype, scheme=scheme
    )
    state = {}
    for part, like in layer.state_dict().items():
        dtypes = {"weight": (scheme.dtype,), "input_zero_point": _ZERO_POINT_TYPES}.get(part, FLOAT_TYPES)
        tensor = _read(tensors, f"{name}.{part}", like, dtypes)
        if fault := scale_fault(part, tensor):
            raise ValueError(f"{name}.{fault}")
        state[part] = tensor.to(device, like.dtype, copy=True)
    layer.load_state_dict(state, assign=True)
    return layer


def quantize_layer(tensors: StoredTensors, name: str, empty: Any, scheme: Scheme, device: torch.device) -> Linear:
    layer = torch.nn.Linear(empty.in_features, empty.out_features, empty.bias is not None, "meta", empty.weight.dtype)
    state = {
        part: _read(tensors, f"{name}.{part}", like, FLOAT_TYPES).to(device, like.dtype)
        for part, like in layer.state_dict().items()
    }
    layer.load_state_dict(state, assign=True)
    return Linear.from_float(layer, scheme)


def read_the_rest(tensors: StoredTensors, model: Any, device: torch.device) -> None:
    """Fills everything outside our layers. Tied weights stay tied, unless the checkpoint has different values."""
    tied: dict[int, list[str]] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), Linear):
            tied.setdefault(id(tensor), []).append(name)
    in_fp32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for names in tied.values():
        like, shared = state[names[0]], None
        dtype = torch.float32 if any(pattern in names[0] for pattern in in_fp32) else like.dtype
        for name in sorted(names, key=lambda name: name not in tensors):
            value = shared
            if name in tensors or shared is None:
                value = _read(tensors, name, like, FLOAT_TYPES if like.is_floating_point() else (like.dtype,))
                value = value.to(device, dtype, copy=True)
                value = torch.nn.Parameter(value, False) if isinstance(like, torch.nn.Parameter) else value
                shared = value if shared is None else shared
                value = shared if value is shared or torch.equal(value, shared) else value
            owner, _, part = name.rpartition(".")
            setattr(model.get_submodule(owner), part, value)


def check_no_quantized_experts(tensors: StoredTensors) -> None:
    for name in sorted(tensors.unread):
        if "experts" in name.split(".") and tensors.is_8_bit(name):
            raise unsupported(f"quantized experts ({name})")


def check_leftovers(tensors: StoredTensors, model: Any) -> None:
    """One in a linear layer would have changed its result. Others, such as another task's head, get a warning."""
    modules, unused = dict(model.named_modules()), []
    harmless = [r"rotary_emb\.inv_freq$", r"position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
    for name in sorted(tensors.unread):
        owner, _, part = name.rpartition(".")
        if isinstance(modules.get(owner), Linear | torch.nn.Linear):
            # Older compressed-tensors also wrote the zero points of symmetric schemes.
            if not part.endswith("zero_point") or tensors.read(name).float().any():
                raise ValueError(f"{tensors.stored_name(name)} is stored, but by the config that layer has no {part}")
        elif not any(re.search(pattern, name) for pattern in harmless):
            unused.append(name)
    if unused:
        warnings.warn(f"the model has no place for {len(unused)} stored tensors, such as {unused[0]}", stacklevel=4)
