"""The ops under torch's own machinery: opcheck, torch.compile, graphs, streams and threads."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bimetal
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.selection import select_tile
from tests.moe_oracle import on, random_groups, random_layer
from tests.support import FP8, assert_gemm, assert_same_bits, random_block_problem, random_operand, random_problem

ops = torch.ops.bimetal
SPLIT = (4, 256, 8192)  # few tiles and a long K


def opcheck(op, *arguments, **keywords):
    assert set(torch.library.opcheck(op, arguments, keywords).values()) == {"SUCCESS"}


def split_problem(backend, dtype):
    assert select_tile(Shape(*SPLIT), Variant(dtype), backend.gpu.target).build.tile.split_k > 1
    return random_problem(*SPLIT, dtype, backend.device)


@pytest.mark.needs("native")
def test_opcheck(backend, dtype, monkeypatch):
    # opcheck looks for mutated inputs with torch.allclose, which cannot take FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda x, y, **options: allclose(x.double(), y.double(), **options))
    a, b, a_scale, b_scale = problem = random_problem(40, 136, 256, dtype, backend.device)
    x, bias = torch.randn(40, 256, device=backend.device), torch.randn(136, device=backend.device)
    opcheck(ops.gemm.default, *problem, bias, activation="silu", out_dtype=torch.float16)
    opcheck(ops.gemm.default, a, b, None, b_scale, a_scale_value=0.01)
    opcheck(ops.gemm_out.default, torch.randn(40, 136, device=backend.device), *problem, beta=0.5)
    for granularity in ("tensor", "token", "group", "block"):
        opcheck(ops.quantize.default, x, dtype, granularity)
    opcheck(ops.quantize.default, x, dtype, "token", a_scale)
    opcheck(ops.quantize.default, x, dtype, "token", None, 0.1)
    opcheck(ops.quantize_asymmetric.default, x)
    opcheck(ops.quantize_with_zero_point.default, x, a_scale[0], torch.tensor([9], device=x.device).int())
    opcheck(ops.linear.default, x, b, b_scale, bias, activation="gelu")
    opcheck(ops.gated_gemm.default, *problem, bias, activation="gelu", out_scale_value=0.5)
    opcheck(ops.gated_gemm_out.default, torch.randn(40, 68, device=backend.device), *problem)
    opcheck(ops.gated_gemm_quantize.default, *problem, bias)
    for granularity, scale in (("token", None), ("group", None), ("token", a_scale)):
        opcheck(ops.gated_quantize.default, x, "silu", dtype, granularity, scale)
        for residual in (None, x.flip(0)):
            opcheck(ops.rms_norm_quantize.default, x, x[0].clone(), 1e-5, dtype, granularity, scale, residual)
    groups = on(backend.device, random_groups([3, 0, 20], 24, 64, dtype))
    opcheck(ops.grouped_gemm.default, *groups)
    opcheck(ops.grouped_gemm_out.default, torch.randn(23, 24, device=backend.device), *groups)
    layer = on(backend.device, random_layer(5, 2, 3, 64, 32, dtype))
    opcheck(ops.moe.default, **layer, up_input_scale_value=0.03)
    opcheck(ops.moe_out.default, torch.zeros_like(layer["x"]), **layer, weights_on_input=True)
    if dtype == FP8:
        opcheck(ops.gated_gemm_quantize.default, *random_block_problem(40, 256, 256, device=backend.device))
        opcheck(ops.gemm.default, *random_block_problem(40, 136, 256, device=backend.device))
        opcheck(ops.conv1x1.default, a.view(2, 4, 5, 256).permute(0, 3, 1, 2), b, bias, 0.01, 0.02, 3.0, "relu")


@pytest.mark.needs("native")
def test_compile_with_any_number_of_tokens(backend, dtype):
    _, weight, _, weight_scale = random_problem(1, 256, 256, dtype, backend.device)

    def model(x, residual):
        hidden = bimetal.linear(x, weight, weight_scale, activation="relu")
        q, scale = bimetal.quantize(hidden, dtype)
        return bimetal.gemm(q, weight, scale, 0.01, out=residual.clone(), beta=1.0)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="inductor" if backend.gpu else "aot_eager")
    for m in (16, 17, 40, 1, 0):
        x, residual = torch.randn(2, m, 256, device=backend.device)
        with torch.compiler.set_stance("fail_on_recompile" if m > 16 else "default"):
            assert_same_bits(compiled(x.clone(), residual.clone()), model(x, residual))


def fused_layer(dtype, device):
    """A gated MLP with its norm, from x and a residual. With FP8 it has block scales."""
    granularity, make = ("group", random_block_problem) if dtype == FP8 else ("token", random_problem)
    (_, up, _, up_scale), norm_weight = make(1, 512, 256, dtype, device), torch.randn(256).to(device)

    def layer(x, residual):
        q, scale = bimetal.rms_norm_quantize(x, norm_weight, 1e-5, dtype, granularity, residual=residual)
        q, scale = bimetal.gated_gemm_quantize(q, up, scale, up_scale)
        q, scale = bimetal.gated_quantize(bimetal.gemm(q, up, scale, up_scale), "gelu", dtype, granularity)
        return bimetal.gated_gemm(q, up, scale, up_scale, out_dtype=torch.float32)

    return layer


@pytest.mark.needs("native")
def test_compile_the_fused_ops_with_any_number_of_tokens(backend, dtype):
    layer = fused_layer(dtype, backend.device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="inductor" if backend.gpu else "aot_eager")
    for m in (16, 17, 1, 0):
        x, *residuals = (torch.randn(m, 256, device=backend.device).bfloat16() for _ in range(2))
        residuals.append(residuals[0].clone())
        with torch.compiler.set_stance("fail_on_recompile" if m > 16 else "default"):
            assert_same_bits(compiled(x, residuals[0]), layer(x, residuals[1]))
        assert_same_bits(*residuals)


@pytest.mark.needs("hardware")
@pytest.mark.parametrize("m", [3, 300])
def test_overlapped_fused_ops_see_what_the_previous_one_wrote(backend, dtype, m):
    """The first call is inside the capture. Each round reads the residual and the x that the one before wrote."""
    layer, start = fused_layer(dtype, backend.device), torch.randn(m, 256, device=backend.device)

    def chain(between):
        x, residual = start, start.clone()
        for _ in range(8):
            x = between(layer(x, residual))
        return x, residual

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(lambda x: x)
    wanted = chain(lambda x: x.cpu().to(x.device))
    assert wanted[0].std() > 0
    for _ in range(50):
        graph.replay()
        for actual, expected in zip(results, wanted, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.needs("hardware")
def test_split_k_under_inductors_graphs(backend):
    problem = split_problem(backend, torch.int8)
    torch.compiler.reset()
    compiled = torch.compile(lambda *operands: bimetal.gemm(*operands), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_gemm(compiled(*problem), *problem)


def test_compile_with_a_config_and_zero_points():
    config = bimetal.TileConfig("mma", 64, 64, 128, 2, 2, 2)
    weight = random_operand((24, 64), torch.int8)

    def model(x):
        q, scale, zero_point = bimetal.quantize_asymmetric(x)
        return bimetal.gemm(q, weight, scale, 0.01, a_zero_point=zero_point, config=config)

    x = torch.randn(5, 64)
    assert_same_bits(torch.compile(model, fullgraph=True)(x), model(x))


def test_meta_tensors():
    x, weight = torch.empty(2, 5, 256, device="meta"), torch.empty(136, 256, dtype=FP8, device="meta")
    assert bimetal.linear(x, weight, torch.empty(2, 2, device="meta")).shape == (2, 5, 136)


def test_writing_out_is_seen_by_autograd():
    out = torch.zeros(5, 8)
    bimetal.gemm(*random_problem(5, 8, 16, torch.int8), out=out)
    assert out._version > 0


def test_importing_needs_no_vendor_and_starts_no_gpu():
    program = """
