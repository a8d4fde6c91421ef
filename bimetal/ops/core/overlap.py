"""Whether a tensor that an op writes shares memory with itself or with one that it reads."""

from torch import Tensor


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of those that matter, innermost first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride * tensor.element_size(), size) for stride, size in pairs if size > 1)


def byte_span(tensor: Tensor) -> int:
    """From its first byte to the end of its last element."""
    spans = (stride * (size - 1) for stride, size in _dimensions(tensor))
    return tensor.element_size() + sum(spans) if tensor.numel() else 0


def check_distinct_elements(name: str, tensor: Tensor) -> None:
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


def check_no_overlap(name: str, written: Tensor, read_name: str, read: Tensor) -> None:
    start, other = written.data_ptr(), read.data_ptr()
    touches = max(start, other) < min(start + byte_span(written), other + byte_span(read))
    if touches and not _interleaves(written, read):
        raise ValueError(f"{name} shares memory with {read_name}; it must not overlap any input")
