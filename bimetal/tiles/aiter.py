"""Which of AITER's objects, if any, does a call. They check nothing, so every limit is checked here."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from bimetal.backends.amd.aiter_manifest import AiterGemm, listed_objects
from bimetal.backends.amd.aiter_objects import ObjectUnavailableError, find_object
from bimetal.backends.kernel_args import dtype_name
from bimetal.backends.targets import Target
from bimetal.tiles.rounding import ceil_div, round_up

WEIGHT_LAYOUT, PRESENT_LAYOUT = (32, 16), (16, 16)  # of AITER's earlier call, and of its present ones
MAX_SPLIT_K = 30
_MAX_GRID_ROWS = 65535


class Request(NamedTuple):
    """What a call says beside its tensors."""

    weight_layout: tuple[int, int]
    slices: int = 1
    tile: tuple[int, int] | None = None
    symbol: str = ""


@dataclass(frozen=True)
class AiterCall:
    """What the choice depends on. The defaults describe an int8 call as AITER documents it."""

    m: int
    n: int
    k: int
    row_bytes: tuple[int, int, int]  # from one row to the next in A, B and out
    request: Request
    dtype: torch.dtype = torch.int8
    out_dtype: torch.dtype = torch.bfloat16
    has_aligned_rows: bool = True  # the matrices have dense, distinct rows that start at multiples of 16 bytes
    scale_orders: Collection[str] = ("m", "n")  # the manifest's orders in which the scales are dense float32
    has_bias: bool = False
    has_plain_bias: bool = True  # dense float32, or none


@dataclass(frozen=True)
class AiterChoice:
    gemm: AiterGemm | None  # None where our own kernel runs
    reasons: tuple[str, ...]


def _slice_rules(gemm: AiterGemm, k: int, slices: int) -> Iterator[tuple[bool, str]]:
    tile_k, (least, most) = gemm.tile[2], gemm.slices
    allowed = f"{least} to {most}" if least < most else least
    yield least <= slices <= most, f"splitK asks for {slices} slices of K, and it takes {allowed}"
    yield gemm.ks == "count" or slices.bit_count() == 1, "the number of slices must be a power of 2"
    multiple = tile_k if gemm.short_last_slice else tile_k * slices
    yield k % multiple == 0, f"K must be a multiple of {multiple}"
    last = k - round_up(ceil_div(k, slices), tile_k) * (slices - 1)
    yield last >= gemm.least_slice_k, f"the last slice of K would have {max(last, 0)}, and needs {gemm.least_slice_k}"


def _memory_rules(gemm: AiterGemm, call: AiterCall) -> Iterator[tuple[bool, str]]:
    yield call.has_aligned_rows, "the rows of A, B and out must be dense and aligned to 16 bytes"
    unpadded = {"lda": call.k, "ldb": call.k, "ldc": call.n * call.out_dtype.itemsize}
    for (name, size), given in zip(unpadded.items(), call.row_bytes, strict=True):
        yield name in gemm.arguments or given == size, f"it takes no {name}, so rows may not be padded"
    for order in (gemm.a_scale_order, gemm.b_scale_order):
        yield order in call.scale_orders, f"it needs dense float32 scales, in the order {order}"
    yield "bias" in gemm.arguments or not call.has_bias, "it takes no bias"
    yield call.has_plain_bias, "the bias must be dense float32"
    yield max(call.row_bytes) <= gemm.max_row_bytes, f"a row may span at most {gemm.max_row_bytes} bytes"
    # The offsets of the rows that fill up the last tile must not wrap around into the tensor either.
    tile_m = gemm.tile[0]
    rows = (round_up(call.m, tile_m), call.n, round_up(call.m, tile_m))
    largest = max(count * size for count, size in zip(rows, call.row_bytes, strict=True))
    yield largest <= gemm.max_tensor_bytes, f"a tensor may span at most {gemm.max_tensor_bytes} bytes"
    yield call.m <= _MAX_GRID_ROWS * tile_m, f"M may be at most {_MAX_GRID_ROWS * tile_m}"


def _rules(gemm: AiterGemm, call: AiterCall) -> Iterator[tuple[bool, str]]:
    (tile_m, tile_n, _), request = gemm.tile, call.request
    yield request.symbol in ("", gemm.symbol), "kernelName is not its symbol"
    yield request.tile in (None, (tile_m, tile_n)), f"its tile is {tile_m}x{tile_n}, not sub_m x sub_n"
    yield call.out_dtype == gemm.out_dtype, f"it writes only {dtype_name(gemm.out_dtype)}"
    yield call.m > 0 and call.n > 0, "the output is empty"
    yield call.n % tile_n == 0, f"N must be a multiple of {tile_n}"
    yield from _slice_rules(gemm, call.k, request.slices)
    yield from _memory_rules(gemm, call)


def grid(gemm: AiterGemm, call: AiterCall) -> tuple[int, int]:
    return call.n // gemm.tile[1] * call.request.slices, ceil_div(call.m, gemm.tile[0])


def _rows_loaded(gemm: AiterGemm, call: AiterCall, target: Target) -> int:
    """Of A and B, by the busiest compute unit."""
    width, height = grid(gemm, call)
    return ceil_div(width * height, target.processors) * (gemm.tile[0] + gemm.tile[1])


def select_object(call: AiterCall, target: Target) -> AiterChoice:
    """The reasons say where the chosen object is, or else why each was passed over. It needs no GPU."""
    layout, reasons = call.request.weight_layout, []
    wanted = (target.name, call.dtype, layout)
    objects = [gemm for gemm in listed_objects() if (gemm.arch, gemm.dtype, gemm.weight_layout) == wanted]
    for gemm in sorted(objects, key=lambda gemm: _rows_loaded(gemm, call, target)):
        fault = next((fault for holds, fault in _rules(gemm, call) if not holds), None)
        if fault is None:
            try:
                return AiterChoice(gemm, (f"it loads the least of those that fit, and is at {find_object(gemm)[0]}",))
            except ObjectUnavailableError as error:
                fault = str(error)
        reasons.append(f"{gemm.file}: {fault}")
    absence = f"the manifest has no object for {target.name} that takes {dtype_name(call.dtype)} in layout {layout}"
    return AiterChoice(None, tuple(reasons or [absence]))
