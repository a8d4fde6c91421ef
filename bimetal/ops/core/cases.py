"""What `bimetal check` runs. A case makes the same inputs on the CPU each time, and calls ops on a given device."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bimetal.backends.jit.kernels import Kernel
from bimetal.backends.targets import Target
from bimetal.formats import GROUP

FILLER = 77  # in an output, and around it, before the call
STEP = 2**-3  # of an 8-bit type
ROUNDING = 2**-6  # covers the order of FP8 sums, approximate activations, and one step of a bfloat16


class Inputs:
    def __init__(self, device: torch.device) -> None:
        self.device, self._random = device, torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._random).to(dtype).to(self.device)

    def integers(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(-128, 128, shape, generator=self._random, dtype=dtype).to(self.device)

    def operand(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if dtype == torch.int8:
            return self.integers(*shape, dtype=dtype)
        return (40 * torch.randn(shape, generator=self._random)).clamp(-240, 240).to(dtype).to(self.device)

    def scale(self, *shape: int, about: float = 1 / 256) -> Tensor:
        """A GPU's own arithmetic on an input would round otherwise than the CPU's."""
        return ((torch.rand(shape, generator=self._random) + 0.5) * about).to(self.device)

    def problem(self, m: int, n: int, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.operand(m, k, dtype=dtype), self.operand(n, k, dtype=dtype), self.scale(m, 1), self.scale(n)

    def filled(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.full(shape, FILLER, dtype=dtype, device=self.device)


def dequantized(q: Tensor, scale: Tensor) -> list[Tensor]:
    """For results that pass through approximate functions, and so may be a step apart. A scale covers a row, or 128."""
    q, scale = q.cpu(), scale.cpu()
    spread = scale if scale.shape[-1] == 1 else scale.repeat_interleave(GROUP, -1)[..., : q.shape[-1]]
    return [q.float() * spread, scale]


class Case(NamedTuple):
    group: str
    name: str
    run: Callable[[Inputs], Sequence[Tensor]]
    tolerance: float = 0  # of an element plus the typical element; 0 asks for the same bits
    kernels: Sequence[Kernel] = ()  # where they are known, so that they can be compiled ahead


_CaseList = Callable[[Target], Iterable[Case]]
_case_lists: list[_CaseList] = []


def check_cases(listed: _CaseList) -> None:
    """A decorator. Between them, an op's cases must launch every kernel that it declares."""
    _case_lists.append(listed)


def all_cases(target: Target) -> list[Case]:
    return [case for listed in _case_lists for case in listed(target)]
