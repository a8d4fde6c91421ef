"""The quantizers with vLLM's ranges, for compat.vllm."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.cpu.numbers import LARGEST
from bimetal.backends.targets import Target
from bimetal.formats import Format
from bimetal.ops.core.cases import Case, Inputs, check_cases
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.quantize.scaled import fake_asymmetric, fake_quantize, plan_quantize

VLLM_LARGEST = LARGEST | {torch.float8_e4m3fnuz: 224}  # half of e4m3fn's 448


@declare(fake_quantize, echoes="scale")
def vllm_quantize_fp8(
    x: Tensor, dtype: torch.dtype, granularity: str, scale: Tensor | float | None = None
) -> Plan[tuple[Tensor, Tensor]]:
    """`quantize`, with e4m3fnuz scaled to 224 and saturating there."""
    if granularity == "block" and x.dim() != 2:
        raise ValueError(f"x has shape {list(x.shape)}; for 'block' it must be [M, K]")
    return plan_quantize(x, Format(dtype, granularity, largest_code=VLLM_LARGEST.get(dtype)), scale)


@declare(fake_asymmetric)
def vllm_quantize_asymmetric(x: Tensor) -> Plan[tuple[Tensor, Tensor, Tensor]]:
    """`quantize_asymmetric` over each token's own range, which need not include 0."""
    plan = plan_quantize(x, Format(torch.int8, has_zero_point=True, spans_zero=False), None)
    return lambda x: plan(x, None)


@check_cases
def _cases(target: Target) -> Iterator[Case]:
    def one_sided(inputs: Inputs) -> list[Tensor]:
        return list(vllm_quantize_asymmetric(inputs.normal(9, 264) + 8 * inputs.normal(9, 1)))

    yield Case("quantize", "asymmetric, as vLLM", one_sided)
    if (fnuz := torch.float8_e4m3fnuz) in target.fp8_types:
        yield Case(
            "quantize", "e4m3fnuz, as vLLM", lambda new: vllm_quantize_fp8(new.normal(9, 264), fnuz, "token", 0.01)
        )
