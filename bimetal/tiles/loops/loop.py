"""What a tile config means on one chip: its threads, memory and registers, whether it fits, and its kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from bimetal.backends.cpu.gemm import GROUP as GROUP
from bimetal.backends.jit.kernels import Kernel
from bimetal.backends.kernel_args import dtype_name, enumerator
from bimetal.backends.targets import KIB, Target
from bimetal.tiles.config import TileConfig, Variant
from bimetal.tiles.rounding import round_up

_LARGEST_CLUSTER = 8
Epilogue = Literal["plain", "activated", "general"]  # see hip/gemm/config.h
_EPILOGUE_REGISTERS, _LOOP_REGISTERS = 72, 56  # what a thread needs besides its sums, at the peak of each


@dataclass(frozen=True)
class Build:
    tile: TileConfig
    variant: Variant
    target: Target
    epilogue: Epilogue = "plain"

    @cached_property
    def is_wgmma(self) -> bool:
        return self.tile.loop == "wgmma"

    @cached_property
    def promotes(self) -> bool:
        return self.variant.summation_on(self.target) in ("promoted", "block")

    @cached_property
    def warp_n(self) -> int:
        return self.tile.n // self.tile.warps_n

    @cached_property
    def computed_m(self) -> int:
        return max(self.tile.m, 16 * self.tile.warps_m)

    @cached_property
    def slabs(self) -> int:
        """How many pieces of 16 rows each warp multiplies."""
        return self.computed_m // (16 * self.tile.warps_m)

    @cached_property
    def consumer_warps(self) -> int:
        return self.tile.warps_m * self.tile.warps_n * self.tile.teams

    @cached_property
    def threads(self) -> int:
        return (self.consumer_warps + (4 if self.is_wgmma else 0)) * self.target.warp_size

    @cached_property
    def patch_cols(self) -> int:
        """The width of the piece that a warp finishes at once. The copy engine's swizzles need a power of two."""
        if not self.is_wgmma:
            return self.warp_n
        return math.gcd(self.warp_n, 64 if self.tile.store_buffers else 32)

    @cached_property
    def sum_registers(self) -> int:
        return self.computed_m // self.tile.warps_m * self.warp_n // self.target.warp_size

    @cached_property
    def partial_registers(self) -> int:
        return 16 * self.warp_n // self.target.warp_size

    @cached_property
    def partial_sets(self) -> int:
        if not self.promotes:
            return 0
        batches = self.tile.k // GROUP * self.slabs
        return 2 if self.is_wgmma and batches > 1 and self.sum_registers + 2 * self.partial_registers <= 192 else 1

    @cached_property
    def scale_span(self) -> int:
        """How many adjacent columns of a warp always share a block scale."""
        return math.gcd(self.warp_n, GROUP)

    @cached_property
    def window_groups(self) -> int:
        """How many groups' block scales are loaded at once. A short tile uses them up sooner."""
        return 8 if not self.is_wgmma or self.tile.m > 64 else 16 if self.tile.m > 32 else 32

    @cached_property
    def stage_bytes(self) -> int:
        return (self.tile.m + self.tile.n) * self.tile.k

    @cached_property
    def shared_bytes(self) -> int:
        """An upper bound on the kernel's Pipeline::Shared, which asserts that it is one."""
        tile, summation = self.tile, self.variant.summation
        coefficients = 4 * (self.computed_m + 2 * tile.n) + 32
        if summation == "zero_point":
            coefficients += 4 * (self.computed_m + tile.n)
        size = tile.stages * self.stage_bytes + tile.teams * coefficients + 32
        scale_row = 4 * self.window_groups if summation == "block" else 0
        if not self.is_wgmma:
            return round_up(size + scale_row * (tile.m + round_up(tile.n // self.scale_span, 4) + 4), 128)
        alignment = max(8 * scale_row, 128)  # of the copy engine's swizzle
        stores = self.consumer_warps * tile.store_buffers * 32 * self.patch_cols or (alignment if scale_row else 0)
        return round_up(size + stores + 2 * scale_row * (tile.m + 8) + 16 * tile.stages + 192, alignment)

    @cached_property
    def blocks_per_processor(self) -> int:
        """Two where they fit. On Hopper the second is the next kernel's, which can then prefetch its weights."""
        reserved = KIB if self.target.vendor == "nvidia" else 0
        fits_memory = 2 * (self.shared_bytes + reserved) <= self.target.shared_bytes + reserved
        in_loop = self.partial_sets * self.partial_registers + _LOOP_REGISTERS
        registers = self.sum_registers + max(in_loop, _EPILOGUE_REGISTERS)
        return 2 if fits_memory and 2 * self.threads * (registers if self.is_wgmma else 2 * registers) <= 65536 else 1

    @cached_property
    def max_split_k(self) -> int:
        tile = self.tile
        if not self.is_wgmma:
            return 32
        stages_hold_sums = (
            tile.stages * self.stage_bytes >= 4 * tile.m * tile.n + 64 * self.patch_cols * _LARGEST_CLUSTER
        )
        return _LARGEST_CLUSTER if tile.teams == 1 and tile.multicast == 1 and stages_hold_sums else 1

    @cached_property
    def fault(self) -> str | None:
        """Why this cannot be built, if so."""
        return next((fault for holds, fault in self._rules() if not holds), None)

    def _rules(self) -> Iterator[tuple[bool, str]]:
        tile, target, shuffle = self.tile, self.target, self.variant.shuffle_rows
        yield tile.k & (tile.k - 1) == 0, "k must be a power of two"
        yield tile.n % (16 * tile.warps_n) == 0, "n must be a multiple of 16 x warps_n"
        yield self.computed_m % (16 * tile.warps_m) == 0, "m must be a multiple of 16 x warps_m"
        yield self.variant.summation != "block" or tile.k >= GROUP, "block scales need k of 128 or more"
        yield tile.n % (shuffle or 1) == 0, f"n must be a multiple of the weight's {shuffle} shuffled rows"
        yield self.consumer_warps <= 8, "a block may have at most 8 warps that multiply"
        if self.is_wgmma:
            yield target.is_hopper, "the wgmma loop needs sm_90a"
            yield tile.warps_m % 4 == 0 and tile.m % 16 == 0, "wgmma needs warps_m of 4 or 8, and m in multiples of 16"
            yield tile.k >= GROUP and tile.stages >= 2, "wgmma needs k of 128 or more, and 2 or more stages"
            yield tile.multicast <= 2, "only one of cluster_m and cluster_n may be 2"
            yield tile.teams == 1 or not self.promotes, "teams need int8 or fast_accum"
            yield tile.stages * tile.n * tile.k >= (self.computed_m - tile.m) * GROUP, "it needs more stages"
        else:
            yield (tile.teams, tile.multicast, tile.store_buffers) == (1, 1, 0), "it has fields that only wgmma takes"
            yield tile.m == self.computed_m, "m must be a multiple of 16 x warps_m"
            yield self.threads * 16 % (8 * tile.k) == 0, "its threads must copy a multiple of 8 rows at once"
            is_widened = target.widens_fp8 and self.variant.mode != "int8"
            yield not is_widened or self.sum_registers <= 32, "FP8 on this chip's mma loop takes 32 sums a thread"
            yield tile.stages >= 2 or target.vendor == "amd", "NVIDIA needs 2 or more stages"
            yield tile.stages <= 2 or target.vendor == "nvidia", "AMD takes 1 or 2 stages"
        registers = self.sum_registers + self.partial_sets * self.partial_registers
        yield registers <= 192, f"its sums need {registers} registers a thread, and may have 192"
        yield (
            self.shared_bytes <= target.shared_bytes,
            f"it needs {self.shared_bytes} bytes of shared memory, and the chip has {target.shared_bytes}",
        )
        yield tile.split_k <= self.max_split_k, f"split_k may be at most {self.max_split_k} with these fields"

    @cached_property
    def kernel(self) -> Kernel:
        tile = self.tile
        macros: dict[str, int | str] = {
            "OPERAND_TYPE": enumerator(dtype_name(self.variant.dtype)),
            "SUMMATION": enumerator(self.variant.summation_on(self.target)),
            # The mma loop needs no straight epilogues, since other blocks on the processor hide its own.
            "EPILOGUE": enumerator(self.epilogue if self.is_wgmma else "general"),
            "SHUFFLE_ROWS": self.variant.shuffle_rows,
            "WGMMA": int(self.is_wgmma),
            "TILE_M": tile.m,
            "TILE_N": tile.n,
            "TILE_K": tile.k,
            "WARPS_M": tile.warps_m,
            "WARPS_N": tile.warps_n,
            "STAGES": tile.stages,
            "CLUSTER_M": tile.cluster_m,
            "CLUSTER_N": tile.cluster_n,
            "WINDOW_GROUPS": self.window_groups,
            "SHARED_BYTES": self.shared_bytes,
            "BLOCKS_PER_SM": self.blocks_per_processor,
        }
        if self.is_wgmma:
            macros |= {
                "TEAMS": tile.teams,
                "STORE_BUFFERS": tile.store_buffers,
                "WARP_N": self.warp_n,
                "PATCH_COLS": self.patch_cols,
                "PARTIAL_SETS": self.partial_sets,
                "CAN_SPLIT_K": int(self.max_split_k > 1),
            }
        return Kernel("gemm/gemm", "GemmArgs", tuple(macros.items()))
