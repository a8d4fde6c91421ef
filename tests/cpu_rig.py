"""A rig without a GPU, so that all of bench and tune but the capture itself runs on the CPU."""

import dataclasses

import torch

from bimetal.backends.targets import find_target
from bimetal.tools.timing import contest, operands
from bimetal.tools.timing.rig import Rig


@dataclasses.dataclass(frozen=True)
class CpuRig(Rig):
    """What is captured takes the time that its calls added to `clock`, or else one microsecond."""

    clock: list = dataclasses.field(default_factory=list)
    compiled: list = dataclasses.field(default_factory=list)

    def capture(self, launch):
        self.clock.clear()
        launch()
        microseconds = sum(self.clock) or 1
        return lambda: microseconds

    def synchronize(self):
        pass

    def release_graph_memory(self):
        pass

    def compile_ahead(self, kernels):
        self.compiled.extend(kernels)


def install_cpu_rig(monkeypatch, target=None):
    """The commands then open this rig. Its graphs are short, and it takes no rests."""
    rig = CpuRig(torch.device("cpu"), "no GPU", target or find_target("sm_90a"))
    monkeypatch.setattr(Rig, "open", lambda: rig)
    monkeypatch.setattr(operands, "COLD_BYTES", 1)
    monkeypatch.setattr(contest, "LAUNCHES", 2)
    monkeypatch.setattr(contest, "REST_SECONDS", 0)
    return rig
