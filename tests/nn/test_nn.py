"""bimetal.nn.Linear and quantize_."""

import copy
import pickle
import subprocess
import sys
import warnings
import weakref

import pytest
import torch

import bimetal
from bimetal.nn import SCHEMES, Linear, Scheme
from tests.simulation import simulate_quantize
from tests.support import FP8, assert_gemm, assert_same_bits, random_operand, random_scale

STATIC_ASYMMETRIC = Scheme(torch.int8, "channel", "static", asymmetric=True)


def filled(scheme, k=160, n=136):
    layer = Linear(k, n, scheme=scheme)
    state = {"weight": random_operand((n, k), layer.weight.dtype), "bias": torch.randn(n)}
    state["weight_scale"] = random_scale(layer.weight_scale.shape)
    if layer.input_scale is not None:
        state["input_scale"] = random_scale((1,)) * 4
    if layer.input_zero_point is not None:
        state["input_zero_point"] = torch.tensor([-37], dtype=torch.int32)
    layer.load_state_dict(state)
    return layer


def small_model():
    layers = {"up": torch.nn.Linear(32, 48), "down": torch.nn.Linear(48, 32), "lm_head": torch.nn.Linear(32, 8)}
    return torch.nn.ModuleDict({"body": torch.nn.ModuleDict(layers)})


def check_from_float(device, name, weights, inputs):
    original, dtype = torch.nn.Linear(160, 136, dtype=torch.bfloat16), SCHEMES[name].dtype
    x = torch.randn(2, 3, 160).bfloat16()
    result = Linear.from_float(copy.deepcopy(original).to(device), name)(x.to(device))
    (a, a_scale), (b, b_scale) = simulate_quantize(x, dtype, inputs), simulate_quantize(original.weight, dtype, weights)
    assert result.dtype == x.dtype
    assert_gemm(result, a, b, a_scale, b_scale, original.bias.detach(), blocks=weights == "block")


def test_from_float(backend, dtype):
    check_from_float(backend.device, "int8" if dtype == torch.int8 else "fp8", "token", "token")


@pytest.mark.needs("fp8")
def test_from_float_with_blocks(backend):
    check_from_float(backend.device, "fp8_block", "block", "group")


@pytest.mark.parametrize("inputs", ["static", "tensor"])
def test_one_input_scale(backend, dtype, inputs):
    layer, x = filled(Scheme(dtype, "tensor", inputs)), torch.randn(5, 160) * 4
    a, scale = simulate_quantize(x, dtype, "tensor", layer.input_scale)
    result = layer.to(backend.device)(x.to(backend.device))
    assert_gemm(result, a, layer.weight, scale, layer.weight_scale, layer.bias)


def test_static_zero_point(backend):
    layer, x = filled(STATIC_ASYMMETRIC), torch.randn(5, 160).half()
    a = ((x.float() / layer.input_scale).round() - 37).clamp(-128, 127).to(torch.int8)
    assert a.min() == -128
    result = layer.to(backend.device)(x.to(backend.device))
    assert_gemm(result, a, layer.weight, layer.input_scale, layer.weight_scale, layer.bias, a_zero_point=-37)


def test_zero_points_per_token_halve_the_error_on_positive_inputs(backend):
    layer, x = filled(Scheme(torch.int8, asymmetric=True)), torch.rand(8, 160)
    symmetric = Linear(160, 136)
    symmetric.load_state_dict(layer.state_dict())
    exact = x @ (layer.weight * layer.weight_scale).T + layer.bias
    errors = [(each.to(backend.device)(x.to(backend.device)).cpu() - exact).norm() for each in (layer, symmetric)]
    assert 0.4 < errors[0] / errors[1] < 0.6


