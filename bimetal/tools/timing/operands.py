"""Random operands, their cold copies, and the check of a result. All are plain torch, so they test our kernels too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bimetal.backends.cpu import quantize as cpu
from bimetal.formats import Format
from bimetal.tiles.rounding import ceil_div
from bimetal.tools.timing.rig import Rig

COLD_BYTES = 256 << 20  # several times an L2 cache
MAX_COPIES = 512  # bounds a graph's size; a weight under 512 KiB gets fewer cold bytes
TOLERANCE = 1e-2
QUANTIZED_TOLERANCE = 6e-2  # against values that were never quantized; FP8 on both sides alone gives 0.04
_WORST_OVER_TYPICAL = 25


@dataclass(frozen=True)
class Operand:
    q: Tensor
    scale: Tensor
    real: Tensor  # q * scale, in fp32


def random_matrix(rig: Rig, rows: int, cols: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(rows, cols, dtype=dtype, device=rig.device, generator=rig.generator)


def dequantize(q: Tensor, scale: Tensor, segment: tuple[int, int]) -> Tensor:
    """`segment` is the rows and columns that share a scale."""
    rows, cols = q.shape
    scale = scale.reshape(ceil_div(rows, segment[0]), ceil_div(cols, segment[1]))
    for dim, size in enumerate(q.shape):
        if 1 < scale.shape[dim] < size:
            scale = scale.repeat_interleave(segment[dim], dim).narrow(dim, 0, size)
    return q.float() * scale


def quantized(rig: Rig, x: Tensor, mode: str, is_weight: bool) -> Operand:
    weights = Format(rig.variant(mode).dtype, "block" if mode == "fp8_block" else "token")
    segment = (weights if is_weight else weights.for_inputs()).segment(*x.shape)
    q, scale = cpu.quantize(x, weights.dtype, segment, None)
    return Operand(q, scale.contiguous(), dequantize(q, scale, segment))


def random_tokens(rig: Rig, mode: str, m: int, k: int) -> Operand:
    return quantized(rig, random_matrix(rig, m, k), mode, is_weight=False)


def random_weight(rig: Rig, mode: str, n: int, k: int) -> Operand:
    return quantized(rig, random_matrix(rig, n, k), mode, is_weight=True)


def cold_copies(weight: Tensor) -> list[Tensor]:
    """So many that each has left the cache by its next turn. Weights of one shape get the same number."""
    return [weight.clone() for _ in range(min(max(2, ceil_div(COLD_BYTES, weight.numel())), MAX_COPIES))]


def relative_error(actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> float:
    """Raises if it is over `tolerance`, or if one element is far off, which a norm alone would hide."""
    if actual.shape != expected.shape:
        raise ValueError(f"wrong result: its shape is {list(actual.shape)}, not {list(expected.shape)}")
    difference = actual.float() - expected
    norms = torch.stack([difference.norm(), difference.norm(torch.inf), expected.norm()]).tolist()
    error, worst = norms[0] / norms[2], norms[1] / norms[2] * expected.numel() ** 0.5
    if not (error < tolerance and worst < _WORST_OVER_TYPICAL * tolerance):
        raise ValueError(f"wrong result: relative error {error:.2g}, and {worst:.2g} at the worst element")
    return float(error)
