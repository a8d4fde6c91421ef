"""moe."""

import random

import pytest
import torch

import bimetal
from bimetal.ops.gemm import launch
from bimetal.ops.moe import layer as chunking
from bimetal.ops.moe import steps
from bimetal.ops.moe.steps import Layer
from bimetal.tiles.config import Variant
from bimetal.tiles.groups import MoeSize
from bimetal.tiles.selection import select_tile
from tests.fused_oracle import GATES
from tests.moe_oracle import assert_moe, on, random_experts, random_layer
from tests.support import FNUZ, FP8, Guarded, assert_same_bits, embedded, with_processors

PER_TOKEN = ("x", "topk_ids", "topk_weights")


def check(backend, layer, pad=0):
    out = Guarded(layer["x"].shape, layer["x"].dtype, backend.device, pad)
    assert bimetal.moe(**on(backend.device, layer), out=out.tensor) is out.tensor
    assert_moe(out.check(), layer)
    return out.tensor


def with_tokens(layer, index):
    return layer | {name: layer[name][index] for name in PER_TOKEN}


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(backend, dtype, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    scales = ["block" if dtype == FP8 else "tensor", "expert", "channel"][seed % 3]
    width, inner = (
        (pick.choice([192, 256]), 128) if scales == "block" else (pick.choice([17, 72, 144]), pick.choice([20, 48]))
    )
    tokens, top, experts = pick.choice([1, 16, 17, 45]), pick.choice([1, 2, 3, 9]), pick.choice([2, 3, 7])
    kind = [torch.bfloat16, torch.float16, torch.float32][seed // 2]
    layer = random_layer(tokens, top, experts, width, inner, dtype, scales, kind)
    layer |= {"activation": pick.choice(GATES), "fast_accum": seed == 4, "weights_on_input": seed in (2, 3)}
    if seed % 2:
        layer |= {"up_bias": torch.randn(experts, 2 * inner), "down_bias": torch.randn(experts, width).bfloat16()}
        layer |= {"topk_ids": layer["topk_ids"].int(), "topk_weights": layer["topk_weights"].to(kind)}
    check(backend, layer, pad=pick.choice([0, 3, 8]))


def test_the_oracle_is_close_and_notices_one_wrong_expert():
    layer = random_layer(20, 2, 4, 64, 48, torch.int8, kind=torch.float32)
    result = bimetal.moe(**layer)
    assert assert_moe(result, layer) < 1e-3
    layer["topk_ids"][7, 1] ^= 1
    with pytest.raises(AssertionError, match=r"are off, from \[7, .* to \[7, "):
        assert_moe(result, layer)


def test_int8_has_the_bits_of_the_dense_ops_in_any_batch(backend):
    layer = on(backend.device, random_layer(70, 3, 2, 80, 48, torch.int8))
    result = bimetal.moe(**layer)
    for index in (slice(3, 4), slice(20, 37)):
        assert_same_bits(bimetal.moe(**with_tokens(layer, index)), result[index])
    q, scale = bimetal.quantize(layer["x"])
    outputs = []
    for expert in range(2):
        h, h_scale = bimetal.gated_gemm_quantize(q, layer["up"][expert], scale, layer["up_scale"][expert])
        outputs.append(bimetal.gemm(h, layer["down"][expert], h_scale, layer["down_scale"][expert]).float())
    terms = torch.stack(outputs)[layer["topk_ids"].T, torch.arange(70)] * layer["topk_weights"].T[..., None]
    assert_same_bits(result, (terms[0] + terms[1] + terms[2]).bfloat16())


@pytest.mark.parametrize("weights_on_input", [False, True])
def test_static_scales(backend, dtype, weights_on_input):
    """They are small enough to saturate."""
    layer, largest = random_layer(9, 2, 3, 64, 48, dtype), 127 if dtype == torch.int8 else 448
    scales = {"up_input_scale": 1.5 / largest, "down_input_scale": torch.tensor([0.7 / largest])}
    check(backend, layer | scales | {"weights_on_input": weights_on_input})
    check(backend, layer | {"up_input_scale": scales["down_input_scale"], "up_scale": 0.002})
    check(backend, layer | {"down_input_scale": scales["up_input_scale"]})


@pytest.mark.needs("fp8")
@pytest.mark.parametrize("name", ["up", "down"])
def test_block_scales_on_one_weight_only(backend, name):
    layer = random_layer(5, 2, 3, 256, 256, FP8)
    check(backend, layer | {f"{name}_scale": random_experts(*layer[name].shape, FP8, "block")[1]})


@pytest.mark.needs("fnuz")
def test_fnuz(backend):
    check(backend, random_layer(5, 2, 3, 256, 128, FNUZ, "block"))


ROUTINGS = {
    "all to one": (5, lambda ids: ids * 0 + 3),
    "one twice": (5, lambda ids: ids[:, :1].repeat(1, 3)),
    "one expert": (1, lambda ids: ids),
    "1024 experts": (1024, lambda ids: ids),
    "4096 experts": (4096, lambda ids: ids),
    "no expert": (5, lambda ids: ids * 0 - 1),
    "out of range": (5, lambda ids: torch.tensor([-1, 5, 2**31 - 1, -(2**31), 4]).int()[ids]),
    "past 32 bits": (5, lambda ids: torch.tensor([2**32, 2**32 + 1, -(2**63), 2**63 - 1, 1])[ids]),
}


@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize("name", ROUTINGS)
def test_any_routing(backend, name, tokens):
    experts, change = ROUTINGS[name]
    layer = random_layer(tokens, 3, experts, 16, 16, torch.int8)
    layer["topk_ids"] = ids = change(layer["topk_ids"])
    layer["topk_weights"][(ids < 0) | (ids >= experts)] = torch.nan
    check(backend, layer)


@pytest.mark.needs("gpu")
def test_one_token_is_not_sorted(backend, dtype, monkeypatch):
    """An id that names no expert is computed with the first, whose results here are NaN."""
    monkeypatch.delattr(steps, "plan_route")
    scales = "block" if dtype == FP8 else "channel"
    layer = random_layer(1, 10, 10, 384, 128, dtype, scales) | {"down_bias": torch.randn(10, 384)}
    layer["down_bias"][0] = torch.nan
    layer["topk_ids"] = torch.tensor([[9, 2**32, 3, -1, 3, 10, 1, 4, 7, 2]]).repeat_interleave(2, 1)[:, ::2]
    check(backend, layer)
    one = random_layer(1, 1, 3, 64, 48, dtype) | {"up_input_scale": 0.02, "down_input_scale": torch.tensor([0.01])}
    check(backend, one | {"weights_on_input": True})


@pytest.mark.parametrize("kind", [torch.int32, torch.int64])
def test_an_expert_map(backend, kind):
    layer = random_layer(30, 2, 3, 32, 16, torch.int8) | {"topk_ids": torch.randint(-2, 11, (30, 2))}
    for values in ([-1, 2, -1, 0, 3, -7, 1, 2**31 - 1, 2], [1], []):
        check(backend, layer | {"expert_map": torch.tensor(values, dtype=kind)})


@pytest.mark.needs("gpu")
@pytest.mark.parametrize(("tokens", "top"), [(2500, 4), (1400, 7), (9, 1100)])
def test_several_blocks_sort_several_turns_of_slots(backend, tokens, top):
    """A turn is whole tokens, which may leave threads over, or need more than a block has."""
    layer = random_layer(tokens, top, 6, 16, 16, torch.int8) | {"topk_ids": torch.randint(-120, 6, (tokens, top))}
    with with_processors(backend.gpu, 3):
        check(backend, layer)


@pytest.mark.needs("gpu", "fp8")
def test_a_thread_sorts_several_turns_of_scales(backend):
    layer = random_layer(500, 2, 2, 1152, 128, FP8, "block") | {"topk_ids": torch.randint(-60, 2, (500, 2))}
    with with_processors(backend.gpu, 1):
        check(backend, layer)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_zero_and_bad_tokens(backend, dtype, bad):
    layer = random_layer(9, 2, 3, 256, 128, dtype, "block" if dtype == FP8 else "channel")
    clean = check(backend, layer)
    layer["x"][2], layer["x"][4, 7], layer["x"][6], layer["topk_ids"][6] = 0, bad, bad, -1
    result, others = bimetal.moe(**on(backend.device, layer)), [0, 1, 3, 5, 7, 8]
    assert (result[[2, 6]] == 0).all()
    assert not result[4].isfinite().any()
    assert_same_bits(result[others], clean[others])


def test_extremes(backend):
    layer = random_layer(4, 2, 2, 64, 32, torch.int8)
    layer["up"].fill_(-128), layer["down"].fill_(-128)
    check(backend, layer | {"up_bias": torch.tensor([-100.0, 3]).repeat(2, 32)})


def test_views_and_leading_dimensions(backend, dtype):
    layer = on(backend.device, random_layer(12, 2, 3, 48, 32, dtype))
    layer |= on(backend.device, {"up_bias": torch.randn(3, 64), "expert_map": torch.tensor([2, 0, 1])})
    dense = check(backend, layer)
    every_other = lambda each: torch.stack([each, each], -1)[..., 0]  # noqa: E731
    for view in (lambda each: embedded(each, pad=16), lambda each: embedded(each, pad=3, offset=1), every_other):
        for weights_on_input in (True, False):
            viewed = bimetal.moe(
                **{name: view(each) for name, each in layer.items()}, weights_on_input=weights_on_input
            )
            assert_same_bits(viewed, bimetal.moe(**layer, weights_on_input=weights_on_input))
    assert_same_bits(bimetal.moe(**with_tokens(layer, 5)), dense[5])
    crossed = {name: layer[name].view(3, 4, -1).transpose(0, 1) for name in PER_TOKEN}
    assert_same_bits(bimetal.moe(**layer | crossed).transpose(0, 1).reshape(12, 48), dense)
    out = Guarded((3, 4, 48), torch.bfloat16, backend.device)
    bimetal.moe(**layer | crossed, out=out.tensor.transpose(0, 1))
    assert_same_bits(out.check().view(12, 48), dense)


@pytest.mark.parametrize(("tokens", "width", "inner"), [(0, 16, 16), (3, 0, 16), (3, 16, 0)])
def test_empty_dimensions(backend, tokens, width, inner):
    layer = random_layer(tokens, 1, 1, width, inner, torch.int8, kind=torch.float32)
    result = bimetal.moe(**on(backend.device, layer | {"down_bias": (bias := torch.randn(1, width))}))
    assert_same_bits(result, bias * layer["topk_weights"])


@pytest.mark.parametrize("weights_on_input", [False, True])
def test_chunks_change_no_bit_and_hold_no_more_than_is_promised(backend, weights_on_input, monkeypatch):
    layer = on(backend.device, random_layer(75, 2, 3, 40, 32, torch.int8)) | {"weights_on_input": weights_on_input}
    whole, allocated = bimetal.moe(**layer), []
    tensors = Layer(**{name: each for name, each in layer.items() if torch.is_tensor(each)})
    monkeypatch.setattr(
        chunking, "MAX_SCRATCH_BYTES", limit := 35 * chunking.scratch_bytes_per_token(tensors, weights_on_input)
    )
    if backend.gpu:
        allocator = backend.gpu.allocator
        noting = lambda new: lambda: allocated.append(each := new()) or each  # noqa: E731
        monkeypatch.setattr(backend.gpu, "allocator", lambda *given: noting(allocator(*given)))
    bimetal.reload_configs()
    assert_same_bits(bimetal.moe(**layer), whole)
    assert_same_bits(check(backend, layer, pad=1), whole)
    assert sum(each.nbytes for each in allocated) <= 2 * limit * 75 / 35
    assert max((len(each) for each in allocated), default=64) == 64


@pytest.mark.needs("hardware")
def test_65536_tokens_and_a_weight_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs a GPU with 20 GiB free")
    up, down = (
        torch.randint(-128, 128, (256, *shape), dtype=torch.int8, device="cuda")
        for shape in ((4096, 7168), (7168, 2048))
    )
    x, ids = (
        torch.randn(65536, 7168, dtype=torch.bfloat16, device="cuda"),
        torch.randint(256, (65536, 8), device="cuda"),
    )
    ids[-1], weights = torch.arange(248, 256), torch.rand(65536, 8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    out = bimetal.moe(x, up, 2e-4, down, 3e-4, ids, weights)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1 << 30
    last = {"x": x[-1:], "topk_ids": ids[-1:] - 248, "topk_weights": weights[-1:], "up_scale": 2e-4, "down_scale": 3e-4}
    assert_moe(out[-1:], last | {"up": up[248:], "down": down[248:]})


@pytest.mark.needs("hardware")
@pytest.mark.parametrize("tokens", [1, 300])
def test_two_graphs_replay_at_once_with_other_routing_and_the_same_bits(backend, dtype, tokens):
    """The first call is inside a capture, and the kernel before it writes its ids."""
    scales, runs = "block" if dtype == FP8 else "channel", []
    for _ in range(2):
        layer = on(backend.device, random_layer(tokens, 4, 16, 4096, 128, dtype, scales))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = bimetal.moe(**layer | {"topk_ids": layer["topk_ids"] + 0})
        runs.append((layer, graph, out, torch.cuda.Stream()))
    for low in (0, 14, -5):
        for layer, *_ in runs:
            layer["topk_ids"].random_(low, 16)
        torch.cuda.synchronize()
        for _, graph, _, stream in runs * 100:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for layer, _, out, _ in runs:
            assert_moe(out, layer)
            assert_same_bits(bimetal.moe(**layer), out)


@pytest.mark.needs("native")
def test_compile_with_any_number_of_tokens(backend, dtype):
    layer = on(backend.device, random_layer(17, 2, 3, 64, 32, dtype))
    torch.compiler.reset()
    run = lambda x, ids, weights: bimetal.moe(**layer | {"x": x, "topk_ids": ids, "topk_weights": weights})  # noqa: E731
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="inductor" if backend.gpu else "aot_eager")
    for tokens in (16, 17, 1, 0):
        given = [layer[name][:tokens].clone() for name in PER_TOKEN]
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 16 else "default"):
            assert_same_bits(compiled(*given), run(*given))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        (
            "x",
            lambda x: x[:, 1:],
            ValueError,
            r"up has shape \[3, 48, 32\]; it must be \[E, 2I, H\], with H = 31 as in x",
        ),
        ("x", lambda x: x.double(), TypeError, "x's dtype is float64"),
        ("up", lambda up: up[:, 1:], ValueError, r"up has shape \[3, 47, 32\]; it must be \[E, 2I, H\]"),
        ("up", lambda up: up[:1].expand(4097, -1, -1), ValueError, "with E from 1 to 4096"),
        ("up", lambda up: up[:0], ValueError, "with E from 1 to 4096"),
        (
            "down",
            lambda down: down.mT,
            ValueError,
            r"down has shape \[3, 24, 32\]; it must be \[E, H, I\] = \[3, 32, 24\]",
        ),
        ("down", lambda down: down.view(FP8), TypeError, "down's dtype is float8_e4m3fn; it must be int8"),
        (
            "up_scale",
            lambda each: each[:, 1:],
            ValueError,
            r"up_scale has shape \[3, 47, 1\]; it must be .*\[3, 48, 1\]",
        ),
        (
            "down_scale",
            lambda each: each[1:],
            ValueError,
            r"down_scale has shape \[2, 32, 1\]; it must be .*\[3, 32, 1\]",
        ),
        ("down_scale", lambda _: None, TypeError, "down_scale is NoneType"),
        ("down_scale", lambda _: 1e-50, ValueError, "down_scale is 1e-50"),
        ("topk_ids", lambda ids: ids[1:], ValueError, r"topk_ids has shape \[4, 2\]; it must be \[5, top\]"),
        ("topk_ids", lambda ids: ids[:, 0], ValueError, r"topk_ids has shape \[5\]; it must be \[5, top\]"),
        ("topk_ids", lambda ids: ids[:, :0], ValueError, "with top of 1 or more"),
        ("topk_ids", lambda ids: ids.float(), TypeError, "topk_ids's dtype is float32; it must be int32 or int64"),
        ("topk_weights", lambda each: each[:, :1], ValueError, r"topk_weights has shape \[5, 1\]; it must be \[5, 2\]"),
        ("up_bias", lambda each: each[:, :24], ValueError, r"up_bias has shape \[3, 24\]; it must be .*\[3, 48\]"),
        ("down_bias", lambda each: each[1:], ValueError, r"down_bias has shape \[2, 32\]; it must be .*\[3, 32\]"),
        ("expert_map", lambda each: each[None], ValueError, r"expert_map has shape \[1, 3\]; it must be a vector"),
        (
            "up_input_scale",
            lambda each: each.expand(3),
            ValueError,
            r"up_input_scale has shape \[3\]; it must be one element",
        ),
        ("down_input_scale", lambda _: 0.0, ValueError, "down_input_scale is 0.0; it must be positive"),
        ("out", lambda out: out[1:], ValueError, r"out has shape \[4, 32\]; it must be \[5, 32\]"),
        ("out", lambda out: out.float(), TypeError, "out's dtype is float32; it must be bfloat16"),
        ("activation", lambda _: "relu", ValueError, "activation is 'relu'; it must be 'silu', 'gelu' or 'swiglu_oai'"),
        ("weights_on_input", lambda _: "no", TypeError, "weights_on_input is 'no'"),
    ],
)
def test_bad_input(backend, name, change, error, message):
    layer = random_layer(5, 2, 3, 32, 24, torch.int8) | {"up_bias": torch.randn(3, 48), "down_bias": torch.randn(3, 32)}
    layer = on(backend.device, layer | {"expert_map": torch.arange(3), "up_input_scale": torch.ones(1)})
    layer["out"] = (out := Guarded((5, 32), torch.bfloat16, backend.device)).tensor
    with pytest.raises(error, match=message):
        bimetal.moe(**layer | {name: change(layer.get(name))})
    assert out.is_untouched()


