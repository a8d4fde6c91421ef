"""Puts our fusions after vLLM's own, which so have the first pick, and before it lowers its norms."""

import inspect
from typing import Any

from torch.fx import Graph
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass

from bimetal.integrations.vllm import fusion, log


class FusionPass(VllmInductorPass):  # type: ignore[misc]
    @VllmInductorPass.time_and_log  # type: ignore[untyped-decorator]
    def __call__(self, graph: Graph) -> None:
        try:
            fusion.fuse(graph)
        except Exception:  # the graph is right after each step, so the engine need not stop
            log.warning("bimetal left part of a graph unfused", exc_info=True)

    def uuid(self) -> Any:
        return self.hash_source(inspect.getsource(fusion))


class PassManager(PostGradPassManager):  # type: ignore[misc]
    def configure(self, config: Any) -> None:
        super().configure(config)
        self.add(FusionPass(config))
