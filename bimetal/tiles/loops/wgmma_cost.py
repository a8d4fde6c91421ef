"""The cost model: about how many microseconds a build takes on a shape. Only the order of its answers matters.

A launch is waves of blocks. Each lasts as long as its K loops or its share of the memory traffic, whichever is longer.
The wgmma loop's constants were fitted to the candidates' times on some 5,000 shapes on an H100, with the launches back
to back as `bimetal tune` has them. Those of the mma loop are estimates.
"""

import math

from bimetal.tiles.config import Shape
from bimetal.tiles.counts import count_tiles
from bimetal.tiles.loops.loop import GROUP, Build
from bimetal.tiles.rates import Rates
from bimetal.tiles.rounding import ceil_div, round_up

PREFETCH_BYTES = 4 << 20  # of the weight: what memory can deliver in the gap between two kernels

_LOAD_LATENCY_US, _SCALE_LATENCY_US, _TOKEN_MISS_US = 1.42, 0.28, 0.43  # which a block's stages must cover
_CACHED_TOKEN_BYTES = 25e6  # half of L2, since each half keeps its own copy
_NARROWEST_WGMMA = 52.6  # a narrower one takes as long, reading its tokens
_STEP_US = 0.03
_LONE_BATCH_US, _BLOCK_SCALE_US = 0.0168, 0.0071  # of a promotion that no warpgroup covers, and of each weight scale
_FULL_CHIP_SLOWDOWN = 0.297  # of FP8 matrix units, at the power limit; int8 loses half as much
_UNSHARED_SLOWDOWN = 0.03  # more, for the power of the loads that multicast would save
_PATCH_US = 0.073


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


def _cluster_room(processors: int, split_k: int) -> int:
    """A cluster cannot span two groups of SMs, so clusters of more than two leave some over."""
    return processors if split_k <= 2 else max(split_k, processors - (5 * split_k if split_k % 4 else 12))


