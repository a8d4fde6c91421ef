"""The sections that set one of our calls beside one baseline: epilogue, linear and shuffled."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

import bimetal
from bimetal.formats import GROUP
from bimetal.tiles.aiter import WEIGHT_LAYOUT
from bimetal.tiles.config import Shape, Variant
from bimetal.tools.bench.grid import bind_ours
from bimetal.tools.bench.settings import LLAMA_8B, Record, Settings, phase_of
from bimetal.tools.output import progress
from bimetal.tools.timing.contest import Call, Contest, rest_for
from bimetal.tools.timing.operands import (
    QUANTIZED_TOLERANCE,
    Operand,
    cold_copies,
    quantized,
    random_matrix,
    random_tokens,
    random_weight,
    relative_error,
)
from bimetal.tools.timing.rig import Rig

BASELINE = "baseline"
_ACTIVATIONS = {
    None: torch.nn.Identity(),
    "relu": torch.nn.ReLU(),
    "gelu": torch.nn.GELU(approximate="tanh"),
    "silu": torch.nn.SiLU(),
}


def comparison(contest: Contest, times: dict[str, float], name: str, case: str, group: str | None = None) -> Record:
    """The report gives a geometric mean for each `group`."""
    return {
        "case": case,
        "group": group,
        "us": times.get(name),
        "failure": contest.failed.get(name),
        "baseline_us": times.get(BASELINE),
        "baseline_failure": contest.failed.get(BASELINE),
    }


def _bind_fused(
    mode: str, weight: Operand, copies: list[Tensor], a: Operand, bias: Tensor, activation: str | None
) -> Call:
    fast = mode == "fp8_fast"
    return lambda i: bimetal.gemm(a.q, copies[i], a.scale, weight.scale, bias, activation=activation, fast_accum=fast)


def measure_epilogue(rig: Rig, settings: Settings) -> Iterator[Record]:
    size = settings.square
    rig.compile_for([Shape(size, size, size)], map(rig.variant, settings.modes))
    for mode in progress(settings.modes, "epilogue"):
        a, weight = random_tokens(rig, mode, size, size), random_weight(rig, mode, size, size)
        copies, product = cold_copies(weight.q), a.real @ weight.real.t()
        bias = (random_matrix(rig, 1, size)[0] * size**0.5).bfloat16()  # as large as the sums, so that it is checked
        contest = Contest(rig, len(copies))
        contest.enter(BASELINE, bind_ours(mode, weight, copies, a), functools.partial(relative_error, expected=product))
        names = {activation: f"bias + {activation}" if activation else "bias" for activation in _ACTIVATIONS}
        for activation, name in names.items():
            check = functools.partial(relative_error, expected=_ACTIVATIONS[activation](product + bias))
            contest.enter(name, _bind_fused(mode, weight, copies, a, bias, activation), check)
        times = contest.run(rest=rest_for(size))
        for name in names.values():
            yield comparison(contest, times, name, f"{mode}, {name}")


def _measure_linear_weight(rig: Rig, settings: Settings, modes: list[str], n: int, k: int) -> Iterator[Record]:
    weight = random_matrix(rig, n, k, torch.bfloat16)
    operands = {mode: quantized(rig, weight, mode, GROUP) for mode in modes}
    copies = {mode: cold_copies(operand.q) for mode, operand in operands.items()} | {BASELINE: cold_copies(weight)}

    def call(name: str, x: Tensor, i: int) -> Tensor:
        if name == BASELINE:
            return functional.linear(x, copies[name][i])
        return bimetal.linear(x, copies[name][i], operands[name].scale)

    for m in settings.tokens:
        x = random_matrix(rig, m, k, torch.bfloat16)
        expected = x.float() @ weight.float().t()
        check = functools.partial(relative_error, expected=expected, tolerance=QUANTIZED_TOLERANCE)
        contest = Contest(rig, len(copies[BASELINE]))
        for name in copies:
            contest.enter(name, functools.partial(call, name, x), check)
        times = contest.run(rest=rest_for(m))
        for mode in modes:
            yield comparison(contest, times, mode, f"{mode}, {n}x{k}, M={m}", f"{mode}, {phase_of(m)}")


def measure_linear(rig: Rig, settings: Settings) -> Iterator[Record]:
    modes = list(dict.fromkeys(mode.removesuffix("_fast") for mode in settings.modes))  # linear has no fast_accum
    weights = settings.weights or LLAMA_8B
    rig.compile_for(settings.shapes(weights), map(rig.variant, modes))
    for n, k in progress(weights, "linear"):
        yield from _measure_linear_weight(rig, settings, modes, n, k)


def _measure_shuffled_weight(rig: Rig, settings: Settings, n: int, k: int) -> Iterator[Record]:
    weight = random_weight(rig, "int8", n, k)
    copies, b_scale, bias = cold_copies(weight.q), weight.scale.t(), random_matrix(rig, 1, n)
    shuffled = [bimetal.shuffle_weight(copy, WEIGHT_LAYOUT) for copy in copies]

    def call(name: str, a: Operand, out: Tensor, i: int) -> Tensor:
        if name == BASELINE:
            return bimetal.gemm(a.q, copies[i], a.scale, b_scale, bias, out=out)
        return bimetal.gemm_a8w8_asm(a.q, shuffled[i], a.scale, b_scale, out, bias)

    for m in settings.tokens:
        a = random_tokens(rig, "int8", m, k)
        check = functools.partial(relative_error, expected=a.real @ weight.real.t() + bias)
        contest = Contest(rig, len(copies))
        for name in (BASELINE, "shuffled"):
            out = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=rig.device)
            contest.enter(name, functools.partial(call, name, a, out), check)
        yield comparison(contest, contest.run(rest=rest_for(m)), "shuffled", f"{n}x{k}, M={m}", phase_of(m))


def measure_shuffled(rig: Rig, settings: Settings) -> Iterator[Record]:
    weights = settings.weights or LLAMA_8B
    variants = [Variant(torch.int8, shuffle_rows=rows) for rows in (0, WEIGHT_LAYOUT[0])]
    rig.compile_for(settings.shapes(weights), variants)
    for n, k in progress(weights, "shuffled"):
        yield from _measure_shuffled_weight(rig, settings, n, k)
