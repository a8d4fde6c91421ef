"""The loop whose operands pass through registers, on every chip: hip/gemm/mma/pipeline.h."""

import math
from functools import cached_property

from bimetal.backends.gpu import Geometry
from bimetal.backends.targets import KIB
from bimetal.formats import GROUP
from bimetal.tiles.config import Shape
from bimetal.tiles.costs import Costs, overlapped
from bimetal.tiles.loops.loop import PROCESSOR_REGISTERS, PROMOTION_K, Loop, Rules
from bimetal.tiles.rounding import ceil_div, round_up

LARGE_WEIGHT_BYTES, _LEAST_BUSY_SHARE = 16 << 20, 0.8
_MOST_REGISTERS = 256  # of any listed tile
_SIMDS = 4  # in a CDNA compute unit, and in an RDNA workgroup processor


def resident_blocks(build: Loop, registers: int) -> int:
    """How many blocks one processor can hold at once."""
    if build.target.vendor == "nvidia":
        return min(PROCESSOR_REGISTERS // (build.threads * registers), build.blocks_in_shared_memory)
    if build.target.warp_size == 64:
        register_file, granule, most_waves, lds_bytes = 512, 8, 8, build.target.shared_bytes
    else:
        register_file, granule = (1024, 16) if build.target.name in ("gfx1102", "gfx1150") else (1536, 24)
        most_waves, lds_bytes = 16, 128 * KIB
    waves_per_simd = min(register_file // round_up(registers, granule), most_waves)
    return min(_SIMDS * waves_per_simd // build.consumer_warps, lds_bytes // build.shared_bytes)


class MmaLoop(Loop):
    has_straight_epilogues = False  # other blocks on the processor hide the general one
    producer_warps, register_headroom = 0, 2

    def __post_init__(self) -> None:
        super().__post_init__()
        tile, is_cdna = self.tile, self.target.warp_size == 64
        # A lane's columns repeat with every atom, or on CDNA every two. A strip is that period if a warp has an even
        # number of them, and otherwise divides it.
        period = 32 if is_cdna and self.warp_n % 32 == 0 else 16
        self.strip = period if self.warp_n % (2 * period) == 0 else 8 if self.target.vendor == "nvidia" else period // 8

        # See hip/gemm/mma/amd/routes.h. The compiler cannot count direct loads, so waits for scales would drain them.
        has_whole_copies = math.gcd(tile.m, tile.n) * tile.k % (16 * self.threads) == 0
        suits_direct = (tile.stages, tile.in_flight) == (2, 1) and has_whole_copies and not self.has_block_scales
        self.is_direct = self.target.name == "gfx950" and suits_direct

        def with_window(groups: int) -> int:
            scale_rows = tile.m + round_up(tile.n // self.scale_span, 4) + 32 // groups
            return round_up(self.shared_bytes + 4 * groups * scale_rows * self.has_block_scales, 128)

        if self.target.vendor == "amd" and with_window(self.window_groups) > self.target.shared_bytes:
            self.window_groups = max(self.window_groups // 2, tile.k // GROUP)
        self.shared_bytes = with_window(self.window_groups)

    @cached_property
    def blocks_per_processor(self) -> int:
        # Allowed over 256 registers, older compilers put the sums in those that only matrix instructions can use.
        queue_registers = self.tile.in_flight * self.stage_bytes // (4 * self.threads)
        is_light = self.target.warp_size == 64 and self.sum_registers + queue_registers <= 96
        return 8 // self.consumer_warps if is_light else super().blocks_per_processor

    def least_split_k(self, shape: Shape) -> int:
        # The model would trust a few AMD processors to stream a whole weight, at rates that nobody has timed.
        is_large = self.count_weight_rows(shape) * shape.k >= LARGE_WEIGHT_BYTES
        if self.target.vendor == "amd" and shape.m <= 16 and is_large:
            return math.ceil(_LEAST_BUSY_SHARE * self.target.processors / self.count_tiles(shape))
        return 1

    def _own_macros(self) -> dict[str, int]:
        return {"IN_FLIGHT": self.tile.in_flight, "DIRECT_TO_LDS": int(self.is_direct)}

    def _own_rules(self) -> Rules:
        tile, target = self.tile, self.target
        yield (tile.teams, tile.multicast, tile.store_buffers) == (1, 1, 0), "it has fields that only wgmma takes"
        yield tile.m == self.computed_m, "m must be a multiple of 16 x warps_m"
        yield self.threads * 16 % (8 * tile.k) == 0, "its threads must copy a multiple of 8 rows at once"
        is_widened = target.widens_fp8 and self.variant.mode != "int8"
        yield not is_widened or self.sum_registers <= 32, "FP8 on this chip's mma loop takes 32 sums a thread"
        yield tile.stages >= 2 or target.vendor == "amd", "NVIDIA needs 2 or more stages"
        yield tile.stages <= 2 or target.vendor == "nvidia", "AMD takes 1 or 2 stages"

    def geometry(self, shape: Shape) -> Geometry:
        return Geometry.line(self.count_tiles(shape) * self.tile.split_k, self.threads, self.shared_bytes)

    def slice_workspace_bytes(self, shape: Shape) -> int:
        return 4 * self.count_tiles(shape) * self.tile.m * self.tile.n

    def microseconds(self, shape: Shape, split_k: int, costs: Costs) -> float:
        tile, rows, processors = self.tile, min(self.tile.m, shape.m), self.target.processors
        blocks, loaded_k = self.count_even_tiles(shape) * split_k, self.slice_length(shape, split_k)
        k = round_up(loaded_k, tile.k * tile.in_flight)  # with the steps of zeros that fill the last lap
        # The blocks that share a processor wait for memory together.
        steps_in_flight = tile.in_flight if self.target.vendor == "amd" else tile.stages - 1
        latency, resident = costs.load_latency_us / (tile.k * steps_in_flight), resident_blocks(self, _MOST_REGISTERS)
        multiply = tile.m * tile.n / costs.multiply_adds
        promotion = costs.promotion_us + costs.weight_scale_us * (
            self.warp_n // self.scale_span * self.has_block_scales
        )
        stalls = costs.step_us / tile.k + self.promotes * self.slabs / PROMOTION_K * promotion
        load = (tile.m / costs.cached_token_speedup + tile.n) / costs.load_bytes * (loaded_k / k)
        memory = shape.batch * (costs.token_traffic * shape.m + shape.n) * shape.k / costs.memory_bytes
        if shape.m > tile.m:
            memory *= costs.split_rows_traffic if split_k > 1 else costs.rows_traffic
        epilogue = costs.output_bytes * max(rows, 64) * tile.n / costs.load_bytes
        exchange = costs.exchange_us + costs.exchange_bytes * rows * tile.n * split_k / costs.load_bytes

        def wave(count: int) -> float:
            sharing = ceil_div(count, processors)
            per_k = overlapped(costs.load_overlap, sharing * (multiply + stalls), sharing * load + latency)
            k_loop = k * (per_k + costs.power_slowdown * multiply * count / processors)
            busy = overlapped(costs.memory_overlap, k_loop, memory * count / blocks)
            return busy + exchange * (split_k > 1) + math.pow(sharing, costs.epilogue_sharing) * epilogue

        whole_waves, last = divmod(blocks - 1, resident * processors)
        return costs.launch_us + whole_waves * wave(resident * processors) + wave(last + 1)
