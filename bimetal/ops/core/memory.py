"""The memory behind a call's tensors: it must exist, and what is written may overlap nothing."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from bimetal.backends.torch_internals import increment_versions
from bimetal.ops.core.refusals import refusal


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of those that matter, innermost first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride * tensor.element_size(), size) for stride, size in pairs if size > 1)


def _byte_span(tensor: Tensor) -> int:
    """From its first byte to the end of its last element."""
    spans = (stride * (size - 1) for stride, size in _dimensions(tensor))
    return tensor.element_size() + sum(spans) if tensor.numel() else 0


def has_own_memory(tensor: Tensor) -> bool:
    """Of a tensor subclass. One that wraps other tensors, as a DTensor or a collective's result does, has none."""
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def check_storage(name: str, tensor: Tensor) -> None:
    """What a kernel cannot be given. Sharded training frees a tensor's storage, and leaves its shape."""
    if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta and tensor.numel():
        needed = int(tensor.storage_offset()) * tensor.element_size() + _byte_span(tensor)
        if (held := tensor.untyped_storage().nbytes()) < needed:
            raise refusal(ValueError, name, f" needs {needed} bytes of storage, and has {held}; was it freed?")


def _check_distinct_elements(name: str, tensor: Tensor) -> None:
    span = tensor.element_size()
    for stride, size in _dimensions(tensor) if tensor.numel() else ():
        if stride < span:
            raise ValueError(f"{name} has strides {tensor.stride()}, so its elements share memory; they must not")
        span += stride * (size - 1)


def _interleaves(first: Tensor, second: Tensor) -> bool:
    """Whether the two are different columns of one wider matrix."""
    period = max((stride for stride, _ in _dimensions(first) + _dimensions(second)), default=0)
    if not period:
        return False
    first_width, second_width = (
        tensor.element_size() + sum(stride * (size - 1) for stride, size in _dimensions(tensor) if stride % period)
        for tensor in (first, second)
    )
    return first_width <= (second.data_ptr() - first.data_ptr()) % period <= period - second_width


def guarding_writes(
    plan: Callable[..., Any], samples: Mapping[str, object], writes: Collection[str]
) -> Callable[..., Any]:
    """Refuses each call in which a tensor that it `writes` overlaps another, and tells autograd of the write.

    `samples` are the plan's operands, as one call gave them.
    """
    names = list(samples)
    spans = {index: _byte_span(value) for index, value in enumerate(samples.values()) if isinstance(value, Tensor)}
    written = [index for index in map(names.index, writes) if index in spans]
    for index in written:
        _check_distinct_elements(names[index], cast(Tensor, samples[names[index]]))
    neighbours = [
        (index, spans[index], [(other, span) for other, span in spans.items() if other != index and span])
        for index in written
        if spans[index]
    ]

    def run(*operands: Any) -> Any:
        for index, own_span, others in neighbours:
            start = operands[index].data_ptr()
            for other, span in others:
                touches = -own_span < start - operands[other].data_ptr() < span
                if touches and not _interleaves(operands[index], operands[other]):
                    raise ValueError(f"{names[index]} shares memory with {names[other]}; it must not overlap any input")
        result = plan(*operands)
        for index in written:
            increment_versions((operands[index],))
        return result

    return run if written else plan
