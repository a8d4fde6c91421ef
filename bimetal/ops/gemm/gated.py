"""gated_gemm and gated_gemm_quantize."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from bimetal.formats import Format
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.gemm.dense import config_text
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import Operands, Options, describe, gated_shape, operand_formats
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
    return plan_gemm(Operands(a, b, a_scale, b_scale, bias, out, out_scale), options)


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
    options = Options(torch.bfloat16, activation, fast_accum, cast("str | None", config), gating="gated")
    variant = describe(operands, options).variant
    wanted = Format(variant.dtype, "group" if variant.summation == "block" else "token")
    return plan_gated_quantize(operands, quantizing_options(operands, options, wanted), wanted)


def quantizing_options(operands: Operands, options: Options, wanted: Format, scale: Any = None) -> Options:
    """For a gated GEMM whose results are `wanted` so, or with a fixed `scale`. It quantizes them itself if it can."""
    problem, by_group = describe(operands, options), wanted.granularity == "group"
    if problem.gpu and problem.variant.summation == "block" and by_group and scale is None and 0 not in problem.shape:
        return options._replace(out_dtype=wanted.dtype, gating="quantized")
    return options._replace(out_dtype=torch.float32 if by_group else torch.bfloat16)


def plan_gated_quantize(
    operands: Operands, options: Options, wanted: Format, scale: Any = None
) -> Plan[tuple[Tensor, Tensor]]:
    """With the options above. The plan takes the operands, and any `scale` by name."""
    multiply: Plan[Any] = plan_gemm(operands, options)
    if options.gating == "quantized":
        return lambda *given, scale=None: multiply(*given)
    between = operands.a.new_empty(describe(operands, options).out_shape, dtype=options.out_dtype)
    quantizer = plan_quantize(between, wanted, scale)
    return lambda *given, scale=None: quantizer(multiply(*given), scale)
