"""An inductor pass that quantizes an input once, however many layers take it. Inductor merges no calls in inference."""

import hashlib
import operator
from pathlib import Path

import torch
from torch.fx import Graph, Node

from bimetal.backends.torch_internals import graph_pass_base


def _feeds_only_gemms(quantizer: Node) -> bool:
    """Otherwise its results might be returned or written to, and so must not be shared."""
    return all(
        result.target is operator.getitem
        and all(user.target is torch.ops.bimetal.gemm.default for user in result.users)
        for result in quantizer.users
    )


class MergeQuantizers(graph_pass_base()):  # type: ignore[misc]
    def __call__(self, graph: Graph) -> None:
        quantizers = (torch.ops.bimetal.quantize.default, torch.ops.bimetal.quantize_asymmetric.default)
        earlier: dict[object, Node] = {}
        # The graph is still functional here, so a node has one value: a tensor changed in place is another node.
        for node in list(graph.nodes):
            if node.target in quantizers and _feeds_only_gemms(node):
                first = earlier.setdefault((node.target, node.args, tuple(node.kwargs.items())), node)
                if first is not node:
                    node.replace_all_uses_with(first)
                    graph.erase_node(node)

    def uuid(self) -> bytes:
        return hashlib.sha256(Path(__file__).read_bytes()).digest()
