"""One layer that does the work of several. Their weights become views of its own, so nothing is held twice."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from bimetal.formats import GROUP
from bimetal.nn.fusion.watch import Watch
from bimetal.nn.host_memory import return_freed_memory
from bimetal.nn.linear import Linear

JOINED_PARTS = ("weight", "weight_scale", "bias")


def takes_same_input(layers: Sequence[Linear]) -> bool:
    """Whether one quantized input serves them all."""

    def traits(layer: Linear) -> object:
        fixed = [value.tolist() for value in (layer.input_scale, layer.input_zero_point) if value is not None]
        return (
            dataclasses.replace(layer.scheme, weights=layers[0].scheme.weights),
            layer.in_features,
            layer.weight.device,
            fixed,
        )

    has_blocks = {layer.scheme.weights == "block" for layer in layers}
    return len(has_blocks) == 1 and all(traits(layer) == traits(layers[0]) for layer in layers)


def can_join(layers: Sequence[Linear]) -> bool:
    is_in_blocks = layers[0].scheme.weights == "block"
    lines_up = not is_in_blocks or all(layer.out_features % GROUP == 0 for layer in layers[:-1])
    bias_types = {layer.bias.dtype for layer in layers if layer.bias is not None}
    return lines_up and len(bias_types) <= 1 and takes_same_input(layers)


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    """Without a copy, if they already lie one after another."""
    first, end = parts[0].detach(), parts[0].data_ptr()
    for part in parts:
        is_next = part.data_ptr() == end and part.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (is_next and part.is_contiguous()):
            bits = torch.uint8 if first.itemsize == 1 else first.dtype
            return torch.cat([each.detach().view(bits) for each in parts]).view(first.dtype)
        end += part.nbytes
    return first.as_strided((sum(map(len, parts)), *first.shape[1:]), (*first.shape[1:], 1))


def _share(parts: Sequence[Tensor], watch: Watch) -> Tensor:
    """Each part stays the same object, so that whoever holds it sees what the layer uses."""
    # Wherever this is called from, a weight that could be written outside inference mode must stay so.
    with torch.inference_mode(parts[0].is_inference()):
        whole = _concatenated(parts)
        for part, view in zip(parts, whole.split_with_sizes([len(part) for part in parts]), strict=True):
            part.data = view
            watch.view(part, whole)
    return whole


def seeming_whole(part: Tensor) -> Tensor:
    """The same memory, as a storage of its own. Savers take tensors with one storage to be tied, and keep only one."""
    if type(part) is not Tensor or part.is_meta or not part.is_contiguous():
        return part
    storage, start = part.untyped_storage(), int(part.storage_offset()) * part.itemsize
    if storage.nbytes() <= part.nbytes:
        return part
    return part.new_empty(0).set_(storage[start : start + part.nbytes]).view(part.shape)


def join(layers: Sequence[Linear], watch: Watch) -> Linear:
    for layer, part in itertools.product(layers, JOINED_PARTS):
        watch.member(layer, part)
    first, is_recoded = layers[0], bool(layers[0].recoded())
    scheme = dataclasses.replace(first.scheme, weights="block" if first.scheme.weights == "block" else "channel")
    joint = Linear(first.in_features, sum(layer.out_features for layer in layers), False, "meta", scheme=scheme)
    joint.derived = first.derived.of_joint
    joint.weight = _share([layer.weight for layer in layers], watch)  # type: ignore[misc]
    if all(layer.scheme.weights != "tensor" for layer in layers):
        joint.weight_scale = _share([layer.weight_scale for layer in layers], watch)
    else:
        scales = [watch.value(layer.weight_scale).view(-1, 1).expand(layer.out_features, 1) for layer in layers]
        joint.weight_scale = joint.derived.keep("scales by channel", torch.cat(scales))
    if like := [layer.bias for layer in layers if layer.bias is not None]:
        biases = [
            layer.derived.keep("bias", like[0].new_zeros(layer.out_features)) if layer.bias is None else layer.bias
            for layer in layers
        ]
        joint.bias = torch.nn.Parameter(_share(biases, watch), requires_grad=False)
    joint.input_scale, joint.input_zero_point = first.input_scale, first.input_zero_point
    if is_recoded:
        for layer in (*layers, joint):  # the others' weights have moved
            layer.recode_()
            watch.value(layer.weight_scale)
    return_freed_memory()
    return joint
