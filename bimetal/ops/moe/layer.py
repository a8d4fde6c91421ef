"""moe: its checks, and how its tokens are cut into chunks. steps.py has what runs on each."""

import math
import operator
from typing import Any

from torch import Tensor

from bimetal.formats import BYTE_TYPES, FLOAT_TYPES, count_groups
from bimetal.ops.core.checks import check_flag, check_float32, check_number, check_tensor, merged_strides
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import shape_error
from bimetal.ops.gemm.problem import Options
from bimetal.ops.gemm.shuffle import needing_layout
from bimetal.ops.moe.bands import INDEX_TYPES
from bimetal.ops.moe.combine import COMBINE_KERNELS
from bimetal.ops.moe.route import MAX_EXPERTS, ROUTE_KERNEL
from bimetal.ops.moe.steps import Layer, plan_steps
from bimetal.ops.quantize.scaled import check_scale_value
from bimetal.tiles.rounding import ceil_div, round_up

MAX_SCRATCH_BYTES = 1 << 30
_CHUNK_MULTIPLE = 16  # tokens, so that every chunk starts as far from 16 bytes as the first, and can share its plan
_PER_TOKEN = ("x", "topk_ids", "topk_weights", "out")
_SCALES = ("up_scale", "down_scale", "up_input_scale", "down_input_scale")


def _fake(x: Tensor, up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor, **_: object) -> Tensor:
    _check_shapes(x, up, down, topk_ids, topk_weights)
    return x.new_empty(x.shape)


@declare(
    _fake,
    kernels=lambda *_: [ROUTE_KERNEL, *COMBINE_KERNELS],
    writes=["out"],
    converts={name: needing_layout(name) for name in ("up", "down")},
)
def moe(
    x: Tensor,
    up: Tensor,
    up_scale: Tensor | float,
    down: Tensor,
    down_scale: Tensor | float,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    activation: str = "silu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    fast_accum: bool = False,
    out: Tensor | None = None,
    up_input_scale: Tensor | float | None = None,
    down_input_scale: Tensor | float | None = None,
    weights_on_input: bool = False,
) -> Plan[Tensor]:
    """A mixture-of-experts layer: the sum of `topk_weights` times what each token's experts make of it.

    Args:
        x: `[..., H]`, in float32, bfloat16 or float16, as the result is.
        up: `[E, 2I, H]`, int8 or FP8: each expert's gates, and then its ups.
        up_scale: One per expert (`[E]`), per channel (`[E, 2I, 1]`) or per block (`[E, 2I/128, H/128]`).
        down: `[E, H, I]`, of `up`'s dtype. `down_scale` is as `up_scale` is.
        topk_ids: `[..., top]`, in int32 or int64. An id that names no expert adds nothing.
        topk_weights: `[..., top]`.
        activation: As for `gated_gemm`.
        up_bias: `[E, 2I]`. `down_bias` is `[E, H]`.
        expert_map: For each id, its expert here, or -1.
        up_input_scale: One number, which fixes `x`'s scale. `down_input_scale` fixes the intermediate's.
        weights_on_input: The router's weights multiply each expert's input, and not its output, as in Llama 4.
    """
    layer = Layer(
        *(x, up, up_scale, down, down_scale, topk_ids, topk_weights),
        *(up_bias, down_bias, expert_map, out, up_input_scale, down_input_scale),
    )
    _check(layer)
    check_flag("weights_on_input", weights_on_input)
    plan = _plan_flat(layer, Options(x.dtype, activation, fast_accum), bool(weights_on_input))
    numbers = [name for name in _SCALES if not isinstance(getattr(layer, name), Tensor | None)]

    def run(*given: Any) -> Tensor:
        layer = Layer(*given)
        for name in numbers:
            value = getattr(layer, name)
            check_scale_value(value, name) if "input" in name else check_float32(name, value)
        return plan(layer)

    return run


