"""The ops that are a layer's whole work: linear and conv1x1."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bimetal.formats import BYTE_TYPES, FLOAT_TYPES, FP8_TYPES, weight_format
from bimetal.ops.core.checks import check_float32, check_number, check_tensor
from bimetal.ops.core.op import needs_dispatcher
from bimetal.ops.core.plans import Plan, planned
from bimetal.ops.core.refusals import calling, shape_error
from bimetal.ops.core.schema import define_composite
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.gemm.shuffle import needing_layout
from bimetal.ops.quantize.scaled import plan_quantize, quantize

_NAMES = {"a": "x", "b": "weight", "a_scale": "input_scale", "b_scale": "weight_scale", "out_scale": "output_scale"}
_plain_weight = needing_layout("weight")


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    input_scale: Tensor | float | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """`F.linear` for an 8-bit `weight`: quantizes `x` to its dtype, and returns the product in `x`'s.

    Block scales on the weight give `x` a scale per group of 128, and any others a scale per token. `input_scale`
    fixes `x`'s scale instead. `fast_accum` is as for `gemm`.
    """
    run: Callable[..., Tensor] = _by_ops
    if not needs_dispatcher(x):
        run = _by_plan(
            type(x), type(weight), type(weight_scale), type(bias), type(input_scale), type(activation), type(fast_accum)
        )
    return run(x, _plain_weight(weight), weight_scale, bias, input_scale, activation, fast_accum)


def _by_ops(
    x: Tensor, weight: Tensor, weight_scale: Any, bias: Any, input_scale: Any, activation: Any, fast_accum: Any
) -> Tensor:
    granularity = weight_format(weight, weight_scale, prefers_blocks=True).for_inputs().granularity
    q, scale = quantize(x, weight.dtype, granularity, input_scale)
    return gemm(q, weight, scale, weight_scale, bias, out_dtype=x.dtype, activation=activation, fast_accum=fast_accum)


def _plan_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | float,
    bias: Tensor | None,
    input_scale: Tensor | float | None,
    activation: str | None,
    fast_accum: bool,
) -> Plan[Tensor]:
    """One plan for both launches, so that a call finds it once, and is refused before either."""
    check_tensor("x", x, FLOAT_TYPES)
    check_tensor("weight", weight, BYTE_TYPES, ("x", x))
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[-1:]:
        raise shape_error("weight", weight, f"[N, K], with K as in x, which has shape {list(x.shape)}")
    if isinstance(weight_scale, Tensor):
        check_tensor("weight_scale", weight_scale, FLOAT_TYPES, ("x", x))
    inputs = weight_format(weight, weight_scale, prefers_blocks=True).for_inputs()  # as `quantize` shapes them
    q = x.new_empty(x.shape, dtype=weight.dtype)  # it and `scale` stand in for the quantizer's results
    scale = x.new_empty(inputs.scale_shape(x.shape), dtype=torch.float32) if input_scale is None else input_scale
    multiply = calling(
        _NAMES, plan_gemm, Operands(q, weight, scale, weight_scale, bias), Options(x.dtype, activation, fast_accum)
    )
    quantizer = calling({"scale": "input_scale"}, plan_quantize, x, inputs, input_scale)
    has_number = not isinstance(weight_scale, Tensor)

    def run(x: Tensor, weight: Tensor, weight_scale: Any, bias: Any, input_scale: Any) -> Tensor:
        if has_number:
            check_float32("weight_scale", weight_scale)
        q, scale = quantizer(x, input_scale)
        return multiply(q, weight, scale if input_scale is None else input_scale, weight_scale, bias)

    return run


_by_plan = planned(_plan_linear, _by_ops)


def conv1x1(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | float,
    weight_scale: Tensor | float,
    output_scale: Tensor | float,
    activation: str | None = None,
) -> Tensor:
    """A 1x1 convolution, FP8 to FP8: `activation(conv(x, weight) * input_scale * weight_scale + bias) * output_scale`.

    `x` is `[B, C, H, W]`, and is not copied if it is channels-last. `weight` is `[N, C]` or `[N, C, 1, 1]`. The result
    is `[B, N, H, W]`, channels-last.
    """
    check_tensor("x", x, FP8_TYPES)
    check_tensor("weight", weight, [x.dtype], ("x", x))
    if x.dim() != 4:
        raise shape_error("x", x, "[B, C, H, W]")
    if tuple(weight.shape[1:]) not in ((x.shape[1],), (x.shape[1], 1, 1)):
        raise shape_error("weight", weight, f"[N, {x.shape[1]}] or [N, {x.shape[1]}, 1, 1]")
    if not isinstance(output_scale, Tensor):
        check_number("output_scale", output_scale, "a tensor or a number")
    pixels, rows = x.permute(0, 2, 3, 1), weight.flatten(1)
    epilogue = {"out_dtype": x.dtype, "activation": activation, "out_scale": output_scale}
    result = calling(_NAMES, gemm, pixels, rows, input_scale, weight_scale, bias, **epilogue)
    return result.permute(0, 3, 1, 2)


define_composite(linear, weight_scale=Tensor, input_scale=Tensor | None)
define_composite(conv1x1, input_scale=float, weight_scale=float, output_scale=float)
