"""The sections on kernels that only stream memory: bandwidth and quantize."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import bimetal
from bimetal.backends.cpu.numbers import LARGEST
from bimetal.backends.kernel_args import dtype_name
from bimetal.formats import GRANULARITIES, Format
from bimetal.tiles.rounding import ceil_div
from bimetal.tools.bench.comparisons import BASELINE, comparison
from bimetal.tools.bench.settings import Record, Settings
from bimetal.tools.output import progress
from bimetal.tools.timing.contest import Call, Check, Contest
from bimetal.tools.timing.operands import QUANTIZED_TOLERANCE, dequantize, random_matrix, relative_error
from bimetal.tools.timing.rig import Rig

_HEAD_DIM = 128
_TOKENS_PER_SEQUENCE = (1, 64)


class _Case(NamedTuple):
    name: str
    call: Call
    check: Check
    bytes_moved: dict[str, int]  # by a note on how they were counted


def _dtypes(rig: Rig, settings: Settings) -> list[torch.dtype]:
    return list(dict.fromkeys(rig.variant(mode).dtype for mode in settings.modes))


def _check_quantized(x: Tensor, segment: tuple[int, int], results: tuple[Tensor, ...]) -> float:
    q, scale, *zero_point = results
    q = q.float() - zero_point[0] if zero_point else q
    return relative_error(dequantize(q, scale, segment), x.float(), QUANTIZED_TOLERANCE)


def check_copied(source: Tensor, result: Tensor) -> float:
    if not torch.equal(result, source):
        raise ValueError("wrong result: it differs from what was to be copied")
    return 0


def _quantizer_cases(x: Tensor, dtypes: list[torch.dtype]) -> Iterator[_Case]:
    rows, cols = x.shape

    def case(name: str, run: Callable[[], object], segment: tuple[int, int], scale_bytes: int = 4) -> _Case:
        least = x.nbytes + x.numel() + scale_bytes * ceil_div(rows, segment[0]) * ceil_div(cols, segment[1])
        # No element can be written until the peak of all is known.
        counts = {", one read counted": least, ", both reads counted": least + x.nbytes}
        check = functools.partial(_check_quantized, x, segment)
        return _Case(name, lambda _: run(), check, counts if name.endswith("tensor") else {"": least})

    for dtype in dtypes:
        quantize = functools.partial(bimetal.quantize, x, dtype)
        for granularity in GRANULARITIES:
            segment = Format(dtype, granularity).segment(rows, cols)
            yield case(f"{dtype_name(dtype)} per {granularity}", functools.partial(quantize, granularity), segment)
        scale = x.abs().max().float().reshape(1) / LARGEST[dtype]
        yield case(f"{dtype_name(dtype)} static", functools.partial(quantize, "tensor", scale), (rows, cols))
    yield case("int8 asymmetric", functools.partial(bimetal.quantize_asymmetric, x), (1, cols), scale_bytes=8)


def _merge_case(x: Tensor, tokens: int) -> _Case:
    """Every sequence is decoding, so every row is copied."""
    rows, cols = x.shape
    starts = torch.arange(0, rows + 1, tokens, dtype=torch.int32, device=x.device)
    encoder, decoder, this_time = (torch.full_like(starts[1:], length) for length in (0, 1, tokens))
    merged = torch.zeros_like(x)
    return _Case(
        f"merge, sequences of {tokens}",
        lambda _: bimetal.merge_prefill_decode_output(
            merged, x, encoder, decoder, this_time, starts, cols // _HEAD_DIM, _HEAD_DIM, tokens
        ),
        functools.partial(check_copied, x),
        {"": 2 * x.nbytes},
    )


def measure_bandwidth(rig: Rig, settings: Settings) -> Iterator[Record]:
    """The baseline is the time that a copy would take to move as many bytes."""
    x = random_matrix(rig, settings.stream_bytes // (2 * settings.square), settings.square, torch.bfloat16)
    copy = torch.empty_like(x)
    cases = [*_quantizer_cases(x, _dtypes(rig, settings)), *(_merge_case(x, count) for count in _TOKENS_PER_SEQUENCE)]
    contest = Contest(rig, launches=4)
    contest.enter(BASELINE, lambda _: copy.copy_(x), functools.partial(check_copied, x))
    for case in progress(cases, "bandwidth"):
        contest.enter(case.name, case.call, case.check)
    times = contest.run()
    for case in cases:
        for note, count in case.bytes_moved.items():
            record = comparison(contest.failed, times, case.name, case.name + note) | {"bytes": count}
            if BASELINE in times:
                record["baseline_us"] = round(times[BASELINE] * count / (2 * x.nbytes), 3)
            yield record


def quantize_in_torch(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = LARGEST[dtype]
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
    quotients = (x.float() / scale).clamp(-largest, largest)
    return (quotients.round() if dtype == torch.int8 else quotients).to(dtype), scale


def measure_quantize(rig: Rig, settings: Settings) -> Iterator[Record]:
    """The input is not cold, since the layer before has just written it."""
    quantizers = {"ours": bimetal.quantize, BASELINE: torch.compile(quantize_in_torch, dynamic=False, fullgraph=True)}

    def call(name: str, x: Tensor, dtype: torch.dtype, _: int) -> object:
        return quantizers[name](x, dtype)

    k = settings.square
    for dtype, m in progress([(dtype, m) for dtype in _dtypes(rig, settings) for m in (1, 64, k)], "quantize"):
        x, contest = random_matrix(rig, m, k, torch.bfloat16), Contest(rig, launches=64)
        for name in quantizers:
            contest.enter(name, functools.partial(call, name, x, dtype), functools.partial(_check_quantized, x, (1, k)))
        yield comparison(contest.failed, contest.run(), "ours", f"{dtype_name(dtype)}, M={m}, K={k}")
