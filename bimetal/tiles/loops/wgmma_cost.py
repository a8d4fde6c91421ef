"""The wgmma loop's cost model. configs/sm_90a.yaml has its constants, and says what each means.

A launch is waves of blocks. Each lasts as long as its K loops or its share of the memory traffic, whichever is longer.
"""

import math

from bimetal.formats import GROUP
from bimetal.tiles.config import Shape, TileConfig
from bimetal.tiles.costs import Costs, overlapped
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.rounding import ceil_div, round_up


def _l2_reads(tile: TileConfig, shape: Shape, split_k: int, blocks: int, busy: float, costs: Costs) -> float:
    """The bytes of L2 that a block reads for each byte of K. A group of SMs merges its equal requests."""
    tile_rows, tile_cols = ceil_div(shape.m, tile.m), ceil_div(shape.n, tile.n)
    if split_k == tile.multicast == 1:  # a group gets a run of neighbouring tiles
        band = min(tile_rows, tile.band)
        token_sharers, weight_sharers = 1 + costs.token_sharers / band, 1 + costs.weight_sharers * (band - 1)
    else:  # clusters are dealt to the groups in turn, so they share a row or a column only by chance
        tiles, others = blocks / split_k, costs.chance_sharers * busy**2 / split_k
        rows = min(tile_rows, max(tile.band * tile.cluster_m, tiles / tile_cols))
        token_sharers, weight_sharers = (
            tile.cluster_n + others / rows,
            tile.cluster_m + 2 * others / max(tiles / rows, 1),
        )
    straddling = 1 + costs.straddling_slowdown * math.log2(128 / math.gcd(round_up(shape.k, 16), 128))
    return (shape.m / tile_rows / token_sharers + tile.n / weight_sharers) * straddling


def wgmma_microseconds(build: Loop, shape: Shape, split_k: int, costs: Costs) -> float:
    tile, processors, rows = build.tile, build.target.processors, min(build.tile.m, shape.m)
    blocks, k = build.count_even_tiles(shape) * split_k, build.slice_length(shape, split_k)
    fill, is_small = min(blocks / processors, 1), build.blocks_per_processor > 1
    # A cluster cannot span two groups of SMs, so clusters of more than two leave some over.
    spare = round(costs.spare_sms_per_slice * split_k if split_k % 4 else costs.spare_sms_in_fours)
    room = processors if split_k <= 2 or is_small else max(split_k, processors - spare)
    # Where two blocks fit on an SM, some SMs get two while others get none. Clusters are spread more evenly.
    unevenness = 1 + costs.paired_slowdown * (is_small and split_k == 1 and fill > 0.5)

    multiply = build.computed_m * tile.n / costs.multiply_adds  # these three are for each byte of K
    scaling = build.has_block_scales * build.slabs * (build.warp_n // build.scale_span) * costs.weight_scale_us / GROUP
    latency = costs.load_latency_us / (tile.stages * tile.k)
    block_traffic = shape.batch * (shape.m + shape.n) * shape.k * unevenness / blocks
    epilogue = costs.output_bytes * max(rows, 64) * tile.n / costs.load_bytes / split_k
    sums = costs.exchange_bytes * rows * tile.n / costs.load_bytes * (1 - 1 / split_k)
    exchange = (sums + costs.slice_us * split_k * tile.n / 64 + costs.last_slice_us * fill) * (split_k > 1)
    # Grouped tiles load their scales ahead, and in their timings teams do not gain what they would hide.
    between_dense_tiles = epilogue * (tile.teams == 1) + costs.tile_scales_us * build.has_block_scales
    between_tiles = exchange + (epilogue if build.is_grouped else between_dense_tiles)

    def wave(count: int, pause: float) -> float:
        busy = count / processors
        loads = _l2_reads(tile, shape, split_k, count, busy, costs) * unevenness * busy / costs.load_bytes
        arithmetic = multiply * (1 + costs.power_slowdown * busy**2) + scaling
        k_loop = k * overlapped(costs.overlap, arithmetic, loads, latency)
        memory = count * block_traffic * (1 + costs.idle_slowdown * (1 - busy)) / costs.memory_bytes
        return overlapped(costs.overlap, k_loop + pause, memory)

    whole_waves, last = divmod(blocks - 1, room)
    waves = (whole_waves and whole_waves * wave(room, between_tiles)) + wave(last + 1, 0)
    return costs.launch_us + waves + costs.drain_steps * tile.k * multiply + exchange + epilogue
