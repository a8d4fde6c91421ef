"""rms_norm_quantize and gated_quantize."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu import activations as cpu
from bimetal.backends.selector import find_gpu
from bimetal.formats import FLOAT_TYPES, GATES, Format
from bimetal.ops.core.checks import check_choice, check_float32, check_number, check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import refusal, shape_error
from bimetal.ops.quantize.fused_launch import fused_kernels, plan_on_gpu
from bimetal.ops.quantize.scaled import (
    check_scale_value,
    checked_format,
    fake_quantize,
    quantize_nothing,
    quantize_on_cpu,
)

Quantized = tuple[Tensor, Tensor]


def _row_format(like_q: Tensor, wanted: Format, given: Any) -> Format:
    check_choice("granularity", wanted.granularity, ("token", "group", *["tensor"] * (given is not None)))
    return checked_format(like_q, wanted, given)


def _is_number(value: object) -> bool:
    return value is not None and not isinstance(value, Tensor)


def fake_norm(x: Tensor, dtype: torch.dtype, granularity: str, scale: object = None, **_: object) -> Quantized:
    return fake_quantize(x, dtype, granularity, scale)


@declare(fake_norm, kernels=functools.partial(fused_kernels, "rms_norm_quantize"), writes=["residual"], echoes="scale")
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    dtype: torch.dtype = torch.int8,
    granularity: str = "token",
    scale: Tensor | float | None = None,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
) -> Plan[tuple[Tensor, Tensor]]:
    """`quantize(h * rsqrt(mean(h ** 2) + eps) * (weight + weight_offset), ...)` in one pass, and in fp32 throughout.

    Args:
        x: `[..., K]`, in float32, bfloat16 or float16. It is `h`, unless there is a residual.
        weight: `[K]`.
        granularity: `"token"` or `"group"`.
        scale: As for `quantize`.
        residual: Of `x`'s shape and dtype. It becomes `x + residual` in place, and `h` is what was stored.
        weight_offset: Gemma's is 1.
    """
    return plan_norm(x, weight, eps, Format(dtype, granularity), scale, residual, weight_offset)


def plan_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    wanted: Format,
    given: Any,
    residual: Tensor | None,
    weight_offset: float,
    peak_limit: Tensor | None = None,
) -> Plan[Quantized]:
    """The plan takes the same arguments but `wanted`."""
    wanted = _row_format(x, wanted, given)
    if check_tensor("weight", weight, FLOAT_TYPES, ("x", x)).shape != x.shape[-1:]:
        raise shape_error("weight", weight, f"[{x.shape[-1]}], as the rows of ", "x", " are")
    if residual is not None and check_tensor("residual", residual, [x.dtype], ("x", x)).shape != x.shape:
        raise shape_error("residual", residual, f"{list(x.shape)}, as ", "x", " is")
    check_number("eps", eps)
    check_number("weight_offset", weight_offset)
    _check_numbers(*(checked := (eps, weight_offset)))

    plan: Plan[Any]
    if x.numel() == 0:
        plan = lambda x, weight, eps, given, *_: quantize_nothing(wanted, x, given)  # noqa: E731
    elif gpu := find_gpu(x.device):
        operands = {"x": x, "weight": weight, "eps": eps, "given_scale": given, "residual": residual}
        operands |= {"weight_offset": weight_offset, "peak_limit": peak_limit}
        plan = plan_on_gpu(gpu, "rms_norm_quantize", x.shape, wanted, operands)
    else:
        plan = functools.partial(_norm_on_cpu, wanted)
    has_number = _is_number(given)

    def run(x: Tensor, weight: Tensor, eps: float, given: Any, residual: Any, offset: float, limit: Any = None) -> Any:
        if (eps, offset) != checked:
            _check_numbers(eps, offset)
        if has_number:
            check_scale_value(given)
        return plan(x, weight, eps, given, residual, offset, limit)

    return run


def _check_numbers(eps: float, weight_offset: float) -> None:
    if not 0 <= eps < math.inf:
        raise refusal(ValueError, "eps", f" is {eps}; it must be finite, and 0 or more")
    if not math.isfinite(weight_offset):
        raise ValueError(f"weight_offset is {weight_offset}; it must be finite")
    check_float32("eps", eps)
    check_float32("weight_offset", weight_offset)


@torch.no_grad()
def _norm_on_cpu(
    wanted: Format, x: Tensor, weight: Tensor, eps: float, given: Any, residual: Any, offset: float, limit: Any
) -> tuple[Tensor, ...]:
    h = x if residual is None else cpu.add_saturating_(residual, x)
    return quantize_on_cpu(wanted, cpu.rms_norm(h, weight, eps, offset), given, limit)


def _gates_of(x: Tensor) -> Tensor:
    if x.dim() == 0 or x.shape[-1] % 2:
        raise shape_error("x", x, "[..., 2I]: the gates, and then as many ups")
    return x[..., : x.shape[-1] // 2]


def fake_gated(x: Tensor, dtype: torch.dtype, granularity: str, scale: object = None, **_: object) -> Quantized:
    return fake_quantize(_gates_of(x), dtype, granularity, scale)


@declare(fake_gated, kernels=functools.partial(fused_kernels, "gated_quantize"), echoes="scale")
def gated_quantize(
    x: Tensor,
    activation: str = "silu",
    dtype: torch.dtype = torch.int8,
    granularity: str = "token",
    scale: Tensor | float | None = None,
) -> Plan[tuple[Tensor, Tensor]]:
    """`quantize(activation(gate) * up, ...)` in one pass, and in fp32 throughout.

    Args:
        x: `[..., 2I]`, in float32, bfloat16 or float16: `gate`, and then `up`.
        activation: `"silu"`, `"gelu"` (tanh form) or `"swiglu_oai"`, which is gpt-oss's.
        granularity: `"token"` or `"group"`.
        scale: As for `quantize`.
    """
    return plan_gated(x, activation, Format(dtype, granularity), scale)


def plan_gated(
    x: Tensor, activation: str, wanted: Format, given: Any, peak_limit: Tensor | None = None
) -> Plan[Quantized]:
    """The plan takes `x`, `given` and `peak_limit`."""
    gates = _gates_of(check_tensor("x", x, FLOAT_TYPES))
    wanted = _row_format(gates, wanted, given)
    check_choice("activation", activation, GATES)

    plan: Plan[Any]
    if x.numel() == 0:
        plan = lambda x, given, _: quantize_nothing(wanted, _gates_of(x), given)  # noqa: E731
    elif gpu := find_gpu(x.device):
        operands = {"x": x, "given_scale": given, "peak_limit": peak_limit}
        plan = plan_on_gpu(gpu, "gated_quantize", gates.shape, wanted, operands, activation)
    else:
        plan = lambda x, *rest: quantize_on_cpu(wanted, cpu.gated(x.detach(), activation), *rest)  # noqa: E731
    has_number = _is_number(given)

    def run(x: Tensor, given: Any, limit: Any = None) -> Any:
        if has_number:
            check_scale_value(given)
        return plan(x, given, limit)

    return run
