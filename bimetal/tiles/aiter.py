"""Which of AITER's objects, if any, can do a gemm_a8w8_asm call. They check nothing, so every limit is checked here."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from bimetal.backends.amd.aiter_manifest import AiterGemm, listed_objects
from bimetal.backends.amd.aiter_objects import ObjectUnavailableError, find_object
from bimetal.backends.targets import Target
from bimetal.tiles.rounding import ceil_div

WEIGHT_LAYOUT = (32, 16)
MAX_SPLIT_K = 30
_MAX_GRID_ROWS = 65535


@dataclass(frozen=True)
class AiterCall:
    """What the choice depends on. The defaults describe a call as AITER documents it."""

    m: int
    n: int
    k: int
    row_bytes: tuple[int, int, int]  # from one row to the next in A, B and out
    sub_m: int = 128
    sub_n: int = 128
    split_k: int = 0  # log2 of the slices
    out_dtype: torch.dtype = torch.bfloat16
    has_aligned_rows: bool = True  # the matrices have dense, distinct rows that start at multiples of 16 bytes
    has_plain_vectors: bool = True  # the scales and any bias are dense float32, with an element per row or column

    @property
    def slices(self) -> int:
        return 1 << self.split_k


@dataclass(frozen=True)
class AiterChoice:
    gemm: AiterGemm | None  # None where our own kernel runs
    reasons: tuple[str, ...]


def _rules(gemm: AiterGemm, call: AiterCall) -> Iterator[tuple[bool, str]]:
    (tile_m, tile_n, tile_k), (least, most) = gemm.tile, gemm.slices
    yield gemm.weight_layout == WEIGHT_LAYOUT, f"it needs the weight layout {gemm.weight_layout}"
    yield (call.sub_m, call.sub_n) == (tile_m, tile_n), f"its tile is {tile_m}x{tile_n}, not sub_m x sub_n"
    allowed = f"{least} to {most}" if least < most else least
    yield least <= call.slices <= most, f"splitK asks for {call.slices} slices of K, and it takes {allowed}"
    yield call.out_dtype == torch.bfloat16, "it writes only bfloat16"
    yield call.m > 0 and call.n > 0, "the output is empty"
    yield call.n % tile_n == 0, f"N must be a multiple of {tile_n}"
    yield call.k % (tile_k * call.slices) == 0, f"K must be a multiple of {tile_k * call.slices}"
    yield call.k >= gemm.least_slice_k * call.slices, f"K must be at least {gemm.least_slice_k * call.slices}"
    yield call.has_aligned_rows, "the rows of A, B and out must be dense and aligned to 16 bytes"
    yield call.has_plain_vectors, "the scales and bias must be dense float32, with an element per row or column"
    yield max(call.row_bytes) <= gemm.max_row_bytes, f"a row may span at most {gemm.max_row_bytes} bytes"
    # The offsets of the rows that fill up the last tile must not wrap around into the tensor either.
    grid_rows = ceil_div(call.m, tile_m)
    rows = (grid_rows * tile_m, call.n, grid_rows * tile_m)
    largest = max(count * size for count, size in zip(rows, call.row_bytes, strict=True))
    yield largest <= gemm.max_tensor_bytes, f"a tensor may span at most {gemm.max_tensor_bytes} bytes"
    yield grid_rows <= _MAX_GRID_ROWS, f"M may be at most {_MAX_GRID_ROWS * tile_m}"


def select_object(call: AiterCall, target: Target) -> AiterChoice:
    """The reasons say where the chosen object is, or else why each was passed over. It needs no GPU."""
    reasons = []
    for gemm in (gemm for gemm in listed_objects() if gemm.arch == target.name):
        fault = next((fault for holds, fault in _rules(gemm, call) if not holds), None)
        if fault is None:
            try:
                return AiterChoice(gemm, (f"the first in the manifest that fits, found at {find_object(gemm)[0]}",))
            except ObjectUnavailableError as error:
                fault = str(error)
        reasons.append(f"{gemm.file}: {fault}")
    return AiterChoice(None, tuple(reasons) or (f"the manifest has no object for {target.name}",))
