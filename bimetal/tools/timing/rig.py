"""The device that is measured: graph capture, event timing, and compiling ahead."""

import contextlib
import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from bimetal.backends.jit.kernels import Kernel
from bimetal.backends.jit.parallel import compile_ahead
from bimetal.backends.selector import require_gpu
from bimetal.backends.targets import Target
from bimetal.tiles.config import MODES, Shape, Variant
from bimetal.tiles.selection import select_tile

Replay = Callable[[], float]  # runs what was captured, and gives its time on the device in microseconds


@dataclass(frozen=True)
class Rig:
    device: torch.device
    name: str
    target: Target

    @classmethod
    def open(cls) -> "Rig":
        gpu = require_gpu()
        return cls(gpu.device, gpu.name, gpu.target)

    @cached_property
    def generator(self) -> torch.Generator:
        # A capture that fails can leave torch's default generator unusable.
        return torch.Generator(self.device).manual_seed(0)

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def capture(self, launch: Callable[[], object]) -> Replay:
        """Unlike `torch.cuda.graph`, this does not empty torch's caches, which would take longer than the timing."""
        graph = torch.cuda.CUDAGraph()
        self.synchronize()
        with torch.cuda.stream(self._capture_stream), contextlib.ExitStack() as stack:
            if gc.isenabled():  # collecting an old graph during a capture would spoil it
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin()
            stack.callback(graph.capture_end)
            launch()

        def replay() -> float:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # keeps the device busy while the host queues the timed one
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3

        return replay

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def release_graph_memory(self) -> None:
        """A dead graph's memory stays reserved until this, and a capture that runs short cannot reclaim it."""
        total = torch.cuda.get_device_properties(self.device).total_memory
        if torch.cuda.memory_reserved(self.device) > total // 4:
            torch.cuda.empty_cache()

    def usable_modes(self, asked: Iterable[str] | None) -> tuple[str, ...]:
        usable = MODES if self.target.fp8_types else ("int8",)
        for mode in asked or ():
            if mode not in usable:
                raise ValueError(f"--modes has {mode}, but {self.name} has no FP8 matrix units; use int8")
        return tuple(dict.fromkeys(asked or usable))

    def variant(self, mode: str) -> Variant:
        """With the FP8 type that the chip computes in, which is the only one that other libraries take."""
        return Variant.of_mode(mode, *self.target.fp8_types[-1:])

    def compile_ahead(self, kernels: Iterable[Kernel]) -> None:
        compile_ahead(lambda kernel: kernel.compile(self.target), kernels)

    def compile_for(self, shapes: Iterable[Shape], variants: Iterable[Variant]) -> None:
        shapes = list(shapes)
        self.compile_ahead(select_tile(s, variant, self.target).build.kernel for variant in variants for s in shapes)
