"""The loop whose operands pass through registers, on every chip: hip/gemm/mma/pipeline.h."""

from bimetal.backends.gpu import Geometry
from bimetal.tiles.config import Shape
from bimetal.tiles.costs import Costs, overlapped
from bimetal.tiles.loops.loop import PROMOTION_K, Loop, Rules
from bimetal.tiles.rounding import round_up


class MmaLoop(Loop):
    has_straight_epilogues = False  # other blocks on the processor hide the general one
    producer_warps, register_headroom = 0, 2

    def __post_init__(self) -> None:
        super().__post_init__()
        # A lane has the same columns of every atom. Where a warp's atoms do not pair up, strips divide each of them.
        self.strip = 16 if self.warp_n % 32 == 0 else 8 if self.target.vendor == "nvidia" else 2
        scale_rows = (self.tile.m + round_up(self.tile.n // self.scale_span, 4) + 4) * self.has_block_scales
        self.shared_bytes = round_up(self.shared_bytes + 4 * self.window_groups * scale_rows, 128)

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
        blocks, k = self.count_tiles(shape) * split_k, self.slice_length(shape, split_k)
        multiply = tile.m * tile.n / costs.multiply_adds
        promotion = costs.promotion_us + costs.weight_scale_us * (
            self.warp_n // self.scale_span * self.has_block_scales
        )
        stalls = costs.step_us / tile.k + self.promotes * self.slabs / PROMOTION_K * promotion
        load = (tile.m / costs.cached_token_speedup + tile.n) / costs.load_bytes
        per_k = overlapped(costs.load_overlap, multiply + stalls, load)
        memory = shape.batch * (costs.token_traffic * shape.m + shape.n) * shape.k / costs.memory_bytes
        if shape.m > tile.m:
            memory *= costs.split_rows_traffic if split_k > 1 else costs.rows_traffic
        epilogue = costs.output_bytes * max(rows, 64) * tile.n / costs.load_bytes
        exchange = costs.exchange_us + costs.exchange_bytes * rows * tile.n * split_k / costs.load_bytes

        def wave(count: int) -> float:
            k_loop = k * (per_k + costs.power_slowdown * multiply * count / processors)
            return (
                overlapped(costs.memory_overlap, k_loop, memory * count / blocks) + exchange * (split_k > 1) + epilogue
            )

        whole_waves, last = divmod(blocks - 1, processors)
        return costs.launch_us + whole_waves * wave(processors) + wave(last + 1)
