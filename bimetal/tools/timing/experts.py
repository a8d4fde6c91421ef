"""A MoE layer to measure: random experts, random routing, and the check of its result."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from bimetal.ops.moe.steps import Layer
from bimetal.tiles.groups import MoeSize
from bimetal.tools.timing.operands import Operand, quantized, random_matrix, relative_error
from bimetal.tools.timing.rig import Rig

ROUTINGS = ("even", "skewed")
_TOLERANCE = 8e-2  # the expected result quantizes neither the tokens nor the intermediate, which in FP8 gives 0.05
_FEW_TOKENS = 256


@dataclass(frozen=True)
class Experts:
    size: MoeSize
    up: Operand
    down: Operand


@dataclass(frozen=True)
class Batch:
    """Each call takes the next of `ids`. With one routing, a few tokens' experts would stay in the cache."""

    x: Tensor
    ids: list[Tensor]
    weights: Tensor
    expected: Tensor  # with the last of them

    def layer(self, experts: Experts, index: int) -> Layer:
        up, down = experts.up, experts.down
        return Layer(self.x, up.q, up.scale, down.q, down.scale, self.ids[index], self.weights)

    def check(self, result: Tensor) -> float:
        return relative_error(result, self.expected, _TOLERANCE)


def random_experts(rig: Rig, mode: str, size: MoeSize) -> Experts:
    def stacked(n: int, k: int) -> Operand:
        each = [quantized(rig, random_matrix(rig, n, k) / k**0.5, mode, is_weight=True) for _ in range(size.experts)]
        return Operand(*map(torch.stack, zip(*((one.q, one.scale, one.real) for one in each), strict=True)))

    return Experts(size, stacked(2 * size.inner, size.width), stacked(size.width, size.inner))


def random_batch(rig: Rig, experts: Experts, tokens: int, routing: str = "even") -> Batch:
    """If `"skewed"`, the nth most popular expert has 1/n of the first one's odds."""
    size = experts.size

    def choose() -> Tensor:
        ranks = 1 + torch.randperm(size.experts, device=rig.device, generator=rig.generator)
        odds = ranks.float() ** -ROUTINGS.index(routing)
        return torch.multinomial(odds.expand(tokens, -1), size.top, generator=rig.generator).int()

    x, weights = (
        random_matrix(rig, tokens, size.width, torch.bfloat16),
        random_matrix(rig, tokens, size.top).softmax(-1),
    )
    ids = [choose() for _ in range(16 if tokens <= _FEW_TOKENS else 4)]
    expected = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[-1].unique().tolist():
        rows, choices = (ids[-1] == expert).nonzero().T
        gate, up = (x[rows].float() @ experts.up.real[expert].T).chunk(2, -1)
        expected[rows] += (functional.silu(gate) * up) @ experts.down.real[expert].T * weights[rows, choices, None]
    return Batch(x, ids, weights, expected)