def _check_shapes(x: Tensor, up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
    if x.dim() == 0:
        raise shape_error("x", x, "[..., H]")
    *tokens, width = x.shape
    if up.dim() != 3 or up.shape[1] % 2 or up.shape[2] != width:
        raise shape_error("up", up, f"[E, 2I, H], with H = {width} as in ", "x", f", which has shape {list(x.shape)}")
    if not 0 < up.shape[0] <= MAX_EXPERTS:
        raise shape_error("up", up, f"[E, 2I, H], with E from 1 to {MAX_EXPERTS}")
    if list(down.shape) != (needed := [up.shape[0], width, up.shape[1] // 2]):
        raise shape_error("down", down, f"[E, H, I] = {needed}, since ", "up", f" has shape {list(up.shape)}")
    if topk_ids.dim() != x.dim() or list(topk_ids.shape[:-1]) != tokens or topk_ids.shape[-1] == 0:
        sizes = "".join(f"{size}, " for size in tokens)
        raise shape_error("topk_ids", topk_ids, f"[{sizes}top], with top of 1 or more, for the tokens of ", "x")
    if topk_weights.shape != topk_ids.shape:
        raise shape_error("topk_weights", topk_weights, f"{list(topk_ids.shape)}, as ", "topk_ids", " is")


def _check(layer: Layer) -> None:
    """The GEMMs' planners check the shapes of the weights' scales, and the biases."""
    beside = ("x", x := check_tensor("x", layer.x, FLOAT_TYPES))
    up = check_tensor("up", layer.up, BYTE_TYPES, beside)
    down = check_tensor("down", layer.down, [up.dtype], beside)
    ids = check_tensor("topk_ids", layer.topk_ids, INDEX_TYPES, beside)
    _check_shapes(x, up, down, ids, check_tensor("topk_weights", layer.topk_weights, FLOAT_TYPES, beside))
    if layer.expert_map is not None and check_tensor("expert_map", layer.expert_map, INDEX_TYPES, beside).dim() != 1:
        raise shape_error("expert_map", layer.expert_map, "a vector, with an element for each id")
    if layer.out is not None and check_tensor("out", layer.out, [x.dtype], beside).shape != x.shape:
        raise shape_error("out", layer.out, f"{list(x.shape)}, as ", "x", " is")
    for name in _SCALES:
        if isinstance(scale := getattr(layer, name), Tensor):
            if check_tensor(name, scale, FLOAT_TYPES, beside).numel() != 1 and "input" in name:
                raise shape_error(name, scale, "one element, which serves every expert")
        elif scale is not None or "input" not in name:
            check_number(name, scale, "a tensor or a number")


def _with_each_token_tensor(layer: Layer, change: Any) -> Layer:
    return layer._replace(**{name: change(each) for name in _PER_TOKEN if (each := getattr(layer, name)) is not None})


def _plan_flat(layer: Layer, options: Options, weights_on_input: bool) -> Plan[Tensor]:
    """Merges the leading dimensions."""
    if layer.x.dim() == 2:
        return _plan_chunks(layer, options, weights_on_input)
    shape, tokens = layer.x.shape, math.prod(layer.x.shape[:-1])
    copies_out = layer.out is not None and merged_strides(layer.out, (tokens, shape[-1])) is None

    def flat(layer: Layer) -> Layer:
        return _with_each_token_tensor(layer, lambda each: each.detach().reshape(tokens, each.shape[-1]))

    def run(layer: Layer) -> Tensor:
        result = plan(flat(layer)).view(shape)
        if layer.out is not None and copies_out:
            layer.out.detach().copy_(result)
        return result if layer.out is None else layer.out

    plan = _plan_chunks(flat(layer), options, weights_on_input)
    return run


def scratch_bytes_per_token(layer: Layer, weights_on_input: bool) -> int:
    """A bound on what a chunk holds at once, besides split-K's workspace."""
    top, (_, width, inner) = layer.topk_ids.shape[-1], layer.down.shape
    quantized, output = width + 4 * count_groups(width), width * layer.x.itemsize
    # The intermediate is at most fp32 and then 8 bits. A slot also has its place, source, scales and two bands.
    slot = output + 5 * inner + 4 * (count_groups(width) + count_groups(inner)) + 40
    return top * (slot + (output + quantized) * weights_on_input) + quantized


def _plan_chunks(layer: Layer, options: Options, weights_on_input: bool) -> Plan[Tensor]:
    tokens = len(layer.x)
    most = max(MAX_SCRATCH_BYTES // scratch_bytes_per_token(layer, weights_on_input) // _CHUNK_MULTIPLE, 1)
    if tokens <= most * _CHUNK_MULTIPLE:
        return plan_steps(layer, options, weights_on_input)
    # Equal chunks, since each reads every weight again.
    size = round_up(ceil_div(tokens, ceil_div(tokens, most * _CHUNK_MULTIPLE)), _CHUNK_MULTIPLE)

    def chunks(layer: Layer) -> tuple[Tensor, list[Layer]]:
        layer = layer._replace(out=(out := layer.x.new_empty(layer.x.shape) if layer.out is None else layer.out))
        parts = [slice(first, first + size) for first in range(0, tokens, size)]
        return out, [_with_each_token_tensor(layer, operator.itemgetter(part)) for part in parts]

    def run(layer: Layer) -> Tensor:
        out, parts = chunks(layer)
        for part in parts:
            plans[len(part.x)](part)
        return out

    samples = {len(part.x): part for part in chunks(layer)[1]}
    plans = {length: plan_steps(part, options, weights_on_input) for length, part in samples.items()}
    return run
