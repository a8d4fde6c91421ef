"""gated_gemm and gated_gemm_quantize."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from bimetal.formats import BYTE_TYPES
from bimetal.ops.core.checks import check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.gemm.dense import config_text
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import AFTER_BIAS, Operands, Options, describe, gated_shape, operand_formats
from bimetal.ops.gemm.shuffle import needing_layout
from bimetal.ops.quantize.scaled import plan_quantize
from bimetal.tiles.config import TileConfig

_CONVERTS: dict[str, Any] = {"b": needing_layout("b"), "config": config_text}


def _fake(a: Tensor, b: Tensor, out_dtype: torch.dtype, **_: object) -> Tensor:
    return a.new_empty(gated_shape(a, b), dtype=out_dtype)


@declare(_fake, writes=["out"], converts=_CONVERTS)
def gated_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | float,
    b_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    activation: str = "silu",
    out_dtype: torch.dtype = torch.bfloat16,
    out_scale: Tensor | float | None = None,
    fast_accum: bool = False,
    config: TileConfig | Mapping[str, Any] | str | None = None,
) -> Plan[Tensor]:
    """`activation(gate) * up * out_scale`, where `gate` and `up` are the halves of `gemm`'s result, in fp32.

    Args:
        b: `[2I, K]`: the rows of the gates, and then those of the ups. So it is with `b_scale` and `bias`. With block
            scales, I is a multiple of 128.
        activation: `"silu"`, `"gelu"` (tanh form) or `"swiglu_oai"`, which is gpt-oss's.

    The others are as for `gemm`.
    """
    options = Options(out_dtype, activation, fast_accum, cast("str | None", config), gating="gated")
    plan, defaults = plan_gemm(Operands(a, b, a_scale, b_scale, bias, out, out_scale), options), AFTER_BIAS[2:]
    return lambda *given: plan(*given, *defaults)


def _fake_quantized(a: Tensor, b: Tensor, a_scale: Any, b_scale: Any, **_: object) -> tuple[Tensor, Tensor]:
    shape, wanted = gated_shape(a, b), operand_formats(Operands(a, b, a_scale, b_scale))[0]
    return a.new_empty(shape), a.new_empty(wanted.scale_shape(shape), dtype=torch.float32)


@declare(_fake_quantized, converts=_CONVERTS)
def gated_gemm_quantize(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | float,
    b_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    activation: str = "silu",
    fast_accum: bool = False,
    config: TileConfig | Mapping[str, Any] | str | None = None,
) -> Plan[tuple[Tensor, Tensor]]:
    """`gated_gemm`, quantized to `a`'s dtype as the next GEMM takes it. Returns `q` and `scale`.

    With block scales on `b`, there is a scale per group of 128, in one launch. Otherwise there is one per token, and a
    second launch quantizes the bfloat16 result of the first.
    """
    operands = Operands(a, b, a_scale, b_scale, bias)
    options = Options(check_tensor("a", a, BYTE_TYPES).dtype, activation, fast_accum, cast("str | None", config))
    problem, wanted = describe(operands, options._replace(gating="gated")), operand_formats(operands)[0]
    if problem.gpu and wanted.granularity == "group" and 0 not in problem.shape:
        fused: Plan[Any] = plan_gemm(operands, options._replace(gating="quantized"))
        return lambda *given: fused(*given, *AFTER_BIAS)

    between = torch.float32 if wanted.granularity == "group" else torch.bfloat16
    multiply = plan_gemm(operands, options._replace(out_dtype=between, gating="gated"))
    quantizer = plan_quantize(a.new_empty(problem.out_shape, dtype=between), wanted, None)
    return lambda *given: quantizer(multiply(*given, *AFTER_BIAS), None)