@pytest.mark.needs("native")
def test_casts_move_the_layer_but_spare_weights_and_scales(backend, dtype):
    layer = filled(Scheme(dtype, "channel", "static", asymmetric=dtype == torch.int8))
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    torch.nn.Sequential(layer).half().to(backend.device, torch.bfloat16).type(torch.float16).to(backend.device)
    assert layer.bias.dtype == torch.float16
    for name, buffer in layer.named_buffers():
        assert buffer.device == backend.device
        assert_same_bits(buffer, before[name])


@pytest.mark.parametrize("scheme", [*SCHEMES, STATIC_ASYMMETRIC], ids=str)
def test_copies_compute_the_same(scheme):
    layer, x = filled(scheme), torch.randn(3, 160)
    with torch.device("meta"):
        assigned, emptied = Linear(160, 136, scheme=scheme), Linear(160, 136, scheme=scheme)
        assert assigned(torch.empty(3, 160)).shape == (3, 136)
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for other in (assigned, emptied, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same_bits(other(x), layer(x))


def test_a_float_weight_is_not_loaded():
    layer = filled("int8")
    before = copy.deepcopy(layer)
    with pytest.raises(RuntimeError, match="weight is float32; it must be int8"):
        layer.load_state_dict(torch.nn.Linear(160, 136).state_dict(), strict=False)
    assert torch.equal(layer.weight, before.weight)
    assert torch.equal(layer.bias, before.bias)


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_says_that_the_layer_is_for_inference(compiled):
    layer, x = filled("int8"), torch.randn(3, 160, requires_grad=True)
    result = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert torch.equal(result, layer(x.detach()))
    with pytest.raises(RuntimeError, match="is for inference"):
        (result.relu_().sum() + x.sum()).backward()


def test_compile_options_merge_only_quantizers_of_one_value():
    layers = [filled("int8"), filled("int8"), filled("fp8"), filled("int8")]

    def run(x):
        results = [layer(x) for layer in layers[:3]]
        x.mul_(x)
        return *results, layers[3](x), bimetal.quantize(x)[0]

    x, compiled = torch.randn(3, 160), torch.compile(run, fullgraph=True, options=bimetal.compile_options())
    for actual, expected in zip(compiled(x.clone()), run(x.clone()), strict=True):
        assert_same_bits(actual, expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(x.clone())
    assert [event.name for event in profile.events()].count("bimetal::quantize") == 4


def test_compile_options_let_a_norm_add_only_into_a_result_that_nothing_else_needs():
    layer, weight = bimetal.nn.Linear.from_float(torch.nn.Linear(64, 64).bfloat16()), torch.randn(64).bfloat16()

    def run(x):
        kept, read_first = layer(x * 2), x + layer(x * 4)
        sums = [x + layer(x), layer(x / 2) + x, x + kept, x[0] + layer(x / 4), x.add(layer(x * 8), alpha=2), read_first]
        first = bimetal.quantize(read_first)[0]
        return kept, first, *(part for total in sums for part in (*bimetal.rms_norm_quantize(total, weight), total))

    compiled = torch.compile(run, fullgraph=True, dynamic=True, options=bimetal.compile_options())
    with torch.no_grad():
        given = (x := torch.randn(3, 64).bfloat16()).clone()
        for actual, expected in zip(compiled(given), run(x), strict=True):
            assert_same_bits(actual, expected)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            compiled(given)
    assert_same_bits(given, x)
    norms = [event.input_shapes for event in profile.events() if event.name == "bimetal::rms_norm_quantize"]
    assert [shapes.count([3, 64]) for shapes in norms] == [2, 2, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(8, 4)(torch.ones(2, 9)), r"x has shape \[2, 9\]; it must be \[..., 8\]"),
        (lambda: Linear(8, 4)(torch.ones(2, 8).long()), "x's dtype is int64"),
        (lambda: Linear(8, 4, device="meta")(torch.ones(8)), "x is on cpu; it must be on meta"),
        (lambda: Linear(0, 4), "in_features is 0"),
        (lambda: Linear(8, 4, scheme="int4"), "scheme is 'int4'; it must be 'int8', 'fp8'"),
        (lambda: Scheme(torch.int8, "block", "group"), "block scales need FP8"),
        (lambda: Scheme(FP8, "block"), "inputs is 'token'; with 'block' weights it must be 'group'"),
        (lambda: Scheme(FP8, asymmetric=True), "it needs int8"),
        (lambda: Linear.from_float(torch.nn.ReLU()), "layer is ReLU"),
        (lambda: bimetal.quantize_(small_model(), STATIC_ASYMMETRIC), "needs calibration"),
        (lambda: bimetal.quantize_(torch.nn.Linear(2, 2)), "from_float"),
        (lambda: bimetal.quantize_(small_model(), filter=["up"]), "filter is list"),
        (lambda: bimetal.quantize_(torch.nn.MultiheadAttention(8, 2)), "has no torch.nn.Linear"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_quantize_leaves_out_the_head_and_keeps_shared_layers_shared():
    model = small_model()
    model["again"] = model.body.up
    assert bimetal.quantize_(model, "fp8") is model
    assert [type(layer) for layer in model.body.values()] == [Linear, Linear, torch.nn.Linear]
    assert model.again is model.body.up
    bimetal.quantize_(model, filter=lambda name, layer: name == "body.lm_head" and layer.out_features == 8)
    assert [layer.weight.dtype for layer in model.body.values()] == [FP8, FP8, torch.int8]


def test_quantize_frees_each_weight_before_the_next(monkeypatch):
    model, from_float, alive = small_model(), Linear.from_float, []
    weights = [weakref.ref(layer.weight) for layer in model.body.values()]

    def counting(*arguments, **keywords):
        alive.append(sum(weight() is not None for weight in weights))
        return from_float(*arguments, **keywords)

    monkeypatch.setattr(Linear, "from_float", counting)
    bimetal.quantize_(model, filter=lambda *_: True)
    assert alive == [3, 2, 1]


def test_quantize_changes_nothing_if_a_layer_is_refused():
    model = small_model()
    model.body.down.double()
    with pytest.raises(TypeError, match=r"body\.down\.weight's dtype is float64"):
        bimetal.quantize_(model)
    assert type(model.body.up) is torch.nn.Linear


def block_with_experts():
    experts = torch.nn.ParameterDict({"up": torch.randn(3, 64, 64), "router": torch.randn(3, 64)})
    return torch.nn.ModuleDict({"experts": experts, "out": torch.nn.Linear(64, 61, bias=False)})


def test_quantize_names_the_large_weights_that_it_leaves():
    model = torch.nn.ModuleList([block_with_experts(), block_with_experts()])
    for name in ("0.out", "1.out"):  # layers that are already converted still count towards the whole
        with pytest.warns(UserWarning, match="leaves in float") as caught:
            bimetal.quantize_(model, filter=lambda each, layer, name=name: each == name)
        (warning,) = caught
        assert str(warning.message).endswith("float: *.experts.up (ParameterDict, 75% of the model's weights)")
        assert warning.filename == __file__
        assert isinstance(model.get_submodule(name), Linear)


def test_quantize_is_silent_about_embeddings_lazy_layers_and_what_the_filter_refuses():
    model = small_model()
    model.update({"embedding": torch.nn.Embedding(500, 32), "lazy": torch.nn.LazyLinear(8)})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bimetal.quantize_(model)
    assert [name for name, layer in model.named_modules() if isinstance(layer, Linear)] == ["body.up", "body.down"]


def test_fp8_is_refused_up_front_where_there_is_none(backend):
    model = small_model().to(backend.device)
    if FP8 in backend.operand_types:
        assert bimetal.quantize_(model, "fp8").body.up.weight.dtype == FP8
    else:
        with pytest.raises(ValueError, match="no FP8 matrix units; use int8"):
            bimetal.quantize_(model, "fp8")


def test_importing_bimetal_imports_nothing_heavy():
    code = "import sys, bimetal; print({'transformers', 'safetensors', 'torch._inductor'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
