"""Hopper's loop, on the copy engine and wgmma: cuda/sm90/pipeline.cuh."""

import math

from bimetal.backends.gpu import Geometry, Gpu
from bimetal.backends.kernel_args import KernelArgs
from bimetal.backends.targets import Target
from bimetal.tiles.config import Shape
from bimetal.tiles.loops.loop import MAX_SUM_REGISTERS, PROMOTION_K, Followers, Loop, Rules
from bimetal.tiles.loops.tensor_maps import SWIZZLE_BYTES, describe_block_scales, describe_matrices, follower
from bimetal.tiles.loops.wgmma_cost import wgmma_microseconds
from bimetal.tiles.rounding import round_up

_LARGEST_CLUSTER = 8


class WgmmaLoop(Loop):
    has_straight_epilogues = True
    producer_warps, register_headroom = 4, 1

    def __post_init__(self) -> None:
        super().__post_init__()
        tile = self.tile
        # The width of the piece that a warp finishes at once. The copy engine's swizzles need a power of two.
        holds_two = self.variant.gating and self.epilogue == "general"  # which has no registers for two wide ones
        self.patch_cols = math.gcd(self.warp_out_n, 64 if tile.store_buffers and not holds_two else 32)
        if tile.k // PROMOTION_K * self.slabs > 1 and self.sum_registers + 2 * self.slab_registers <= MAX_SUM_REGISTERS:
            self.partial_sets *= 2
        # The slices of K are a cluster, and exchange their sums through the stages.
        exchanged_cols = tile.n if self.variant.gating else self.patch_cols
        has_room = tile.stages * self.stage_bytes >= 4 * tile.m * tile.n + 64 * exchanged_cols * _LARGEST_CLUSTER
        self.max_split_k = _LARGEST_CLUSTER if tile.teams == 1 and tile.multicast == 1 and has_room else 1

        # An expert's K can be too short to hide the load of its tile's coefficients, which then starts tiles sooner.
        tiles_at_once = 1 if self.variant.grouping != "grouped" else 2 if tile.m > 32 or tile.teams > 1 else 4
        self.coefficient_slots = tile.teams * tiles_at_once
        self.shared_bytes += (self.coefficient_slots - tile.teams) * (self.coefficient_bytes + 16)

        # Each change of window stalls the loop, and a short tile comes to one sooner.
        self.window_groups = 16 if tile.m > 32 else 32
        if self._with_windows(self.window_groups) > self.target.shared_bytes:
            self.window_groups //= 2
        self.shared_bytes = self._with_windows(self.window_groups)

    def _with_windows(self, groups: int) -> int:
        """The shared bytes of the stages and coefficients, with all that this loop adds."""
        tile, scale_row = self.tile, 4 * groups * self.has_block_scales
        alignment, barriers = max(8 * scale_row, SWIZZLE_BYTES), 16 * tile.stages + 192
        stores = self.consumer_warps * tile.store_buffers * 32 * self.patch_cols or (alignment if scale_row else 0)
        windows = max(self.coefficient_slots, 2)
        scales = windows * scale_row * (tile.m + 8) + 32 * (windows - 2)
        return round_up(self.shared_bytes + stores + scales + barriers, alignment)

    @staticmethod
    def runs_on(target: Target) -> bool:
        return target.is_hopper

    def _own_rules(self) -> Rules:
        tile = self.tile
        yield self.runs_on(self.target), "the wgmma loop needs sm_90a"
        yield tile.warps_m % 4 == 0 and tile.m % 16 == 0, "wgmma needs warps_m of 4 or 8, and m in multiples of 16"
        yield tile.k >= SWIZZLE_BYTES and tile.stages >= 2, "wgmma needs k of 128 or more, and 2 or more stages"
        yield tile.multicast <= 2, "only one of cluster_m and cluster_n may be 2"
        yield (
            self.patch_cols >= 16 or not tile.store_buffers,
            "gated, store buffers need n in multiples of 32 x warps_n",
        )
        yield tile.teams == 1 or not self.promotes, "teams need int8 or fast_accum"
        yield tile.stages * tile.n * tile.k >= (self.computed_m - tile.m) * SWIZZLE_BYTES, "it needs more stages"

    def _own_macros(self) -> dict[str, int]:
        return {
            "WGMMA": 1,
            "TEAMS": self.tile.teams,
            "COEFFICIENT_SLOTS": self.coefficient_slots,
            "STORE_BUFFERS": self.tile.store_buffers,
            "WARP_N": self.warp_n,
            "PATCH_COLS": self.patch_cols,
            "PARTIAL_SETS": self.partial_sets,
            "CAN_SPLIT_K": int(self.max_split_k > 1),
        }

    def geometry(self, shape: Shape) -> Geometry:
        """Blocks are persistent and share the tiles, unless they split K."""
        tile, blocks = self.tile, self.count_tiles(shape) * self.tile.split_k
        if tile.split_k == 1:
            blocks = min(blocks, max(self.target.processors // tile.multicast, 1) * tile.multicast)
        return Geometry.line(blocks, self.threads, self.shared_bytes, tile.multicast * tile.split_k)

    def fill_args(self, args: KernelArgs, gpu: Gpu, shape: Shape, out_item: int, aligned_scales: bool) -> Followers:
        maps = describe_matrices(args, self, shape, out_item)
        if self.has_block_scales and aligned_scales:
            maps |= describe_block_scales(args, self, shape)
        args.has_out_map, args.has_scale_maps = "out" in maps, "b_scale" in maps
        args.window_pitch, args.window_swizzle = self.window_groups, self.window_groups - 4
        if args.has_scale_maps and "a_scale" not in maps:
            args.window_pitch, args.window_swizzle = args.a_scale.stride, 0
        return {name: follower(gpu, *described) for name, described in maps.items()}

    microseconds = wgmma_microseconds
