"""What a run of the benchmark covers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bimetal.tiles.config import Shape
from bimetal.tiles.groups import MoeSize
from bimetal.tools.output import grouped

Record = dict[str, Any]  # one row of results, as it is saved
Weight = tuple[int, int]  # N, K

TOKENS = (1, 16, 64, 128, 256, 1024, 4096)
LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
LLAMA_70B_SHARDS = ((1280, 8192), (8192, 1024))
GATED_WEIGHTS = ((28672, 4096), (7168, 8192))  # gate and up of Llama 8B, and of a shard of Llama 70B
# Qwen3-30B-A3B, one rank of eight of DeepSeek-V3, and one of two of Mixtral 8x7B.
MOE_MODELS = (MoeSize(128, 8, 2048, 768), MoeSize(256, 8, 7168, 256), MoeSize(8, 2, 4096, 7168))
PHASES = ("decode", "middle", "prefill")


def phase_of(tokens: int) -> str:
    return "decode" if tokens <= 64 else "middle" if tokens < 1024 else "prefill"


@dataclass(frozen=True)
class Settings:
    modes: Sequence[str]
    peers: Sequence[str] = ()
    tokens: Sequence[int] = TOKENS
    weights: Sequence[Weight] | None = None  # None leaves the choice to each section
    moe_sizes: Sequence[MoeSize] | None = None
    square: int = 4096  # M, N and K wherever a section has one fixed size
    stream_bytes: int = 256 << 20  # the size of an input whose bandwidth is measured

    def modes_by_operands(self) -> list[list[str]]:
        """Those that take the same operands share one contest."""
        return list(grouped(self.modes, lambda mode: mode.removesuffix("_fast")).values())

    def shapes(self, weights: Sequence[Weight]) -> list[Shape]:
        return [Shape(m, n, k) for n, k in weights for m in self.tokens]
