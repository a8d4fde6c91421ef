"""Tensor and expert parallelism. transformers makes a weight a DTensor, and its scales follow it as plain tensors."""

from typing import Any

import torch
from torch import Tensor

from bimetal.formats import GROUP
from bimetal.nn.eight_bit import EightBitLayer


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "placements")


def _placements(weight: Any, shape: tuple[int, ...]) -> list[Any]:
    """Along a dimension in which there is one scale, every rank has it."""
    from torch.distributed.tensor import Replicate

    is_split = len(shape) == weight.dim()
    return [each if is_split and shape[getattr(each, "dim", 0)] > 1 else Replicate() for each in weight.placements]


def keep_own_parts(model: torch.nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """This rank's part of each. Scales were found from whole rows, so that they are those of the unsharded model."""
    own = dict(state)
    for name, tensor in state.items():
        owner, _, part = name.rpartition(".")
        layer = model.get_submodule(owner)
        if not is_sharded(like := getattr(layer, part)):
            continue
        own[name] = _own_part(tensor, like, like.placements)
        if isinstance(layer, EightBitLayer) and part in layer._weight_names:
            for each in like.placements if layer.scheme.weights == "block" else ():
                dim, step = getattr(each, "dim", None), GROUP * getattr(each, "split_factor", 1)
                if dim is not None and dim % like.dim() >= like.dim() - 2 and own[name].shape[dim] % step:
                    raise ValueError(
                        f"{name} is cut to {list(own[name].shape)}; with block scales it must be cut between blocks"
                    )
            scale = state[f"{name}_scale"]
            own[f"{name}_scale"] = _own_part(scale, like, _placements(like, scale.shape))
            setattr(layer, f"{part}_scale", own[f"{name}_scale"])  # transformers checks it against the shape there
    return own


def _own_part(tensor: Tensor, like: Any, placements: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, placements, src_data_rank=None).to_local().clone()


def gathered(layer: EightBitLayer, state: dict[str, Any]) -> dict[str, Tensor]:
    """A layer's state, whole. Every rank must call this."""
    whole = dict(state)
    for part, tensor in state.items():
        if is_sharded(tensor) and part in layer._weight_names:
            shape = layer.scheme.weight_format.scale_shape(tensor.shape)
            codes = tensor.to_local().view(torch.int8)  # not every backend carries FP8
            whole[part] = _joined(codes, tensor, tensor.placements, tensor.shape).view(tensor.dtype)
            whole[f"{part}_scale"] = _joined(state[f"{part}_scale"], tensor, _placements(tensor, shape), shape)
        elif is_sharded(tensor):
            whole[part] = tensor.full_tensor().cpu()
    return whole


def _joined(local: Tensor, like: Any, placements: Any, shape: tuple[int, ...]) -> Tensor:
    from torch.distributed.tensor import DTensor

    whole = torch.empty(shape, device="meta")
    return (
        DTensor.from_local(local, like.device_mesh, placements, shape=whole.shape, stride=whole.stride())
        .full_tensor()
        .cpu()
    )
