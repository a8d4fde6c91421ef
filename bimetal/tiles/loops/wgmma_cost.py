"""The wgmma loop's cost model. configs/sm_90a.yaml has its constants, and says what each means.

A launch is waves of blocks. Each lasts as long as its K loops or its share of the memory traffic, whichever is longer.
"""

import math
from typing import TYPE_CHECKING

from bimetal.tiles.config import Shape
from bimetal.tiles.costs import Costs, overlapped
from bimetal.tiles.rounding import ceil_div, round_up

if TYPE_CHECKING:
    from bimetal.tiles.loops.wgmma import WgmmaLoop

PREFETCH_BYTES = 4 << 20  # of the weight: what memory can deliver in the gap between two kernels


class WgmmaCost:
    def __init__(self, build: "WgmmaLoop", shape: Shape, split_k: int, costs: Costs) -> None:
        self.build, self.shape, self.split_k, self.costs = build, shape, split_k, costs
        tile, self.processors = build.tile, build.target.processors
        self.blocks = build.count_tiles(shape) * split_k
        self.k = build.slice_length(shape, split_k)
        self.tile_rows, self.tile_cols = ceil_div(shape.m, tile.m), ceil_div(shape.n, tile.n)
        self.rows, self.mean_rows = min(tile.m, shape.m), shape.m / self.tile_rows

        # A cluster cannot span two groups of SMs, so clusters of more than two leave some over.
        spare = round(costs.spare_sms_per_slice * split_k if split_k % 4 else costs.spare_sms_in_fours)
        self.room = self.processors if split_k <= 2 else max(split_k, self.processors - spare)
        self.wave = self.processors if build.blocks_per_processor > 1 else self.room
        resident = min(self.blocks, self.processors)
        self.fill = resident / self.processors
        # The share of the blocks that find a place, and so can prefetch, while the kernel before still runs. If only
        # some do, the blocks are out of step, which is worse than if none did.
        early = max(self.wave * build.blocks_per_processor / resident - 1, 0)
        self.is_early = early >= 1
        # Where two blocks fit on an SM, some SMs get two while others get none. Clusters are spread more evenly.
        self.pairs_up = build.blocks_per_processor > 1 and split_k == 1
        self.unevenness = 1 + costs.out_of_step_slowdown * early * (not self.is_early)
        self.unevenness += costs.paired_slowdown * (self.pairs_up and self.fill > 0.5)

        # These three are for each byte of K.
        self.multiply = build.computed_m * max(tile.n, costs.narrowest_cols) / costs.multiply_adds
        promotion = build.weight_scales * costs.weight_scale_us + (build.consumer_warps == 4) * costs.lone_promotion_us
        self.stalls = costs.step_us / tile.k + build.promotions_per_k * promotion
        misses = min(shape.m * shape.k / costs.cached_token_bytes, 1) ** 2
        latency = costs.load_latency_us + build.has_block_scales * costs.scale_latency_us + misses * costs.token_miss_us
        self.latency = latency / (tile.stages * tile.k)

    def sharers(self, blocks: int) -> tuple[float, float]:
        """How many blocks one read of L2 serves, for tokens and for weights. A group of SMs merges equal requests."""
        tile, costs = self.build.tile, self.costs
        if self.split_k == tile.multicast == 1:  # a group gets a run of neighbouring tiles
            band = min(self.tile_rows, tile.band)
            return 1 + costs.token_sharers / band, 1 + costs.weight_sharers * (band - 1)
        # Clusters are dealt to the groups in turn, so they share a row or a column only by chance.
        tiles, others = blocks / self.split_k, costs.chance_sharers * (blocks / self.processors) ** 2 / self.split_k
        rows = min(self.tile_rows, max(tile.band * tile.cluster_m, tiles / self.tile_cols))
        return tile.cluster_n + others / rows, tile.cluster_m + 2 * others / max(tiles / rows, 1)

    def k_loop(self, blocks: int) -> float:
        """In a wave of so many. Its bound is the matrix units, L2, or the latency of loads."""
        tile, costs, busy = self.build.tile, self.costs, blocks / self.processors
        slowdown = costs.int8_power_slowdown if self.build.variant.mode == "int8" else costs.fp8_power_slowdown
        slowdown += costs.unshared_slowdown * (tile.multicast == 1)
        multiply = self.multiply * (1 + slowdown * busy**2) + self.stalls
        token_sharers, weight_sharers = self.sharers(blocks)
        reads = self.mean_rows / token_sharers + tile.n / weight_sharers
        straddling = 1 + costs.straddling_slowdown * math.log2(128 / math.gcd(round_up(self.shape.k, 16), 128))
        from_cache = reads * straddling * self.unevenness * busy / costs.load_bytes
        return self.k * overlapped(costs.k_loop_overlap, multiply, from_cache, self.latency)

    def memory(self, traffic: float, blocks: int) -> float:
        return traffic / self.costs.memory_bytes * (1 + self.costs.idle_slowdown * (1 - blocks / self.processors))

    def exchange(self) -> float:
        """Of split-K's sums. Much of it is waiting for the last slice, which takes longer on a full chip."""
        if self.split_k == 1:
            return 0
        width, costs = self.build.tile.n, self.costs
        sums = costs.exchange_bytes * self.rows * width / costs.load_bytes * (1 - 1 / self.split_k)
        fixed = costs.slice_us * self.split_k * width / 64 + costs.wide_exchange_us * (width > 32)
        return sums + fixed + costs.last_slice_us * self.fill + costs.queued_cluster_us * (self.blocks > self.room)

    def epilogue(self) -> float:
        build, costs = self.build, self.costs
        stores = costs.output_bytes * max(self.rows, 64) * build.tile.n / costs.load_bytes
        return (stores + build.slabs * build.warp_n // build.patch_cols * costs.patch_us) / self.split_k

    def total(self) -> float:
        tile, costs, has_blocks = self.build.tile, self.costs, self.build.has_block_scales
        exchange, epilogue = self.exchange(), self.epilogue()
        m, n, k, batch = self.shape
        traffic = batch * (m + n) * k * self.unevenness
        whole_waves, last = divmod(self.blocks - 1, self.wave)
        last += 1
        between_tiles = exchange + epilogue * (tile.teams == 1) + costs.tile_scales_us * has_blocks
        between_tiles += costs.paired_tile_us * self.pairs_up
        whole_memory = self.memory(traffic * self.wave / self.blocks, self.wave)
        whole_wave = overlapped(costs.memory_overlap, self.k_loop(self.wave) + between_tiles, whole_memory)
        prefetched = costs.prefetched_share * min(traffic, PREFETCH_BYTES) * self.is_early
        last_memory = self.memory(max(traffic * last / self.blocks - prefetched, 0), last)
        last_loop = self.k_loop(last) + costs.late_start_us * (not self.is_early)
        last_wave = overlapped(costs.memory_overlap, last_loop, last_memory)
        first_scales = costs.first_scales_us * has_blocks * self.mean_rows / 64 * last / self.processors
        drain = costs.drain_steps * tile.k * (self.multiply + self.stalls)
        return costs.launch_us + first_scales + whole_waves * whole_wave + last_wave + drain + exchange + epilogue