class _WgmmaCost:
    def __init__(self, build: Build, shape: Shape, split_k: int, rates: Rates) -> None:
        self.build, self.shape, self.split_k, self.rates = build, shape, split_k, rates
        tile, self.processors = build.tile, build.target.processors
        self.blocks = count_tiles(build, shape) * split_k
        self.k = _slice_length(build, shape, split_k)
        self.tile_rows, self.tile_cols = ceil_div(shape.m, tile.m), ceil_div(shape.n, tile.n)
        self.rows, self.mean_rows = min(tile.m, shape.m), shape.m / self.tile_rows
        self.has_blocks = build.variant.summation == "block"

        self.room = _cluster_room(self.processors, split_k)
        self.wave = self.processors if build.blocks_per_processor > 1 else self.room
        resident = min(self.blocks, self.processors)
        self.fill = resident / self.processors
        # The share of the blocks that find a place, and so can prefetch, while the kernel before still runs. If only
        # some do, the blocks are out of step, which is worse than if none did.
        early = max(self.wave * build.blocks_per_processor / resident - 1, 0)
        self.is_early = early >= 1
        # Where two blocks fit on an SM, some SMs get two while others get none. Clusters are spread more evenly.
        # This counts for more than the fit gave, since it costs more after a quantizer than after a GEMM.
        self.pairs_up = build.blocks_per_processor > 1 and split_k == 1
        self.unevenness = 1 + 0.178 * early * (not self.is_early) + 0.15 * (self.pairs_up and self.fill > 0.5)

        (promotions, scales), is_lone = _promotions(build), build.consumer_warps == 4
        # These three are for each byte of K.
        self.multiply = build.computed_m * max(tile.n, _NARROWEST_WGMMA) / rates.multiply_adds
        self.stalls = _STEP_US / tile.k + promotions * (scales * _BLOCK_SCALE_US + is_lone * _LONE_BATCH_US)
        misses = min(shape.m * shape.k / _CACHED_TOKEN_BYTES, 1) ** 2
        latency = _LOAD_LATENCY_US + self.has_blocks * _SCALE_LATENCY_US + misses * _TOKEN_MISS_US
        self.latency = latency / (tile.stages * tile.k)

    def sharers(self, blocks: int) -> tuple[float, float]:
        """How many blocks one read of L2 serves, for tokens and for weights. A group of SMs merges equal requests."""
        tile = self.build.tile
        if self.split_k == tile.multicast == 1:  # a group gets a run of neighbouring tiles
            band = min(self.tile_rows, tile.band)
            return 1 + 5.76 / band, 1 + 0.326 * (band - 1)
        # Clusters are dealt to the groups in turn, so they share a row or a column only by chance.
        tiles, others = blocks / self.split_k, 7.5 * (blocks / self.processors) ** 2 / self.split_k
        rows = min(self.tile_rows, max(tile.band * tile.cluster_m, tiles / self.tile_cols))
        return tile.cluster_n + others / rows, tile.cluster_m + 2 * others / max(tiles / rows, 1)

    def k_loop(self, blocks: int) -> float:
        """In a wave of so many. Its bound is the matrix units, L2, or the latency of loads."""
        tile, busy = self.build.tile, blocks / self.processors
        slowdown = _FULL_CHIP_SLOWDOWN / (2 if self.build.variant.mode == "int8" else 1)
        slowdown += _UNSHARED_SLOWDOWN * (tile.multicast == 1)
        multiply = self.multiply * (1 + slowdown * busy**2) + self.stalls
        token_sharers, weight_sharers = self.sharers(blocks)
        reads = self.mean_rows / token_sharers + tile.n / weight_sharers
        straddling = 1 + 0.225 * math.log2(128 / math.gcd(round_up(self.shape.k, 16), 128))  # rows off a cache line
        from_cache = reads * straddling * self.unevenness * busy / self.rates.load_bytes
        return self.k * _overlapped(8, multiply, from_cache, self.latency)

    def memory(self, traffic: float, blocks: int) -> float:
        """Few blocks do not keep all of memory busy."""
        return traffic / self.rates.memory_bytes * (1 + 0.335 * (1 - blocks / self.processors))

    def exchange(self) -> float:
        """Of split-K's sums. Much of it is waiting for the last slice, which takes longer on a full chip."""
        if self.split_k == 1:
            return 0
        width = self.build.tile.n
        sums = 3.37 * self.rows * width / self.rates.load_bytes * (1 - 1 / self.split_k)
        fixed = 0.12 * self.split_k * width / 64 + 0.2 * (width > 32)
        return sums + fixed + 0.624 * self.fill + 1.07 * (self.blocks > self.room)

    def epilogue(self) -> float:
        build, tile = self.build, self.build.tile
        patches = build.slabs * build.warp_n // build.patch_cols
        return (1.2 * max(self.rows, 64) * tile.n / self.rates.load_bytes + patches * _PATCH_US) / self.split_k

    def total(self) -> float:
        tile, exchange, epilogue = self.build.tile, self.exchange(), self.epilogue()
        m, n, k, batch = self.shape
        traffic = batch * (m + n) * k * self.unevenness
        whole_waves, last = divmod(self.blocks - 1, self.wave)
        last += 1
        between_tiles = exchange + epilogue * (tile.teams == 1) + 0.674 * self.has_blocks + self.pairs_up
        whole_memory = self.memory(traffic * self.wave / self.blocks, self.wave)
        whole_wave = _overlapped(6, self.k_loop(self.wave) + between_tiles, whole_memory)
        prefetched = 0.41 * min(traffic, PREFETCH_BYTES) * self.is_early
        last_memory = self.memory(max(traffic * last / self.blocks - prefetched, 0), last)
        last_wave = _overlapped(6, self.k_loop(last) + 0.375 * (not self.is_early), last_memory)
        first_scales = 0.34 * self.has_blocks * self.mean_rows / 64 * last / self.processors
        drain = 1.83 * tile.k * (self.multiply + self.stalls)  # the steps that are left when the last load arrives
        return 1.09 + first_scales + whole_waves * whole_wave + last_wave + drain + exchange + epilogue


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
