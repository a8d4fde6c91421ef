"""The ops that are a layer's whole work: linear and conv1x1."""

from typing import Any

from torch import Tensor

from bimetal.ops.core.checks import BYTE_TYPES, FLOAT_TYPES, FP8_TYPES, check_number, check_tensor, shape_error
from bimetal.ops.core.op import find_plan, keep_plan, library, needs_dispatcher
from bimetal.ops.core.renaming import calling
from bimetal.ops.gemm.dense import gemm
from bimetal.ops.gemm.problem import Operands, Options, describe
from bimetal.ops.quantize.scaled import quantize, scale_shape
from bimetal.tiles.loops.loop import GROUP

_NAMES = {"a": "x", "b": "weight", "a_scale": "input_scale", "b_scale": "weight_scale", "out_scale": "output_scale"}


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | float,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    input_scale: Tensor | float | None = None,
) -> Tensor:
    """`F.linear` for an 8-bit `weight`: quantizes `x` to its dtype, and returns the product in `x`'s.

    Block scales on the weight give `x` a scale per group of 128, and any others a scale per token. `input_scale`
    fixes `x`'s scale instead.
    """
    if needs_dispatcher(x):
        granularity = _granularity(weight, weight_scale)
    else:
        arguments = x, weight, weight_scale, bias, input_scale
        shapes = getattr(x, "shape", None), getattr(weight, "shape", None)
        key = (linear, shapes, getattr(x, "device", None), str(activation))
        granularity = find_plan(key, arguments) or keep_plan(key, arguments, _check(*arguments, activation))
    q, scale = quantize(x, weight.dtype, granularity, input_scale)
    return gemm(q, weight, scale, weight_scale, bias, out_dtype=x.dtype, activation=activation)


def _granularity(weight: Tensor, weight_scale: Any) -> str:
    """Scales of shape [1, 32] for a 32x4096 weight could also be per channel. `quantize` gives that shape to blocks."""
    n, k = weight.shape
    blocks = ((n + GROUP - 1) // GROUP, (k + GROUP - 1) // GROUP)
    has_blocks = isinstance(weight_scale, Tensor) and tuple(weight_scale.shape) == blocks and weight_scale.numel() > 1
    return "group" if has_blocks else "token"


def _check(x: Tensor, weight: Tensor, weight_scale: Any, bias: Any, input_scale: Any, activation: Any) -> str:
    """Raises whatever gemm would, before the quantizer is launched. Returns the granularity for `x`."""
    check_tensor("x", x, FLOAT_TYPES)
    check_tensor("weight", weight, BYTE_TYPES, ("x", x))
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[-1:]:
        raise shape_error("weight", weight, f"[N, K], with K as in x, which has shape {list(x.shape)}")
    granularity = _granularity(weight, weight_scale)
    # Expanded from one element, these stand in for the quantizer's results at no cost.
    q = x.new_empty((), dtype=weight.dtype).expand(x.shape)
    scale = x.new_empty(()).expand(scale_shape(x, granularity)) if input_scale is None else input_scale
    operands = Operands(q, weight, scale, weight_scale, bias, None, None, None, 1, 0)
    calling(_NAMES, describe, operands, Options(x.dtype, activation))
    return granularity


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


# Both are made of other ops, so tracing sees those and needs no fake kernels of these.
library.define(
    "linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias=None, *, str? activation=None, "
    "Tensor? input_scale=None) -> Tensor"
)
library.impl("linear", linear, "CompositeImplicitAutograd")
library.define(
    "conv1x1(Tensor x, Tensor weight, Tensor? bias, float input_scale, float weight_scale, float output_scale, "
    "str? activation=None) -> Tensor"
)
library.impl("conv1x1", conv1x1, "CompositeImplicitAutograd")
