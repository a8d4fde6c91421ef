"""The quantizers with vLLM's ranges, for compat.vllm."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.cpu.numbers import LARGEST
from bimetal.backends.targets import Target
from bimetal.formats import FP8_TYPES, Format
from bimetal.ops.core.cases import Case, Inputs, check_cases
from bimetal.ops.core.checks import check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import shape_error
from bimetal.ops.quantize.fused import fake_gated, fake_norm, plan_gated, plan_norm
from bimetal.ops.quantize.scaled import fake_asymmetric, fake_quantize, plan_quantize

VLLM_LARGEST = LARGEST | {torch.float8_e4m3fnuz: 224}  # half of e4m3fn's 448


@declare(fake_quantize, echoes="scale")
def vllm_quantize_fp8(
    x: Tensor, dtype: torch.dtype, granularity: str, scale: Tensor | float | None = None
) -> Plan[tuple[Tensor, Tensor]]:
    """`quantize`, with e4m3fnuz scaled to 224 and saturating there."""
    return plan_quantize(x, Format(dtype, granularity, largest_code=VLLM_LARGEST.get(dtype)), scale)


@declare(fake_asymmetric)
def vllm_quantize_asymmetric(x: Tensor) -> Plan[tuple[Tensor, Tensor, Tensor]]:
    """`quantize_asymmetric` over each token's own range, which need not include 0."""
    plan = plan_quantize(x, Format(torch.int8, has_zero_point=True, spans_zero=False), None)
    return lambda x: plan(x, None)


def _with_limit(x: Tensor, dtype: torch.dtype, granularity: str, scale_ub: Tensor | None) -> Format:
    if scale_ub is not None and check_tensor("scale_ub", scale_ub, [torch.float32], ("x", x)).numel() != 1:
        raise shape_error("scale_ub", scale_ub, "one element")
    return Format(dtype, granularity, largest_code=VLLM_LARGEST[dtype] if dtype in FP8_TYPES else None)


@declare(fake_norm, writes=["residual"])
def vllm_rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float,
    dtype: torch.dtype,
    granularity: str,
    residual: Tensor | None,
    scale_ub: Tensor | None,
) -> Plan[tuple[Tensor, Tensor]]:
    """`rms_norm_quantize`, with e4m3fnuz scaled to 224, and with a scale that covers at most `scale_ub`."""
    plan = plan_norm(x, weight, eps, _with_limit(x, dtype, granularity, scale_ub), None, residual, 0.0, scale_ub)
    return lambda x, weight, eps, residual, scale_ub: plan(x, weight, eps, None, residual, 0.0, scale_ub)


@declare(fake_gated)
def vllm_gated_quantize(
    x: Tensor, dtype: torch.dtype, granularity: str, scale_ub: Tensor | None
) -> Plan[tuple[Tensor, Tensor]]:
    """`gated_quantize` with silu, in the same way."""
    plan = plan_gated(x, "silu", _with_limit(x, dtype, granularity, scale_ub), None, scale_ub)
    return lambda x, scale_ub: plan(x, None, scale_ub)


@check_cases
def _cases(target: Target) -> Iterator[Case]:
    def one_sided(inputs: Inputs) -> list[Tensor]:
        return list(vllm_quantize_asymmetric(inputs.normal(9, 264) + 8 * inputs.normal(9, 1)))

    yield Case("quantize", "asymmetric, as vLLM", one_sided)
    if (fnuz := torch.float8_e4m3fnuz) in target.fp8_types:
        yield Case(
            "quantize", "e4m3fnuz, as vLLM", lambda new: vllm_quantize_fp8(new.normal(9, 264), fnuz, "token", 0.01)
        )
