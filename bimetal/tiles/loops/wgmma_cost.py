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
        has_room = split_k <= 2 or build.blocks_per_processor > 1
        self.wave = self.processors if has_room else max(split_k, self.processors - spare)
        self.fill = min(self.blocks / self.processors, 1)
        # Where two blocks fit on an SM, some SMs get two while others get none. Clusters are spread more evenly.
        pairs_up = build.blocks_per_processor > 1 and split_k == 1 and self.fill > 0.5
        self.unevenness = 1 + costs.paired_slowdown * pairs_up
        self.multiply = build.computed_m * tile.n / costs.multiply_adds  # for each byte of K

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
        multiply = self.multiply * (1 + costs.power_slowdown * busy**2)
        token_sharers, weight_sharers = self.sharers(blocks)
        reads = self.mean_rows / token_sharers + tile.n / weight_sharers
        straddling = 1 + costs.straddling_slowdown * math.log2(128 / math.gcd(round_up(self.shape.k, 16), 128))
        from_cache = reads * straddling * self.unevenness * busy / costs.load_bytes
        latency = costs.load_latency_us / (tile.stages * tile.k)
        return self.k * overlapped(costs.overlap, multiply, from_cache, latency)

    def total(self) -> float:
        build, tile, costs, (m, n, k, batch) = self.build, self.build.tile, self.costs, self.shape
        epilogue = costs.output_bytes * max(self.rows, 64) * tile.n / costs.load_bytes / self.split_k
        exchange = 0.0
        if self.split_k > 1:
            sums = costs.exchange_bytes * self.rows * tile.n / costs.load_bytes * (1 - 1 / self.split_k)
            exchange = sums + costs.slice_us * self.split_k * tile.n / 64 + costs.last_slice_us * self.fill
        between_tiles = exchange + epilogue * (tile.teams == 1) + costs.tile_scales_us * build.has_block_scales
        block_traffic = batch * (m + n) * k * self.unevenness / self.blocks

        def wave(blocks: int, pause: float) -> float:
            idleness = 1 + costs.idle_slowdown * (1 - blocks / self.processors)
            memory = blocks * block_traffic * idleness / costs.memory_bytes
            return overlapped(costs.overlap, self.k_loop(blocks) + pause, memory)

        whole_waves, last = divmod(self.blocks - 1, self.wave)
        waves = (whole_waves and whole_waves * wave(self.wave, between_tiles)) + wave(last + 1, 0)
        return costs.launch_us + waves + costs.drain_steps * tile.k * self.multiply + exchange + epilogue