@pytest.mark.needs("gpu")
def test_the_tools_know_which_gemms_it_launches(backend, dtype, monkeypatch):
    loaded, load_kernel = [], launch.load_kernel
    monkeypatch.setattr(launch, "load_kernel", lambda kernel, gpu: loaded.append(kernel) or load_kernel(kernel, gpu))
    mode, scales = ("fp8_block", "block") if dtype == FP8 else ("int8", "channel")
    bimetal.moe(**on(backend.device, random_layer(40, 2, 3, 256, 128, dtype, scales)))
    gemms = MoeSize(3, 2, 256, 128).gemms(40, Variant.of_mode(mode))
    assert loaded == [select_tile(*gemm, backend.gpu.target).build.kernel for gemm in gemms]


def test_out_may_not_be_x(backend):
    layer = on(backend.device, random_layer(5, 2, 3, 32, 16, torch.int8))
    with pytest.raises(ValueError, match="out shares memory with x"):
        bimetal.moe(**layer, out=layer["x"])


@pytest.mark.needs("fp8")
def test_what_block_scales_refuse(backend):
    with pytest.raises(ValueError, match=r"up has shape \[2, 384, 256\].* since up_scale has blocks; I is 192"):
        bimetal.moe(**on(backend.device, random_layer(2, 1, 2, 256, 192, FP8, "block")))
    layer = on(backend.device, random_layer(2, 1, 2, 256, 128, FP8, "block"))
    for name in ("up", "down"):
        with pytest.raises(ValueError, match=f"{name}_scale has 128x128 blocks, so {name}_input_scale"):
            bimetal.moe(**layer | {f"{name}_input_scale": 0.1})
