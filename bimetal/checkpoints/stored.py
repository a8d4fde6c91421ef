"""A stored weight and its scales, on their way into a layer.

On the way, every scale has one row for each row of the weight. Whatever splits, joins or reorders the weight's rows can
then do the same to its scales.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bimetal.formats import FLOAT_TYPES, GROUP, count_groups
from bimetal.nn.eight_bit import scale_fault
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.refusals import one_of, shape_error

Parts = dict[str, Tensor]  # by their names in a Linear

# Despite its name, weight_scale_inv multiplies.
_SPELLINGS = {
    "weight_scale": ("weight_scale", "weight_scale_inv", "scale", "scale_inv"),
    "input_scale": ("input_scale", "activation_scale"),
    "input_zero_point": ("input_zero_point",),
    "weight_zero_point": ("weight_zero_point",),
}
_EXPONENT_TYPES = (torch.float8_e8m0fnu, torch.uint8)
_SCALE_TYPES = (*FLOAT_TYPES, *_EXPONENT_TYPES)


def stem_of(weight_name: str) -> str:
    """What the names of its scales begin with: `q_proj.` for `q_proj.weight`, and `down_proj_` for `down_proj`."""
    return weight_name.removesuffix("weight") if weight_name.endswith(".weight") else f"{weight_name}_"


class Stored(NamedTuple):
    names: dict[str, str]  # of its parts
    parts: Parts  # on the meta device

    @classmethod
    def find(cls, tensors: Mapping[str, Tensor], name: str) -> "Stored":
        names = {"weight": name}
        for part, spellings in _SPELLINGS.items():
            found = [key for spelling in spellings if (key := stem_of(name) + spelling) in tensors]
            if len(found) > 1:
                raise ValueError(f"{found[0]} and {found[1]} are both stored; only one may be")
            if found:
                names[part] = found[0]
        return cls(names, {part: tensors[key] for part, key in names.items()})

    @property
    def is_8_bit(self) -> bool:
        return self.parts["weight"].itemsize == 1

    def check(self, read: Callable[[str], Tensor], scheme: Scheme | None) -> None:
        """That it has the parts that the scheme needs, and none that would have changed its result."""
        weight = self.parts["weight"]
        if weight.dtype not in (dtypes := [scheme.dtype] if scheme else (*FLOAT_TYPES, torch.float64)):
            given = one_of([weight.dtype])
            raise ValueError(f"{self.names['weight']} is {given}; by the config it must be {one_of(dtypes)}")
        for part in _SPELLINGS:
            if part in _needed(scheme) and part not in self.parts:
                raise ValueError(f"the tensor {stem_of(self.names['weight'])}{part} is missing")
            if part.endswith("scale") and part in _needed(scheme) and self.parts[part].dtype not in _SCALE_TYPES:
                raise ValueError(f"{self.names[part]} is {one_of([self.parts[part].dtype])}; it must hold floats")
            # Some writers store the zero points of symmetric schemes too.
            is_extra = part in self.parts and part not in _needed(scheme)
            if is_extra and (not part.endswith("zero_point") or read(self.names[part]).float().any()):
                raise ValueError(f"{self.names[part]} is stored, but by the config that layer has no {part}")

    def read(self, read: Callable[[str], Tensor], scheme: Scheme | None, is_transposed: bool) -> Parts:
        """The weight is as stored, `[..., K, N]` if `is_transposed`. The rest are `[..., N, groups]`."""
        parts = {"weight": (weight := read(self.names["weight"]))}
        for part in _needed(scheme):
            assert scheme
            name, tensor = self.names[part], read(self.names[part])
            if part == "weight_scale" and tensor.dtype in _EXPONENT_TYPES:
                tensor = tensor.view(torch.float8_e8m0fnu).float()
            if fault := scale_fault(part, tensor):
                raise ValueError(stem_of(self.names["weight"]) + fault)
            granularity = scheme.weights if part == "weight_scale" else "tensor"
            tensor = _shaped(name, tensor.float(), granularity, weight.shape, is_transposed)
            parts[part] = _by_rows(tensor, granularity, weight.mT if is_transposed else weight)
        return parts


def _needed(scheme: Scheme | None) -> list[str]:
    if scheme is None or scheme.inputs != "static":
        return ["weight_scale"] if scheme else []
    return ["weight_scale", "input_scale"] + ["input_zero_point"] * scheme.asymmetric


def _shaped(name: str, scale: Tensor, granularity: str, stored_shape: torch.Size, is_transposed: bool) -> Tensor:
    """Writers differ on whether one scale is [], [1] or [1, 1], and a channel's [N] or [N, 1]."""
    *experts, rows, cols = stored_shape
    shape = {
        "tensor": [*experts, 1, 1] if scale.numel() > 1 else [1, 1],
        "channel": [*experts, 1, cols] if is_transposed else [*experts, rows, 1],
        "block": [*experts, count_groups(rows), count_groups(cols)],
    }[granularity]
    if list(scale.squeeze().shape) != [size for size in shape if size != 1]:
        raise shape_error(name, scale, str(shape))
    return scale.reshape(shape).mT if is_transposed else scale.reshape(shape)


def _by_rows(scale: Tensor, granularity: str, weight: Tensor) -> Tensor:
    if granularity == "block":
        return scale.repeat_interleave(GROUP, -2)[..., : weight.shape[-2], :]
    return scale.expand(*weight.shape[:-1], 1)


def quantized(parts: Parts, scheme: Scheme, dtype: torch.dtype, device: torch.device) -> Parts:
    """A weight of the scheme's dtype stays as it is. A float one is first rounded to `dtype`, as a float model's is."""
    scheme.check_runs_on(device)
    if parts["weight"].dtype == scheme.dtype:
        return parts
    weight = parts["weight"].to(device)
    if (scale := parts.get("weight_scale")) is None:
        weight = weight.to(dtype)
    else:
        weight = weight.float()
        for columns, each in zip(
            weight.split(GROUP if scale.shape[-1] > 1 else weight.shape[-1], -1),
            scale.to(device).split(1, -1),
            strict=True,
        ):
            columns *= each
    q, scale = scheme.quantize(weight)
    return {"weight": q, "weight_scale": _by_rows(scale, scheme.weights, q)}


def for_layer(name: str, parts: Parts, scheme: Scheme) -> Parts:
    """In the shapes that a layer holds. Where rows or experts had input scales of their own, the largest serves all."""
    scale = parts["weight_scale"]
    if scheme.weights == "block":
        scale = scale[..., ::GROUP, :]
        if not torch.equal(_by_rows(scale, "block", parts["weight"]), parts["weight_scale"]):
            raise ValueError(f"{name} is made of parts of stored blocks of scales; it must be made of whole ones")
    state = {"weight": parts["weight"], "weight_scale": scale[0] if scheme.weights == "tensor" else scale}
    return state | {part: parts[part].max()[None] for part in _needed(scheme)[1:]}
