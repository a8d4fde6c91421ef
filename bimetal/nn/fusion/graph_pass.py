"""An inductor pass that saves launches around our ops.

The graph is still functional here, so a node has one value: a tensor that is changed in place is another node.
"""

import hashlib
import operator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from bimetal.backends.torch_internals import graph_pass_base

ours = torch.ops.bimetal


def _feeds_only_gemms(quantizer: Node) -> bool:
    """Otherwise its results might be returned or written to, and so must not be shared."""
    return all(
        result.target is operator.getitem and all(user.target is ours.gemm.default for user in result.users)
        for result in quantizer.users
    )


def _merge_quantizers(graph: Graph) -> None:
    """An input is quantized once, however many layers take it. Inductor merges no calls in inference."""
    earlier: dict[object, Node] = {}
    for node in list(graph.nodes):
        if node.target in (ours.quantize.default, ours.quantize_asymmetric.default) and _feeds_only_gemms(node):
            first = earlier.setdefault((node.target, node.args, tuple(node.kwargs.items())), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _layout(node: Any) -> str | None:
    """As text, since == on a size would add a guard."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return str((value.dtype, value.shape, value.stride())) if isinstance(value, torch.Tensor) else None


def _add_in_norm(graph: Graph, norm: Node) -> None:
    """If the norm is the first to read a sum, it does the adding, into the term that one of our GEMMs made for it."""
    total: Any = norm.kwargs["x"]
    if total.target is not torch.ops.aten.add.Tensor or total.kwargs or min(total.users) is not norm:
        return
    if any(_layout(term) != _layout(total) for term in total.args) or total.args[0] is total.args[1]:
        return
    for written, kept in (total.args, total.args[::-1]):
        if written.target is ours.gemm.default and len(written.users) == 1:
            norm.kwargs = {**norm.kwargs, "x": kept, "_residual_base_index": 0, "_all_bases": [written]}
            norm.meta["val"] = (*norm.meta["val"], total.meta["val"])
            norm.meta.pop("eager_input_vals", None)  # of the arguments as they were
            with graph.inserting_after(norm):
                stored = graph.call_function(operator.getitem, (norm, 2))
            total.replace_all_uses_with(stored, propagate_meta=True)
            graph.erase_node(total)
            return


class GraphPass(graph_pass_base()):  # type: ignore[misc]
    def __call__(self, graph: Graph) -> None:
        _merge_quantizers(graph)
        for node in list(graph.nodes):
            # An op that may write is the first argument of a wrapper, which lists what it does write.
            if node.args[:1] == (ours.rms_norm_quantize.default,) and node.kwargs.get("_all_bases") == []:
                _add_in_norm(graph, node)

    def uuid(self) -> bytes:
        return hashlib.sha256(Path(__file__).read_bytes()).digest()
