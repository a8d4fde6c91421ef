"""The rewriting of graphs, on those that inductor makes of vLLM's own layers."""

import collections

import pytest
import torch
import vllm.ir  # noqa: F401
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import gelu, silu

import bimetal
from bimetal.integrations.vllm.fusion import fuse
from tests.integrations.vllm.engine import kernels  # noqa: F401

INT8, FP8 = torch.int8, torch.float8_e4m3fn
norm, add_norm = torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default
WIDTH = 256


def fused(function, *inputs):
    """Holds its results to the function's own. Returns the graph, and how often that has each of our ops."""
    module = make_fx(function, select_decomp_table(), "fake", _allow_non_fake_inputs=True)(*inputs)
    view_to_reshape(module)
    fuse(module.graph)
    stable_topological_sort(module.graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    for result, expected in zip(module(*inputs), function(*inputs), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert (result - expected).float().norm() < 0.03 * expected.float().norm()
    ops = (node.args[0] if "auto_functionalized" in node.name else node.target for node in module.graph.nodes)
    names = (str(op).split(".") for op in ops)
    return module.graph, collections.Counter(name[1] for name in names if name[0] == "bimetal")


def layer(n, k, dtype=INT8, granularity="token"):
    return *bimetal.quantize(torch.randn(n, k) / k**0.5, dtype, granularity), torch.randn(n)


def flattening(x, *weights, **options):
    """As vLLM calls a layer of a model from transformers."""
    return bimetal.linear(x.reshape(-1, x.shape[-1]), *weights, **options).reshape(*x.shape[:-1], -1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[((9,), bimetal.linear), ((1, 9), flattening)], ids=["vllm", "transformers"])
def style(request):
    tokens, linear = request.param
    return torch.randn(*tokens, WIDTH).bfloat16(), linear


def gate(y, activation=silu):
    half = y.shape[-1] // 2
    return activation(y[..., :half]) * y[..., half:]


def compiled_gate(y):
    result = y.new_empty(*y.shape[:-1], y.shape[-1] // 2)
    return torch.ops.higher_order.auto_functionalized(torch.ops._C.silu_and_mul.default, result=result, input=y)[1]


@pytest.mark.parametrize("gating", [gate, lambda y: gate(y, lambda x: gelu(x, approximate="tanh")), compiled_gate])
@pytest.mark.parametrize(
    ("scheme", "inner", "ops"),
    [
        ((INT8, "token"), 192, {"quantize": 2, "gated_gemm": 1, "gemm": 1}),
        ((FP8, "block"), 256, {"quantize": 1, "gated_gemm_quantize": 1, "gemm": 1}),
        ((FP8, "block"), 192, {"quantize": 1, "gated_quantize": 1, "gemm": 2}),  # the halves share a block
    ],
)
def test_gates(style, gating, scheme, inner, ops):
    x, linear = style

    def mlp(x, up, down):
        return [linear(gating(linear(x, *up)), *down)]

    assert fused(mlp, x, layer(2 * inner, WIDTH, *scheme), layer(WIDTH, inner, *scheme))[1] == ops


@pytest.mark.parametrize(
    "between",
    [
        lambda y: gate(y, gelu),  # the exact one
        lambda y: gate(y, lambda x: silu(x.clamp(max=7))),
        lambda y: gate(y, lambda x: x * torch.sigmoid(1.702 * x)),
        lambda y: silu(y[..., WIDTH:]) * y[..., :WIDTH],
        lambda y: silu(y[..., ::2]) * y[..., 1::2],
        lambda y: silu(y[..., :WIDTH] + y[..., WIDTH:]) * y[..., WIDTH:],
    ],
)
def test_what_is_like_a_gate_is_left(style, between):
    x, linear = style

    def mlp(x, up, down):
        return [linear(between(linear(x, *up)), *down)]

    assert fused(mlp, x, layer(2 * WIDTH, WIDTH), layer(WIDTH, WIDTH))[1] == {"quantize": 2, "gemm": 2}


def test_a_gemm_that_is_also_used_whole_is_not_gated(style):
    x, linear = style

    def mlp(x, up, down):
        return [linear(gate(y := linear(x, *up)), *down), y]

    ops = fused(mlp, x, layer(2 * WIDTH, WIDTH), layer(WIDTH, WIDTH))[1]
    assert ops == {"quantize": 1, "gemm": 2, "gated_quantize": 1}


def test_a_gemm_with_zero_points_is_not_gated():
    def half_an_mlp(x, weight, scale, bias):
        q, q_scale, zero_point = bimetal.quantize_asymmetric(x)
        return [gate(bimetal.gemm(q, weight, q_scale, scale, bias, a_zero_point=zero_point))]

    assert fused(half_an_mlp, torch.rand(9, WIDTH), *layer(WIDTH, WIDTH))[1] == {"quantize_asymmetric": 1, "gemm": 1}


NORMS = {
    "alone": lambda x, residual, weight: (norm(x, weight, 0.5), residual),
    "adding": lambda x, residual, weight: add_norm(x, residual, weight, 0.5),
    "after a sum": lambda x, residual, weight: (norm(total := residual + x, weight, 0.5), total),
    "gemma's": lambda x, residual, weight: (norm(x, weight.float() + 1.0, 0.5), residual),
    "after a bias": lambda x, residual, weight: (norm(total := x + weight, weight, 0.5), total),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("scale", [None, torch.tensor(0.05)], ids=["dynamic", "static"])
def test_norms(style, name, scale):
    x, linear = style

    def block(x, residual, weight, scale, weights):
        normed, total = NORMS[name](x * 2, residual, weight)
        return [total.sin(), linear(normed, *weights, input_scale=scale)]

    graph, ops = fused(block, x, torch.randn_like(x), torch.rand(WIDTH).bfloat16(), scale, layer(64, WIDTH))
    assert ops == {"rms_norm_quantize": 1, "gemm": 1}
    assert any("weight_offset" in node.kwargs for node in graph.nodes) == (name == "gemma's")
    written = [node.kwargs["residual"].target for node in graph.nodes if "residual" in node.kwargs]
    assert written == [torch.ops.aten.mul.Tensor] * (name in ("adding", "after a sum"))  # and not the graph's input


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x, weight: (norm(x, None, 0.5), x),
        lambda x, weight: (norm(x, weight, 0.5, WIDTH // 4), x),
        lambda x, weight: (normed := norm(x, weight, 0.5), normed),
        lambda x, weight: add_norm(x, x.float().cos(), weight, 0.5),
        lambda x, weight: (norm(x.reshape(-1, 64), weight[:64], 0.5).reshape(x.shape), x),  # of each head
    ],
)
def test_norms_that_are_left(style, normalize):
    x, linear = style

    def block(x, weight, weights):
        normed, other = normalize(x, weight)
        return [linear(normed, *weights), other]

    assert fused(block, x, torch.rand(WIDTH).bfloat16(), layer(64, WIDTH))[1] == {"quantize": 1, "gemm": 1}
