"""What the host must know of a K loop. A Loop is one build of it: for a tile, a variant and a chip."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal

from bimetal.backends.gpu import Geometry, Gpu
from bimetal.backends.jit.kernels import Kernel
from bimetal.backends.kernel_args import KernelArgs, dtype_name, enumerator
from bimetal.backends.targets import KIB, Target
from bimetal.formats import GROUP
from bimetal.tiles.config import Shape, TileConfig, Variant
from bimetal.tiles.costs import Costs
from bimetal.tiles.rounding import ceil_div

Epilogue = Literal["plain", "activated", "quantized", "general"]  # see hip/gemm/config.h
Rules = Iterator[tuple[bool, str]]  # whether each holds, and what it asks
Followers = dict[str, Callable[[int], None]]  # for an operand, what to call with each new address of it

PROMOTION_K = 128  # how far an FP8 sum runs before it is moved to fp32
MAX_SUM_REGISTERS = 192
PROCESSOR_REGISTERS = 65536
_EPILOGUE_REGISTERS, _LOOP_REGISTERS = 72, 56  # what a thread needs besides its sums, at the peak of each
# Of the weight: what memory can deliver in the gap between two kernels. Many tokens' loads would queue behind its end.
_PREFETCH_BYTES, _PREFETCH_BYTES_BEFORE_MANY = 4 << 20, 3 << 20


@dataclass(unsafe_hash=True)  # nothing changes once it is made
class Loop(ABC):
    tile: TileConfig
    variant: Variant
    target: Target
    epilogue: Epilogue = "plain"

    has_straight_epilogues: ClassVar[bool]
    producer_warps: ClassVar[int]
    register_headroom: ClassVar[int]  # how many times its estimated registers a block must be left

    def __post_init__(self) -> None:
        tile, warp_size = self.tile, self.target.warp_size
        self.is_grouped = self.variant.schedule == "grouped"
        self.epilogue = self.epilogue if self.epilogue in self.epilogues else self.epilogues[0]
        self.promotes = self.variant.summation_on(self.target) in ("promoted", "block")
        self.has_block_scales = self.variant.summation == "block"
        self.consumer_warps = tile.warps_m * tile.warps_n * tile.teams
        self.threads = (self.consumer_warps + self.producer_warps) * warp_size
        self.computed_m, self.warp_n = max(tile.m, 16 * tile.warps_m), tile.n // tile.warps_n
        self.slabs = self.computed_m // (16 * tile.warps_m)  # the pieces of 16 rows that each warp multiplies
        self.slab_registers = 16 * self.warp_n // warp_size
        self.sum_registers = self.slabs * self.slab_registers
        self.halves = 2 if self.variant.gating else 1  # of the weight
        self.warp_out_n = self.warp_n // self.halves
        self.scale_span = math.gcd(self.warp_out_n, GROUP)  # the adjacent results that always share a block scale
        self.stage_bytes = (tile.m + tile.n) * tile.k
        zero_points = (self.computed_m + tile.n) * (self.variant.summation == "zero_point")
        quantizes = self.variant.gating == "quantized"
        scales_and_peaks = 12 + self.computed_m * tile.warps_n if quantizes else self.computed_m + tile.n
        self.coefficient_bytes = 4 * (scales_and_peaks + tile.n + zero_points) + 32

        # Each loop may revise the rest.
        self.partial_sets = int(self.promotes)  # of a slab's registers, for the sums that await promotion
        self.window_groups = 8  # whose block scales are loaded at once
        self.max_split_k = 32
        self.strip = self.warp_out_n  # the rows that a gated tile takes from each half in turn
        # An upper bound on the kernel's Pipeline::Shared, which asserts that it is one.
        self.shared_bytes = tile.stages * self.stage_bytes + tile.teams * self.coefficient_bytes + 32

    @staticmethod
    def runs_on(target: Target) -> bool:
        return True

    @abstractmethod
    def _own_rules(self) -> Rules: ...

    @abstractmethod
    def geometry(self, shape: Shape) -> Geometry: ...

    @abstractmethod
    def microseconds(self, shape: Shape, split_k: int, costs: Costs) -> float:
        """The cost model, for a batch or groups of `shape.m` rows each. Only the order of its answers matters."""

    def _own_macros(self) -> dict[str, int]:
        return {}

    def least_split_k(self, shape: Shape) -> int:
        """What the cost model may not go below, where K allows it."""
        return 1

    def slice_workspace_bytes(self, shape: Shape) -> int:
        """The global memory that each slice of a split K leaves its sums in."""
        return 0

    def fill_args(self, args: KernelArgs, gpu: Gpu, shape: Shape, out_item: int, aligned_scales: bool) -> Followers:
        """Sets the arguments that only this loop reads. `args` has all the others."""
        return {}

    @property
    def epilogues(self) -> tuple[Epilogue, ...]:
        """Those that are compiled. The first serves in place of any other."""
        if self.variant.gating == "quantized":
            return ("quantized",)
        if not self.has_straight_epilogues:
            return ("general",)
        if self.variant.gating:
            return ("activated", "general")
        return ("plain", "general") if self.is_grouped else ("plain", "activated", "general")

    @property
    def blocks_in_shared_memory(self) -> int:
        reserved = KIB if self.target.vendor == "nvidia" else 0
        return (self.target.shared_bytes + reserved) // (self.shared_bytes + reserved)

    @cached_property
    def blocks_per_processor(self) -> int:
        """Two where they fit. On Hopper the second is the next kernel's, which can then prefetch its weights."""
        in_loop = self.partial_sets * self.slab_registers + _LOOP_REGISTERS
        registers = (self.sum_registers + max(in_loop, _EPILOGUE_REGISTERS)) * self.register_headroom
        return 2 if self.blocks_in_shared_memory >= 2 and 2 * self.threads * registers <= PROCESSOR_REGISTERS else 1

    def count_clusters(self, shape: Shape) -> tuple[int, int]:
        """Down and across one matrix of the output. If grouped, the most that any sizes of the groups could need."""
        height, width = self.tile.m * self.tile.cluster_m, self.tile.n * self.tile.cluster_n
        groups = min(shape.batch, shape.m) if self.is_grouped else 1
        return groups + (shape.m - groups) // height, ceil_div(shape.n, width)

    def count_tiles(self, shape: Shape) -> int:
        """With those that only complete a cluster."""
        return (1 if self.is_grouped else shape.batch) * math.prod(self.count_clusters(shape)) * self.tile.multicast

    def count_even_tiles(self, shape: Shape) -> int:
        """The same, if each matrix has `shape.m` rows, be it a group's or a batch's."""
        tile = self.tile
        clusters = ceil_div(shape.m, tile.m * tile.cluster_m) * ceil_div(shape.n, tile.n * tile.cluster_n)
        return shape.batch * clusters * tile.multicast

    def count_weight_rows(self, shape: Shape) -> int:
        """That are read. If grouped, at most."""
        return shape.n * (min(shape.batch, shape.m) if self.is_grouped else shape.batch)

    def prefetch_steps(self, shape: Shape) -> int:
        """Of its weight, that each block asks the cache for while the previous kernel ends."""
        rows = min(self.count_weight_rows(shape) * self.tile.split_k, self.target.processors * self.tile.n)
        return round((_PREFETCH_BYTES if shape.m <= 64 else _PREFETCH_BYTES_BEFORE_MANY) / (rows * self.tile.k))

    def slice_length(self, shape: Shape, split_k: int) -> int:
        return ceil_div(shape.k, self.tile.k * split_k) * self.tile.k

    @cached_property
    def fault(self) -> str | None:
        """Why this cannot be built, if so."""
        return next((fault for holds, fault in self._rules() if not holds), None)

    def _rules(self) -> Rules:
        tile, target, shuffle = self.tile, self.target, self.variant.shuffle_rows
        yield tile.k & (tile.k - 1) == 0, "k must be a power of two"
        yield tile.n % (16 * tile.warps_n) == 0, "n must be a multiple of 16 x warps_n"
        yield self.computed_m % (16 * tile.warps_m) == 0, "m must be a multiple of 16 x warps_m"
        yield not self.has_block_scales or tile.k >= GROUP, "block scales need k of 128 or more"
        yield tile.n % (shuffle or 1) == 0, f"n must be a multiple of the weight's {shuffle} shuffled rows"
        yield self.variant.gating != "quantized" or tile.n == 2 * GROUP, "n must be 256, for a whole group of results"
        yield (
            not self.is_grouped or tile.cluster_n == 1,
            "grouped tiles cannot share their tokens, so cluster_n must be 1",
        )
        yield self.consumer_warps <= 8, "a block may have at most 8 warps that multiply"
        yield tile.in_flight == 1 or target.vendor == "amd", "in_flight is for AMD; on NVIDIA, add stages"
        yield from self._own_rules()
        registers = self.sum_registers + self.partial_sets * self.slab_registers
        yield registers <= MAX_SUM_REGISTERS, f"its sums need {registers} registers a thread, and may have 192"
        memory = f"it needs {self.shared_bytes} bytes of shared memory, and the chip has {target.shared_bytes}"
        yield self.shared_bytes <= target.shared_bytes, memory
        yield tile.split_k <= self.max_split_k, f"split_k may be at most {self.max_split_k} with these fields"

    @property
    def kernels(self) -> list[Kernel]:
        """One for each epilogue."""
        return [replace(self, epilogue=epilogue).kernel for epilogue in self.epilogues]

    @cached_property
    def kernel(self) -> Kernel:
        tile = self.tile
        macros: dict[str, int | str] = {
            "OPERAND_TYPE": enumerator(dtype_name(self.variant.dtype)),
            "SUMMATION": enumerator(self.variant.summation_on(self.target)),
            "EPILOGUE": enumerator(self.epilogue),
            "GROUPING": enumerator(self.variant.grouping),
            "STRIP": self.strip if self.variant.gating else 0,
            "SHUFFLE_ROWS": self.variant.shuffle_rows,
            "WGMMA": 0,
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
        return Kernel("gemm/gemm", "GemmArgs", tuple((macros | self._own_macros()).items()))
