"""What a quantized operand is."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
BYTE_TYPES = (torch.int8, *FP8_TYPES)

GROUP = 128  # the elements of a row that share a scale in a group, and the rows that do in a block
GRANULARITIES = ("tensor", "token", "group", "block")  # a weight's channel is its "token": one row
GATES = ("silu", "gelu", "swiglu_oai")  # the activations of a gated op


def count_groups(size: int) -> int:
    return (size + GROUP - 1) // GROUP


class Format(NamedTuple):
    dtype: torch.dtype
    granularity: str = "token"  # what shares a scale
    has_zero_point: bool = False
    shuffle_rows: int = 0  # R of a weight in shuffle_weight's (R, 16) layout
    largest_code: int | None = None  # where it is to be less than the dtype's own
    spans_zero: bool = True  # whether the range that a zero point is fitted to is widened to include 0

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """For a tensor of this shape."""
        if self.granularity == "block":
            return (*shape[:-2], count_groups(shape[-2]), count_groups(shape[-1]))
        if self.granularity == "tensor":
            return (1,)
        return (*shape[:-1], count_groups(shape[-1]) if self.granularity == "group" else 1)

    def segment(self, rows: int, cols: int) -> tuple[int, int]:
        """The part of such a matrix that one scale covers."""
        segments = {"tensor": (rows, cols), "token": (1, cols), "group": (1, GROUP), "block": (GROUP, GROUP)}
        return segments[self.granularity]

    def for_inputs(self) -> "Format":
        """What the input of a weight in this format is quantized to, unless its scale is fixed."""
        return Format(self.dtype, "group" if self.granularity == "block" else "token")


def weight_format(weight: Tensor, scale: object, prefers_blocks: bool, shuffle_rows: int = 0) -> Format:
    """Read from the scale's shape. [1, 32] fits a 32x4096 weight both as blocks and as channels: the caller decides."""
    granularity = "tensor"
    if isinstance(scale, Tensor) and scale.numel() != 1:
        n, k = weight.shape[-2:]
        blocks = count_groups(n), count_groups(k)
        has_blocks = tuple(scale.shape[-2:]) == blocks and (prefers_blocks or (n != blocks[0] and n != blocks[1]))
        granularity = "block" if has_blocks else "token"
    return Format(weight.dtype, granularity, False, shuffle_rows)


def per_expert_shapes(weight: Tensor) -> list[tuple[int, ...]]:
    return [(len(weight), *[1] * ones) for ones in range(3)]


def experts_format(weight: Tensor, scale: object, prefers_blocks: bool) -> Format:
    """The same for `[E, N, K]`. One scale for each expert is never read as channels or blocks."""
    is_per_expert = isinstance(scale, Tensor) and tuple(scale.shape) in per_expert_shapes(weight)
    return weight_format(weight, None if is_per_expert else scale, prefers_blocks)
