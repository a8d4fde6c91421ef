"""Rewrites inductor's graph of a vLLM model, so that the gates and norms beside our ops become part of them.

The graph is functional and decomposed, but for vLLM's norms. vLLM afterwards sorts it, and drops what is unused.
Sizes are compared as text, because == would add a guard on the number of tokens.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from bimetal.formats import FLOAT_TYPES, GROUP
from bimetal.ops.gemm.problem import Operands, operand_formats

aten, ours, norms = torch.ops.aten, torch.ops.bimetal, torch.ops.vllm_ir
_CAST = torch.ops.prims.convert_element_type.default
_functional = torch.ops.higher_order.auto_functionalized  # returns an op's results, and then what it would have written

# Each release of torch spells an activation in its own way, so one is known by its values.
_ARITHMETIC: dict[object, Callable[..., float]] = {
    aten.add.Tensor: operator.add,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.exp.default: math.exp,
    aten.tanh.default: math.tanh,
    aten.sigmoid.default: lambda x: 1 / (1 + math.exp(-x)),
    _CAST: lambda x, dtype: x if dtype in FLOAT_TYPES else math.nan,
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
_TRIALS = (-2.5, -0.3, 0.7, 4.0)
_COMPILED_GATES = {"_C.silu_and_mul.default": "silu", "_C.gelu_tanh_and_mul.default": "gelu"}  # if custom_ops asks


def fuse(graph: Graph) -> None:
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if _is(node, ours.quantize.default):
                _merge_quantizer(node)
            elif gate := _as_gate(node):
                _gate_gemm(node, *gate)


def _is(node: Any, op: object) -> bool:
    return isinstance(node, Node) and node.target is op


def _fake(node: Any) -> Any:
    return node.meta["val"]


def _fake_mode(node: Node) -> Any:
    return (fake[0] if isinstance(fake := _fake(node), tuple | list) else fake).fake_mode


def _arguments(node: Any) -> dict[str, Any]:
    """By name, with their defaults."""
    return dict(node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs)


def _call(op: Any, /, *arguments: Any, **keywords: Any) -> Node:
    first = next(each for each in (*arguments, *keywords.values()) if isinstance(each, Node))
    fakes, fake_keywords = map_arg((arguments, keywords), _fake)
    node = first.graph.call_function(op, arguments, keywords)
    with _fake_mode(first):
        node.meta["val"] = op(*fakes, **fake_keywords)
    return node


def _source(node: Any) -> Any:
    """What it views, if only the leading dimensions differ. Layers from transformers flatten those and restore them."""
    while _is(node, aten.reshape.default) and str(_fake(node).shape[-1:]) == str(_fake(node.args[0]).shape[-1:]):
        node = node.args[0]
    return node


def _viewed_as(view: Any, node: Node) -> Node:
    """With the leading dimensions of `view`, given those of its source."""
    if view is _source(view):
        return node
    return _call(aten.reshape.default, node, [*view.args[1][:-1], _fake(node).shape[-1]])


def _halved(node: Any, half: int) -> Node | None:
    """What this is the first or second half of, in its last dimension."""
    if not _is(node, aten.slice.Tensor):
        return None
    whole, dim, start, end, step = _arguments(node).values()
    shape = _fake(whole).shape
    if dim not in (-1, len(shape) - 1) or not all(type(each) is int for each in (shape[-1], start, end)):
        return None
    size = shape[-1] / 2
    return whole if (start, min(end, shape[-1]), step) == (half * size, (half + 1) * size, 1) else None


def _value(node: Any, whole: Node, gate: float) -> float:
    """Where the first half of `whole` is `gate`. It is NaN if it depends on anything else."""
    if _halved(node, 0) is whole:
        return gate
    if node.target not in _ARITHMETIC or node.kwargs:
        return math.nan
    return _ARITHMETIC[node.target](*map_arg(node.args, lambda each: _value(each, whole, gate)))


def _as_gate(node: Any) -> tuple[Node, str] | None:
    """If it is `activation(gate) * up`, what holds both of those, and the activation."""
    if _is(node, operator.getitem) and _is(call := node.args[0], _functional) and str(call.args[0]) in _COMPILED_GATES:
        return call.kwargs["input"], _COMPILED_GATES[str(call.args[0])]
    if not _is(node, aten.mul.Tensor) or (whole := _halved(node.args[1], 1)) is None:
        return None
    for name, activate in _ACTIVATIONS.items():
        if all(math.isclose(_value(node.args[0], whole, x), activate(x), rel_tol=1e-6) for x in _TRIALS):
            return whole, name
    return None


def _has_blocks(gemm: dict[str, Any]) -> bool:
    operands = Operands(*(_fake(gemm[name]) for name in Operands._fields[:4]))
    return operand_formats(operands)[1].granularity == "block"


def _gate_gemm(product: Node, whole: Node, activation: str) -> None:
    gemm, readers = _source(whole), 2 if _is(product, aten.mul.Tensor) else 1
    if not _is(gemm, ours.gemm.default) or len(whole.users) != readers or not (gemm is whole or len(gemm.users) == 1):
        return
    if len(gemm.args) > 5 or not gemm.kwargs.keys() <= {"out_dtype", "fast_accum"}:  # such as a zero point
        return
    if not _has_blocks(_arguments(gemm)) or _fake(whole).shape[-1] % (2 * GROUP) == 0:
        gated = _call(ours.gated_gemm.default, *gemm.args, **gemm.kwargs, activation=activation)
        product.replace_all_uses_with(_viewed_as(whole, gated))


def _merge_quantizer(quantizer: Node) -> None:
    """Each function below makes a node that computes `x` and quantizes it as is `wanted`, if it can."""
    wanted = _arguments(quantizer)
    x = _source(view := wanted.pop("x"))
    if len(view.users) != 1 or len(x.users) != 1:
        return
    if fused := _with_norm(x, wanted) or _with_gate(x, wanted) or _with_gated_gemm(x, wanted):
        for result in [result for result in quantizer.users if result.users]:  # a static scale is not returned
            result.replace_all_uses_with(_viewed_as(view, _call(operator.getitem, fused, result.args[1])))


def _with_gated_gemm(x: Node, wanted: dict[str, Any]) -> Node | None:
    """Only with blocks is that a launch fewer."""
    if not _is(x, ours.gated_gemm.default) or not _has_blocks(given := _arguments(x)):
        return None
    if (wanted["dtype"], wanted["granularity"], wanted["scale"]) != (_fake(given["a"]).dtype, "group", None):
        return None
    return _call(ours.gated_gemm_quantize.default, *x.args, activation=given["activation"])


def _with_gate(x: Node, wanted: dict[str, Any]) -> Node | None:
    """For a gate that could not join its GEMM."""
    gate = _as_gate(x)
    return _call(ours.gated_quantize.default, *gate, **wanted) if gate else None


def _are_alike(*terms: Any) -> bool:
    fakes = [_fake(term) for term in terms if isinstance(term, Node)]
    return len(fakes) == 2 and len({(fake.dtype, str(fake.shape)) for fake in fakes}) == 1


def _with_norm(x: Any, wanted: dict[str, Any]) -> Node | None:
    """vLLM's own models add the residual in their norms. Those from transformers add it before."""
    terms: tuple[Any, ...]
    if _is(x, operator.getitem) and x.args[1] == 0 and _is(x.args[0], norms.fused_add_rms_norm.default):
        given = _arguments(x.args[0])
        terms, sums = (given["x"], given["x_residual"]), [result for result in x.args[0].users if result is not x]
        if not _are_alike(*terms):
            return None
    elif _is(x, norms.rms_norm.default):
        sums = [total := (given := _arguments(x))["x"]]
        terms = total.args if _is(total, aten.add.Tensor) and not total.kwargs and _are_alike(*total.args) else ()
    else:
        return None
    if given["weight"] is None or given["variance_size"] is not None:
        return None
    wanted = wanted | {"weight": (weight := given["weight"]), "eps": given["epsilon"]}
    if _is(weight, aten.add.Tensor) and _is(weight.args[0], _CAST) and weight.args[1] == 1 and not weight.kwargs:
        wanted |= {"weight": weight.args[0].args[0], "weight_offset": 1.0}  # Gemma's, which would take a launch
    if not terms:
        return _call(ours.rms_norm_quantize.default, given["x"], **wanted)

    # The sum overwrites a term. Inductor would first copy one that came from outside the graph.
    kept, written = sorted(terms, key=lambda term: _source(term).op != "placeholder")
    fused = _call(_functional, ours.rms_norm_quantize.default, x=kept, residual=written, **wanted)
    for total in sums:
        total.replace_all_uses_with(_call(operator.getitem, fused, 2))
    return fused
