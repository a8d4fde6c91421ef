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

Epilogue = Literal["plain", "activated", "general"]  # see hip/gemm/config.h
Rules = Iterator[tuple[bool, str]]  # whether each holds, and what it asks
Followers = dict[str, Callable[[int], None]]  # for an operand, what to call with each new address of it

PROMOTION_K = 128  # how far an FP8 sum runs before it is moved to fp32
MAX_SUM_REGISTERS = 192
_PROCESSOR_REGISTERS = 65536
_EPILOGUE_REGISTERS, _LOOP_REGISTERS = 72, 56  # what a thread needs besides its sums, at the peak of each


@dataclass(frozen=True)
class Loop(ABC):
    tile: TileConfig
    variant: Variant
    target: Target
    epilogue: Epilogue = "plain"

    epilogues: ClassVar[tuple[Epilogue, ...]]  # those that are compiled; "general" serves in place of the others
    producer_warps: ClassVar[int]
    register_headroom: ClassVar[int]  # how many times its estimated registers a block must be left

    @staticmethod
    @abstractmethod
    def runs_on(target: Target) -> bool: ...

    @property
    @abstractmethod
    def partial_sets(self) -> int:
        """How many sets of registers hold sums that await promotion."""

    @property
    @abstractmethod
    def window_groups(self) -> int:
        """How many groups' block scales are loaded at once."""

    @property
    @abstractmethod
    def shared_bytes(self) -> int:
        """An upper bound on the kernel's Pipeline::Shared, which asserts that it is one."""

    @property
    @abstractmethod
    def max_split_k(self) -> int: ...

    @abstractmethod
    def _own_rules(self) -> Rules: ...

    @abstractmethod
    def geometry(self, shape: Shape) -> Geometry: ...

    @abstractmethod
    def microseconds(self, shape: Shape, split_k: int, costs: Costs) -> float:
        """The cost model. Only the order of its answers matters."""

    def _own_macros(self) -> dict[str, int]:
        return {}

    def slice_workspace_bytes(self, shape: Shape) -> int:
        """The global memory that each slice of a split K leaves its sums in."""
        return 0

    def fill_args(self, args: KernelArgs, gpu: Gpu, shape: Shape, out_item: int, aligned_scales: bool) -> Followers:
        """Sets the arguments that only this loop reads. `args` has all the others."""
        return {}

    @cached_property
    def promotes(self) -> bool:
        return self.variant.summation_on(self.target) in ("promoted", "block")

    @cached_property
    def has_block_scales(self) -> bool:
        return self.variant.summation == "block"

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
        return (self.consumer_warps + self.producer_warps) * self.target.warp_size

    @cached_property
    def sum_registers(self) -> int:
        return self.slabs * self.partial_registers

    @cached_property
    def partial_registers(self) -> int:
        return 16 * self.warp_n // self.target.warp_size

    @cached_property
    def scale_span(self) -> int:
        """How many adjacent columns of a warp always share a block scale."""
        return math.gcd(self.warp_n, GROUP)

    @cached_property
    def promotions_per_k(self) -> float:
        return self.promotes * self.slabs / PROMOTION_K

    @cached_property
    def weight_scales(self) -> int:
        """How many a warp needs for each promotion."""
        return self.warp_n // self.scale_span * self.has_block_scales

    @cached_property
    def stage_bytes(self) -> int:
        return (self.tile.m + self.tile.n) * self.tile.k

    @cached_property
    def _common_shared_bytes(self) -> int:
        """The stages, and each team's TileCoefficients."""
        rows, cols = self.computed_m, self.tile.n
        coefficients = 4 * (rows + 2 * cols) + 4 * (rows + cols) * (self.variant.summation == "zero_point") + 32
        return self.tile.stages * self.stage_bytes + self.tile.teams * coefficients + 32

    @cached_property
    def blocks_per_processor(self) -> int:
        """Two where they fit. On Hopper the second is the next kernel's, which can then prefetch its weights."""
        reserved = KIB if self.target.vendor == "nvidia" else 0
        fits_memory = 2 * (self.shared_bytes + reserved) <= self.target.shared_bytes + reserved
        in_loop = self.partial_sets * self.partial_registers + _LOOP_REGISTERS
        registers = (self.sum_registers + max(in_loop, _EPILOGUE_REGISTERS)) * self.register_headroom
        return 2 if fits_memory and 2 * self.threads * registers <= _PROCESSOR_REGISTERS else 1

    def count_clusters(self, shape: Shape) -> tuple[int, int]:
        """Down and across one matrix of the output."""
        tile = self.tile
        return ceil_div(shape.m, tile.m * tile.cluster_m), ceil_div(shape.n, tile.n * tile.cluster_n)

    def count_tiles(self, shape: Shape) -> int:
        """With those that only complete a cluster."""
        return shape.batch * math.prod(self.count_clusters(shape)) * self.tile.multicast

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
        yield self.consumer_warps <= 8, "a block may have at most 8 warps that multiply"
        yield from self._own_rules()
        registers = self.sum_registers + self.partial_sets * self.partial_registers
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
            "EPILOGUE": enumerator(self.epilogue if self.epilogue in self.epilogues else "general"),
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
