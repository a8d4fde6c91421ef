"""A MoE layer's launches: quantize, sort, the gated GEMM, which gathers its tokens, the second GEMM, and the sum."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimetal.backends.selector import find_gpu
from bimetal.formats import Format, experts_format
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import calling
from bimetal.ops.gemm.gated import plan_gated_quantize, quantizing_options
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.moe.bands import choose_tile
from bimetal.ops.moe.combine import plan_combine
from bimetal.ops.moe.route import Routing, leave_unsorted, plan_route
from bimetal.ops.quantize.scaled import plan_quantize
from bimetal.tiles.config import TileConfig

_UP_NAMES, _DOWN_NAMES = (
    {"a": name, "b": name, "a_scale": f"{name}_input_scale", "b_scale": f"{name}_scale", "bias": f"{name}_bias"}
    for name in ("up", "down")
)


class Layer(NamedTuple):
    """`moe`'s operands."""

    x: Tensor
    up: Tensor
    up_scale: Any
    down: Tensor
    down_scale: Any
    topk_ids: Tensor
    topk_weights: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    expert_map: Tensor | None = None
    out: Tensor | None = None
    up_input_scale: Any = None
    down_input_scale: Any = None

    def up_operands(self, q: Tensor, routing: Routing) -> Operands:
        scale = routing.sorted_scales if self.up_input_scale is None else self.up_input_scale
        groups: dict[str, Any] = {"bands": routing.up_bands, "sources": routing.sources, "choices": routing.choices}
        return Operands(q, self.up, scale, self.up_scale, self.up_bias, **groups)

    def down_operands(self, q: Tensor, measured: Tensor, routing: Routing) -> Operands:
        scale = measured if self.down_input_scale is None else self.down_input_scale
        return Operands(
            q, self.down, scale, self.down_scale, self.down_bias, bands=routing.down_bands, choices=routing.choices
        )


def plan_steps(
    layer: Layer, options: Options, weights_on_input: bool = False, tiles: Sequence[TileConfig | None] = (None, None)
) -> Plan[Tensor]:
    """For tokens that are a matrix. The plan takes a Layer. `tiles` replace the two GEMMs' selected ones."""
    x, (tokens, top), (experts, width, inner) = layer.x, layer.topk_ids.shape, layer.down.shape
    slots, is_static = max(tokens * top, 1), layer.up_input_scale is not None
    up_inputs, down_inputs = (
        experts_format(weight, scale, prefers_blocks=True).for_inputs()
        for weight, scale in ((layer.up, layer.up_scale), (layer.down, layer.down_scale))
    )
    share = 1.0 if layer.expert_map is None else experts / max(len(layer.expert_map), experts)

    # These stand in for the steps' results.
    rows = x.new_empty(slots, width) if weights_on_input or tokens == 0 else x
    q, scales = rows.new_empty(rows.shape, dtype=up_inputs.dtype), _like_scales(rows, len(rows), width, up_inputs)
    # With a map, most choices may be another rank's, which the sort drops.
    is_one_row = tokens == len(rows) == 1 and top <= experts and layer.expert_map is None
    if needs_no_sort := is_one_row and find_gpu(x.device) is not None:
        routing = leave_unsorted(layer.topk_ids, None, scales)
    else:
        indices = x.new_empty(slots, dtype=torch.int32)
        routing = Routing(indices, indices, indices, indices, _like_scales(x, slots, width, up_inputs))
    first = layer.up_operands(q, routing)
    second = layer.down_operands(q.new_empty(slots, inner), _like_scales(x, slots, inner, down_inputs), routing)

    gating = options._replace(config=tiles[0], gating="gated")
    gating = calling(_UP_NAMES, quantizing_options, first, gating, down_inputs, layer.down_input_scale)
    up_options, up_table = choose_tile(first, gating, share)
    down_options, down_table = calling(
        _DOWN_NAMES, choose_tile, second, options._replace(activation=None, config=tiles[1]), share
    )
    if x.numel() == 0:  # only now that every argument has been checked
        return lambda layer: layer.x.new_empty(layer.x.shape) if layer.out is None else layer.out

    weigh = plan_combine(x, layer.topk_weights, slots=(tokens, top)) if weights_on_input else None
    quantize = plan_quantize(rows, up_inputs, layer.up_input_scale)
    to_sort = layer.topk_ids, layer.expert_map, None if is_static else scales
    route = leave_unsorted if needs_no_sort else plan_route(*to_sort, experts, slots // len(rows), up_table, down_table)
    multiply_up = plan_gated_quantize(first, up_options, down_inputs, layer.down_input_scale)
    multiply_down = plan_gemm(second, down_options)
    weights = 1.0 if weights_on_input else layer.topk_weights
    combine = plan_combine(
        x.new_empty(1, width), weights, routing.places, routing.choices, layer.out, slots=(tokens, top), experts=experts
    )

    def run(layer: Layer) -> Tensor:
        rows = weigh(layer.x, layer.topk_weights) if weigh else layer.x
        q, scales = quantize(rows, layer.up_input_scale)
        routing = route(layer.topk_ids, layer.expert_map, None if is_static else scales)
        q, scales = multiply_up(*layer.up_operands(q, routing), scale=layer.down_input_scale)
        outputs = multiply_down(*layer.down_operands(q, scales, routing))
        return combine(outputs, 1.0 if weigh else layer.topk_weights, routing.places, routing.choices, layer.out)

    return run


def _like_scales(beside: Tensor, rows: int, cols: int, wanted: Format) -> Tensor:
    return beside.new_empty(wanted.scale_shape((rows, cols)), dtype=torch.float32)
