"""The method: each contestant is checked, captured in a graph of its own, then timed in turns with the others."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from bimetal.backends.errors import BackendError
from bimetal.tools.timing.rig import Replay, Rig

Call = Callable[[int], Any]  # one launch, on the copy of the weight with this index
Check = Callable[[Any], float]  # from a call's result to its error; raises if the result is wrong

ROUNDS = 5
LAUNCHES = 16
REST_SECONDS = 0.02


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def rest_for(tokens: int) -> float:
    """Large GEMMs reach the power limit, so each contestant must start from the same idle state."""
    return REST_SECONDS if tokens >= 1024 else 0


class Contest:
    def __init__(self, rig: Rig, copies: int = 1, launches: int | None = None, spaced: bool = False) -> None:
        """A graph holds about `launches` calls, and goes through all the copies a whole number of times.

        If `spaced`, each follows a small torch kernel, as in a model, and that kernel's time is subtracted.
        """
        self._rig, self._copies, self._launches = rig, copies, copies * max(1, (launches or LAUNCHES) // copies)
        self._graphs: dict[str, tuple[Replay, Call]] = {}  # a graph points into its call's tensors, so both are kept
        self.samples: dict[str, list[float]] = {}
        self.errors: dict[str, float] = {}
        self.failed: dict[str, str] = {}
        rig.release_graph_memory()
        self._spacer, self._spacers_us = torch.zeros(1024, device=rig.device) if spaced else None, 0.0
        if self._spacer is not None:
            self._spacer.add_(1)  # its first launch loads it, which a capture forbids
            replay = self._capture(lambda _: None)
            self._spacers_us = statistics.median(replay() for _ in range(ROUNDS))

    def _capture(self, call: Call) -> Replay:
        def launch_all() -> None:
            for launch in range(self._launches):
                if self._spacer is not None:
                    self._spacer.add_(1)
                call(launch % self._copies)

        return self._rig.capture(launch_all)

    def enter(self, name: str, call: Call, check: Check) -> None:
        """A contestant that fails is noted in `failed`, and the contest goes on."""
        try:
            self.errors[name] = check(call(self._copies - 1))
            self._graphs[name] = self._capture(call), call
            self.samples[name] = []
        except Exception as error:
            self.fail(name, error)

    def fail(self, name: str, error: Exception) -> None:
        self.failed[name] = describe(error)
        try:
            self._rig.synchronize()
        except RuntimeError:
            raise BackendError(f"{name} left the device unusable: {describe(error)}") from None

    def run(self, rounds: int = ROUNDS, rest: float = 0, names: Iterable[str] | None = None) -> dict[str, float]:
        """Gives each contestant's median microseconds per call, over all its rounds so far."""
        for name in list(self._graphs if names is None else names) * rounds:
            time.sleep(rest)
            self.samples[name].append((self._graphs[name][0]() - self._spacers_us) / self._launches)
        return {name: round(statistics.median(times), 3) for name, times in self.samples.items() if times}
