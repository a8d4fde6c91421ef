"""The sections that set one of our calls beside one baseline: epilogue, linear and shuffled."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

import bimetal
from bimetal.tiles.aiter import WEIGHT_LAYOUT
from bimetal.tiles.config import Shape, Variant
from bimetal.tools.bench.grid import bind_ours
from bimetal.tools.bench.settings import LLAMA_8B, Record, Settings, phase_of
from bimetal.tools.output import progress
from bimetal.tools.timing import operands
from bimetal.tools.timing.contest import Contest, rest_for
from bimetal.tools.timing.operands import cold_copies, random_matrix, random_tokens, random_weight, relative_error
from bimetal.tools.timing.rig import Rig

Failures = dict[str, str]
Times = dict[str, float]
BASELINE = "baseline"
_ACTIVATIONS = {None: nn.Identity(), "relu": nn.ReLU(), "gelu": nn.GELU(approximate="tanh"), "silu": nn.SiLU()}


def comparison(
    failed: Failures, times: Times, name: str, case: str, group: str | None = None, beside: str = BASELINE
) -> Record:
    """The report gives a geometric mean for each `group`."""
    record = {"case": case, "group": group, "us": times.get(name), "failure": failed.get(name)}
    return record | {"baseline_us": times.get(beside), "baseline_failure": failed.get(beside)}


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
            contest.enter(name, bind_ours(mode, weight, copies, a, bias, activation), check)
        times = contest.run(rest=rest_for(size))
        for name in names.values():
            yield comparison(contest.failed, times, name, f"{mode}, {name}")


def _linear(x: Tensor, copies: list[Tensor], scale: Tensor | None, i: int) -> Tensor:
    return functional.linear(x, copies[i]) if scale is None else bimetal.linear(x, copies[i], scale)


def measure_linear(rig: Rig, settings: Settings) -> Iterator[Record]:
    modes = list(dict.fromkeys(mode.removesuffix("_fast") for mode in settings.modes))
    rig.compile_for(settings.shapes(weights := settings.weights or LLAMA_8B), map(rig.variant, modes))
    for n, k in progress(weights, "linear"):
        weight = random_matrix(rig, n, k, torch.bfloat16)
        ours = {mode: operands.quantized(rig, weight, mode, is_weight=True) for mode in modes}
        copies = {mode: cold_copies(ours[mode].q) for mode in modes} | {BASELINE: cold_copies(weight)}
        for m in settings.tokens:
            x, contest = random_matrix(rig, m, k, torch.bfloat16), Contest(rig, len(copies[BASELINE]))
            expected = x.float() @ weight.float().t()
            check = functools.partial(relative_error, expected=expected, tolerance=operands.QUANTIZED_TOLERANCE)
            for name in copies:
                scale = ours[name].scale if name in ours else None
                contest.enter(name, functools.partial(_linear, x, copies[name], scale), check)
            times = contest.run(rest=rest_for(m))
            for mode in modes:
                yield comparison(contest.failed, times, mode, f"{mode}, {n}x{k}, M={m}", f"{mode}, {phase_of(m)}")


def _int8(
    name: str, a: operands.Operand, copies: list[Tensor], scale: Tensor, bias: Tensor, out: Tensor, i: int
) -> Tensor:
    if name == BASELINE:
        return bimetal.gemm(a.q, copies[i], a.scale, scale, bias, out=out)
    return bimetal.gemm_a8w8_asm(a.q, copies[i], a.scale, scale, out, bias)


def measure_shuffled(rig: Rig, settings: Settings) -> Iterator[Record]:
    variants = [Variant(torch.int8, shuffle_rows=rows) for rows in (0, WEIGHT_LAYOUT[0])]
    rig.compile_for(settings.shapes(weights := settings.weights or LLAMA_8B), variants)
    for n, k in progress(weights, "shuffled"):
        weight, bias = random_weight(rig, "int8", n, k), random_matrix(rig, 1, n)
        copies = {BASELINE: cold_copies(weight.q)}
        copies["shuffled"] = [bimetal.shuffle_weight(copy, WEIGHT_LAYOUT) for copy in copies[BASELINE]]
        for m in settings.tokens:
            a, contest = random_tokens(rig, "int8", m, k), Contest(rig, len(copies[BASELINE]))
            check = functools.partial(relative_error, expected=a.real @ weight.real.t() + bias)
            for name in copies:
                out = torch.full((m, n), torch.nan, dtype=torch.bfloat16, device=rig.device)
                contest.enter(name, functools.partial(_int8, name, a, copies[name], weight.scale, bias, out), check)
            yield comparison(contest.failed, contest.run(rest=rest_for(m)), "shuffled", f"{n}x{k}, M={m}", phase_of(m))
