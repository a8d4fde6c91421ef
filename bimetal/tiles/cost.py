"""The cost model: about how many microseconds a build takes on a shape. Only the order of its answers matters.

A launch is waves of blocks. Each lasts as long as its K loops or its share of the memory traffic, whichever is longer.
The wgmma loop's constants were fitted to the candidates' times on some 6,000 shapes on an H100, with the launches back
to back as `bimetal tune` has them. Those of the mma loop are estimates.
"""

import math

from bimetal.tiles.build import GROUP, Build
from bimetal.tiles.config import Shape
from bimetal.tiles.counts import count_tiles
from bimetal.tiles.rates import Rates
from bimetal.tiles.rounding import ceil_div, round_up

PREFETCH_BYTES = 4 << 20  # of the weight: what memory can deliver in the gap between two kernels

_LOAD_LATENCY_US, _SCALE_LATENCY_US = 1.53, 0.21  # which a block's stages must cover
_STEP_US = 0.069
_LONE_BATCH_US, _BLOCK_SCALE_US = 0.024, 0.0067  # of a promotion that no warpgroup covers, and of each weight scale
_FULL_CHIP_SLOWDOWN = 0.144  # of FP8 matrix units, at the power limit; int8 loses half as much
_PATCH_US = 0.067


def estimate(build: Build, shape: Shape, split_k: int, rates: Rates) -> float:
    return _WgmmaCost(build, shape, split_k, rates).total() if build.is_wgmma else _mma(build, shape, split_k, rates)


def _overlapped(power: float, *times: float) -> float:
    """The longest, and a little more when another comes close to it."""
    return float(sum(time**power for time in times) ** (1 / power))


def _slice_length(build: Build, shape: Shape, split_k: int) -> int:
    return ceil_div(ceil_div(shape.k, build.tile.k), split_k) * build.tile.k


def _promotions(build: Build) -> tuple[float, int]:
    """How many a warp makes for each byte of K, and how many weight scales each needs."""
    scales = build.warp_n // build.scale_span if build.variant.summation == "block" else 0
    return build.promotes * build.slabs / GROUP, scales


def _usable_processors(build: Build, split_k: int) -> int:
    """A cluster cannot span two groups of SMs, so clusters of more than two leave some over."""
    if split_k <= 2 or build.blocks_per_processor > 1:
        return build.target.processors
    return max(split_k, build.target.processors - (5 * split_k if split_k % 4 else 12))


