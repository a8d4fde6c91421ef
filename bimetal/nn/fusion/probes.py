"""Tells a norm, an activation, a gate or a harmless decorator by what it does, however it is named or written."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu.activations import activate, gated, rms_norm
from bimetal.formats import GATES
from bimetal.nn.fusion.source import with_body


def _agree(actual: object, expected: Tensor, dtype: torch.dtype) -> bool:
    if not isinstance(actual, Tensor) or (actual.shape, actual.dtype) != (expected.shape, dtype):
        return False
    tolerance = 1e-5 if dtype == torch.float32 else 2**-5
    return torch.allclose(actual.float(), expected, rtol=tolerance, atol=tolerance / 5)


def _rows(cols: int) -> Tensor:
    """From far below any eps to far above it, and with means that are not 0."""
    values = torch.randn(2, 6, cols, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    return (values + 0.5) * values.new_tensor([1e-5, 1e-3, 0.1, 1, 30, 1e4])[:, None]


def _tried(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            return function(*arguments)
    except Exception:  # then it is not what we are looking for
        return None


def activation_of(function: Callable[[Tensor], Any]) -> str | None:
    """Its name for the gated ops. The exact gelu is not one of them."""
    if isinstance(function, torch.nn.Module) and [*function.parameters(), *function.buffers(), *function.children()]:
        return None
    x = _rows(256)
    result = _tried(function, x.clone())
    return next((name for name in ("silu", "gelu") if _agree(result, activate(x, name), x.dtype)), None)


def gate_of(function: Callable[[Tensor], Any]) -> tuple[str, bool] | None:
    """Its name for the gated ops, and whether it takes gates and ups in turn."""
    x = _rows(256).flatten(0, 1)
    for is_interleaved, given in ((False, x), (True, torch.stack(x.chunk(2, -1), -1).flatten(1))):
        result = _tried(function, given.clone())
        if name := next((name for name in GATES if _agree(result, gated(x, name), x.dtype)), None):
            return name, is_interleaved
    return None


def rms_norm_of(module: torch.nn.Module) -> tuple[str, float, float] | None:
    """The name of its weight, its eps, and its weight's offset."""
    parameters = list(module.named_parameters())
    if len(parameters) != 1 or parameters[0][1].dim() != 1 or [*module.buffers(), *module.children()]:
        return None
    name, x = parameters[0][0], _rows(len(parameters[0][1]))
    weight = x[0, 3].roll(1).bfloat16().float()

    def run(x: Tensor, weight: Tensor) -> Any:
        return _tried(torch.func.functional_call, module, {name: weight.clone()}, (x.clone(),))

    # A constant row c gives c / sqrt(c^2 + eps) * (weight + offset), which for a tiny c leaves little but eps.
    ones = torch.ones_like(weight)
    large, tiny = (run(torch.full_like(x, value), ones) for value in (2.0**12, 2.0**-24))
    if not all(isinstance(result, Tensor) and result.numel() and (result > 0).all() for result in (large, tiny)):
        return None
    gain = round(float(large.flatten()[0]), 4)
    eps = float(f"{max((gain / float(tiny.flatten()[0])) ** 2 - 1, 0) * 2.0**-48:.5g}")
    for dtype in (torch.float32, torch.bfloat16):
        if not _agree(run(x.to(dtype), weight.to(dtype)), rms_norm(x.to(dtype), weight, eps, gain - 1), dtype):
            return None
    return name, eps, gain - 1


def passes_on(module: torch.nn.Module, forward: Any, slot: int | str) -> bool:
    """Whether the decorators of `forward` give it an argument as it came, without so much as asking for its type."""
    touches, arrivals = [], []

    class Tracer:
        def __getattribute__(self, name: str) -> None:
            touches.append(name)

    tracer = Tracer()
    arguments, keywords = ([], {slot: tracer}) if isinstance(slot, str) else ([*[None] * slot, tracer], {})
    decorated = with_body(
        forward, lambda _, *arguments, **keywords: arrivals.append({**dict(enumerate(arguments)), **keywords})
    )
    _tried(lambda: decorated(module, *arguments, **keywords))
    return not touches and len(arrivals) == 1 and arrivals[0].get(slot) is tracer
