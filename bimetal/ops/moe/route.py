"""A MoE layer's sort. hip/moe/args.h says what slots and places are."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimetal.backends.cpu import moe as cpu
from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.kernel_args import set_divisor, set_indices
from bimetal.backends.selector import find_gpu
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.plans import Plan
from bimetal.ops.moe.bands import BandTable, threads_for
from bimetal.tiles.rounding import ceil_div

ROUTE_KERNEL = Kernel("moe/route", "RouteArgs")
MAX_EXPERTS = 4096  # each has two counters in shared memory
_LEAST_BLOCK_SCALES = 512  # another block must count every slot again, and so needs this much of its own to do
_USUAL_THREADS = 256
_IDS_IN_FLIGHT = 8  # that a thread loads at once, as hip/moe/route.hip counts them


class Routing(NamedTuple):
    up_bands: Tensor | None
    down_bands: Tensor | None
    places: Tensor | None
    sources: Tensor | int  # the row of the input for each place
    sorted_scales: Tensor | None = None
    choices: Tensor | None = None


def leave_unsorted(ids: Tensor, _: object, scales: Tensor | None) -> Routing:
    """A plan for one token, which needs no launch: each slot's place is its own."""
    return Routing(None, None, None, 0, None if scales is None else scales.expand(ids.numel(), -1), ids)


def plan_route(
    ids: Tensor, expert_map: Tensor | None, scales: Tensor | None, experts: int, slots_per_row: int, *tables: BandTable
) -> Plan[Routing]:
    """The plan takes the first three. `scales` are a quantizer's, with a row for each of the input's."""
    if (gpu := find_gpu(ids.device)) is None:

        def on_cpu(ids: Tensor, expert_map: Tensor | None, scales: Tensor | None) -> Routing:
            ends, places, slots = cpu.route(ids, expert_map, experts)
            sources = slots // slots_per_row
            return Routing(ends, ends, places, sources, None if scales is None else scales[sources])

        return on_cpu

    args, slots, scale_count = ROUTE_KERNEL.new_args(), ids.numel(), 1 if scales is None else scales.shape[1]
    set_indices(args.ids, ids)
    if expert_map is not None:
        set_indices(args.expert_map, expert_map)
        args.has_map, args.map_length = True, len(expert_map)
    set_divisor(args.top, ids.shape[1])
    set_divisor(args.slots_per_row, slots_per_row)
    set_divisor(args.scale_count, scale_count)
    block_slots = max(ceil_div(_LEAST_BLOCK_SCALES, scale_count + 1), ceil_div(slots, gpu.target.processors))
    args.slots, args.block_slots, args.experts = slots, block_slots, experts

    results: dict[str, Any] = {
        name: table.bind(getattr(args, name), gpu) for name, table in zip(Routing._fields[:2], tables, strict=True)
    }
    results |= dict.fromkeys(["places", "sources"], gpu.allocator((slots,), torch.int32))
    if scales is not None:
        results["sorted_scales"] = gpu.allocator((slots, scale_count), torch.float32)
    # Each warp lengthens the scans, so a block grows past its usual size only to have all its loads in flight.
    usual_threads = min(max(experts, slots * scale_count), _USUAL_THREADS)
    threads = threads_for(max(usual_threads, slots // _IDS_IN_FLIGHT), gpu)
    args.tokens, args.turn_tokens = len(ids), max(threads // ids.shape[1], 1)
    geometry = Geometry.line(ceil_div(slots, block_slots), threads, 4 * (2 * experts + gpu.target.warp_size))
    operands = {"ids": ids, "expert_map": expert_map, "scales": scales}
    launch = Launcher(load_kernel(ROUTE_KERNEL, gpu), args, geometry, operands, results, list(results)).run
    return lambda *given: Routing(*launch(*given))