class _WgmmaCost:
    def __init__(self, build: Build, shape: Shape, split_k: int, rates: Rates) -> None:
        self.build, self.shape, self.split_k, self.rates = build, shape, split_k, rates
        tile, self.processors = build.tile, build.target.processors
        self.blocks = count_tiles(build, shape) * split_k
        self.k = _slice_length(build, shape, split_k)
        self.wave = _usable_processors(build, split_k)
        resident = min(self.blocks, self.processors)
        self.fill = resident / self.processors
        # The share of its blocks that find room, and so can prefetch, while the kernel before still runs.
        self.early = min(max(self.wave * build.blocks_per_processor / resident - 1, 0), 1)
        # Where two blocks fit on an SM, some SMs get two while others get none. Clusters are spread more evenly.
        self.pairs_up = build.blocks_per_processor > 1 and split_k == 1
        self.has_blocks = build.variant.summation == "block"
        tile_rows = ceil_div(shape.m, tile.m)
        self.rows, self.mean_rows = min(tile.m, shape.m), shape.m / tile_rows
        self.contention = math.log2(min(tile_rows, tile.band))  # among the tiles that want a weight row at once
        (promotions, scales), is_lone = _promotions(build), build.consumer_warps == 4
        self.multiply = build.computed_m * tile.n / rates.multiply_adds  # these two are for each byte of K
        self.stalls = _STEP_US / tile.k + promotions * (scales * _BLOCK_SCALE_US + is_lone * _LONE_BATCH_US)

    def k_loop(self, blocks: int) -> float:
        """In a wave of so many. Its bound is the matrix units, L2, the SM's own loads, or their latency."""
        tile, busy = self.build.tile, blocks / self.processors
        slowdown = _FULL_CHIP_SLOWDOWN * busy / (2 if self.build.variant.mode == "int8" else 1)
        # Rows that start inside a cache line cost more, and nearly twice as much if they start inside a sector.
        straddling = 0.875 + 16 / math.gcd(round_up(self.shape.k, 16), 128)
        from_cache = (self.mean_rows / tile.cluster_n + tile.n / tile.cluster_m) * straddling * busy
        own_loads = (self.mean_rows + tile.n) * 0.256 * (self.contention + tile.multicast - 1)
        return self.k * max(
            self.multiply * (1 + slowdown) + self.stalls,
            max(from_cache, own_loads) / self.rates.load_bytes,
            (_LOAD_LATENCY_US + self.has_blocks * _SCALE_LATENCY_US) / (tile.stages * tile.k),
        )

    def traffic(self) -> float:
        """The launch's bytes, weighed by how badly its blocks ask for them."""
        m, n, k, batch = self.shape
        sharing = 0.228 * self.contention + 0.128 * (self.contention > 0 and self.split_k > 1)
        if self.build.blocks_per_processor > 1:
            unevenness = 0.147 * self.fill**4 + 0.068 * (self.pairs_up and self.fill > 0.5)
        else:
            unevenness = 0.148 * self.early * (self.early < 1)  # some blocks have a head start
        contended = (n + min(2 * m, n)) * sharing / self.build.tile.cluster_m**2
        return batch * (2 * m + n + contended) * k * (1 + unevenness)

    def memory(self, traffic: float, blocks: int) -> float:
        """Few blocks do not keep all of memory busy."""
        return traffic / self.rates.memory_bytes * (1 + 0.356 * (1 - blocks / self.processors))

    def exchange(self) -> float:
        """Of split-K's sums. Much of it is waiting for the last slice, which takes longer on a full chip."""
        if self.split_k == 1:
            return 0
        sums = 14.2 * self.rows * self.build.tile.n / self.rates.load_bytes * (1 - 1 / self.split_k)
        fixed = 0.084 * self.split_k + 0.46 * (self.build.tile.n > 32) + 0.2 * (self.k <= 512)
        waits = self.fill * (0.46 if self.split_k == 2 else 0.77) + 1.23 * (self.blocks > self.wave)
        return sums + fixed + waits

    def epilogue(self) -> float:
        build, tile = self.build, self.build.tile
        patches = build.slabs * build.warp_n // build.patch_cols
        return (3 * max(self.rows, 64) * tile.n / self.rates.load_bytes + patches * _PATCH_US) / self.split_k

    def total(self) -> float:
        tile, traffic, exchange, epilogue = self.build.tile, self.traffic(), self.exchange(), self.epilogue()
        whole_waves, last = divmod(self.blocks - 1, self.wave)
        last += 1
        between_tiles = exchange + epilogue * (tile.teams == 1) + 0.8 * self.has_blocks + 1.09 * self.pairs_up
        whole_memory = self.memory(traffic * self.wave / self.blocks, self.wave)
        whole_wave = _overlapped(5, self.k_loop(self.wave) + between_tiles, whole_memory)
        prefetched = 0.4 * min(traffic, PREFETCH_BYTES) * (self.early == 1)
        last_memory = self.memory(max(traffic * last / self.blocks - prefetched, 0), last)
        last_wave = _overlapped(5, self.k_loop(last) + 0.4 * (1 - self.early), last_memory)
        first_scales = 0.53 * self.has_blocks * self.mean_rows / 64 * last / self.processors
        start = 0.7 + 0.29 * (self.early < 1) + first_scales
        drain = 2.3 * tile.k * (self.multiply + self.stalls)  # the steps that are left when the last load arrives
        return start + whole_waves * whole_wave + last_wave + drain + exchange + epilogue


def _mma(build: Build, shape: Shape, split_k: int, rates: Rates) -> float:
    tile, rows, processors = build.tile, min(build.tile.m, shape.m), build.target.processors
    blocks, k = count_tiles(build, shape) * split_k, _slice_length(build, shape, split_k)
    promotions, scales = _promotions(build)
    multiply = tile.m * tile.n / rates.multiply_adds
    stalls = 0.03 / tile.k + promotions * (0.0144 + 0.005 * scales)
    load = (tile.m / 2.15 + tile.n) / rates.load_bytes  # the tokens come from the cache
    per_k = _overlapped(2, multiply + stalls, load)  # the same warps load and multiply, so the two overlap little
    memory = shape.batch * (2.9 * shape.m + shape.n) * shape.k / rates.memory_bytes
    if shape.m > tile.m:  # tiles share weights, and in a split they no longer run side by side
        memory *= 1.48 if split_k > 1 else 1.145
    epilogue = 3.7 * max(rows, 64) * tile.n / rates.load_bytes
    exchange = 1.5 + 3.52 * rows * tile.n * split_k / rates.load_bytes if split_k > 1 else 0

    def wave(count: int) -> float:
        k_loop = k * (per_k + 0.08 * multiply * count / processors)
        return _overlapped(3, k_loop, memory * count / blocks) + exchange + epilogue

    whole_waves, last = divmod(blocks - 1, processors)
    return 1.55 + whole_waves * wave(processors) + wave(last + 1)