import sys, torch
sys.modules.update(dict.fromkeys(["cuda", "cuda.bindings", "hip"]))
import bimetal
a = torch.ones(2, 16, dtype=torch.int8)
assert bimetal.gemm(a, a, 1.0, 1.0).tolist() == [[16, 16], [16, 16]]
assert not torch.cuda.is_initialized()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.needs("gpu")
def test_split_k_repeats_bit_for_bit(backend, dtype):
    problem = split_problem(backend, dtype)
    first = bimetal.gemm(*problem, out_dtype=torch.float32)
    assert_gemm(first, *problem)
    for _ in range(3 if backend.is_emulated else 100):
        assert_same_bits(bimetal.gemm(*problem, out_dtype=torch.float32), first)


@pytest.mark.needs("hardware")
def test_two_graphs_replayed_at_once(backend):
    problems = [split_problem(backend, torch.int8) for _ in range(2)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in problems], []
    for graph, problem in zip(graphs, problems, strict=True):
        with torch.cuda.graph(graph):
            results.append(bimetal.gemm(*problem))
    for a, *_ in problems:
        a.copy_(random_operand(a.shape, a.dtype))
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(1000):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for result, problem in zip(results, problems, strict=True):
        assert_gemm(result, *problem)


@pytest.mark.needs("hardware")
def test_the_first_call_may_be_inside_a_capture(backend):
    program = """
import torch, bimetal
x = torch.randn(4, 8192, device="cuda")
weight = torch.randint(-128, 128, (256, 8192), dtype=torch.int8, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = bimetal.linear(x, weight, 0.01)
graph.replay()
assert torch.equal(result.cpu(), bimetal.linear(x.cpu(), weight.cpu(), 0.01))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.needs("hardware")
def test_work_is_ordered_on_the_current_stream(backend):
    a, *rest = random_problem(40, 136, 256, torch.int8, backend.device)
    late = torch.zeros_like(a)
    bimetal.gemm(late, *rest)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = bimetal.gemm(late.copy_(a), *rest)
    torch.cuda.synchronize()
    assert_gemm(result, a, *rest)


@pytest.mark.needs("hardware")
@pytest.mark.parametrize("m", [16, 512])
def test_overlapped_launches_see_what_the_previous_one_wrote(backend, m):
    """Each launch writes the weight, tokens, scales or bias of the next, into buffers that are reused at once."""

    def chain(x, seed, rounds):
        weight, tokens, bias = seed.clone(), seed[:m].clone(), torch.zeros(1, 512, device=x.device)
        for _ in range(rounds):
            q, scale = bimetal.quantize(x)
            bimetal.gemm(q, seed, 2**-10, 1.0, out=tokens)
            bimetal.gemm(tokens[:1], seed, 2**-12, 1.0, out=bias)
            bimetal.gemm(seed, seed, 2**-11, 1.0, bias, out=weight)
            x = bimetal.gemm(tokens, weight, scale, 2**-10, out_dtype=torch.float32)
        return x

    x, seed = torch.randn(m, 512), random_operand((512, 512), torch.int8)
    on_device = x.to(backend.device), seed.to(backend.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # launches overlap only when the host is not the bottleneck
        result = chain(*on_device, 10)
    wanted = chain(x, seed, 10)
    assert wanted.std() > 0
    for _ in range(50):
        graph.replay()
        assert_same_bits(result, wanted)


@pytest.mark.needs("hardware")
def test_threads_share_plans(backend):
    problems = [split_problem(backend, torch.int8) for _ in range(8)]
    torch.cuda.synchronize()

    def work(problem):
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([bimetal.gemm(*problem) for _ in range(300)]).cpu()

    with ThreadPoolExecutor(8) as pool:
        for results, problem in zip(pool.map(work, problems), problems, strict=True):
            assert_gemm(results[0], *problem)
            assert (results == results[0]).all()


@pytest.mark.needs("hardware")
def test_a_thread_that_has_never_touched_the_gpu(backend):
    problem = random_problem(40, 136, 256, torch.int8, backend.device)
    out = bimetal.gemm(*problem, out=torch.empty(40, 136, device=backend.device)).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bimetal.gemm, *problem, out=out).result()
    assert_gemm(out, *problem)
