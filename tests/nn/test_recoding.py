"""On gfx942, a fused FP8 layer multiplies its weight's bytes as e4m3fnuz."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

import bimetal
from bimetal.backends.targets import AMD_TARGETS
from bimetal.nn import Experts, Scheme
from bimetal.nn.fusion import recoding
from tests import emulator
from tests.emulated_gpu import emulated_gpu
from tests.nn.test_fuse import (
    ALL_OF_A_BLOCK,
    CHANGES,
    Block,
    assert_a_graph_follows_a_load,
    assert_the_legacy_format_loses_nothing,
    assigned,
    reloaded,
    tokens,
    twins,
    with_scheme,
)
from tests.nn.test_nn import filled
from tests.simulation import simulate_quantize
from tests.support import FP8, assert_gemm, assert_same_bits, random_operand, random_scale

FNUZ = torch.float8_e4m3fnuz
SCHEMES = {
    "channel": Scheme(FP8),
    "block": Scheme(FP8, "block", "group"),
    "tensor": Scheme(FP8, "tensor", "tensor"),
    "static": Scheme(FP8, "tensor", "static"),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _cpu_recodes(monkeypatch):
    """The CPU backend takes e4m3fnuz too, and unlike the emulator it is quick and can be traced."""
    monkeypatch.setattr(recoding, "find_gpu", lambda _: SimpleNamespace(target=AMD_TARGETS["gfx942"]))


def fused(layer):
    return bimetal.fuse_(torch.nn.Sequential(layer))[0]


def with_every_code(layer, name="weight"):
    """But for the two NaNs."""
    codes = [code for code in range(256) if code & 0x7F != 0x7F]
    getattr(layer, name).view(torch.uint8).view(-1)[: len(codes)] = torch.tensor(codes)
    return layer


def instructions(layer, x):
    emulator.take_launches()
    layer(x)
    return emulator.take_launches()[-1].instructions


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_a_layer_agrees_with_float64_and_keeps_its_state(scheme):
    layer, x = with_every_code(filled(scheme)), torch.randn(5, 160)
    state = copy.deepcopy(layer.state_dict())
    fixed = 2 * state["input_scale"] if scheme.inputs == "static" else None
    a, a_scale = simulate_quantize(x, FNUZ, scheme.inputs if fixed is None else "tensor", fixed)
    with emulated_gpu("gfx942"):
        result = fused(layer)(x)
    weight = state["weight"], a_scale, state["weight_scale"], state["bias"]
    assert_gemm(result, a, *weight, blocks=scheme.weights == "block")
    assert list(layer.state_dict()) == list(state)
    for name, tensor in layer.state_dict().items():
        assert tensor.dtype == state[name].dtype
        assert torch.equal(tensor.float(), state[name].float())
    assert layer.recoded().weight.data_ptr() == layer.weight.data_ptr()


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
def test_a_move_to_gfx942_saves_instructions_and_any_other_changes_nothing(target):
    layer, x = fused(filled("fp8", k=2048)), torch.randn(64, 2048)
    with emulated_gpu(target):
        before, after = instructions(layer, x), instructions(layer.to("cpu"), x)
    assert after < 0.8 * before if target == "gfx942" else after == before
    assert ("recoded" in repr(layer)) == (target == "gfx942")


@pytest.mark.parametrize("scheme", ["channel", "block", "static"])
def test_experts_multiply_the_same_numbers(scheme):
    layer = Experts(3, 128, 128, scheme=SCHEMES[scheme])
    for name, tensor in layer.state_dict().items():
        tensor.copy_(random_operand(tensor.shape, FP8) if tensor.dtype == FP8 else random_scale(tensor.shape))
        if name.endswith("proj_scale"):
            tensor /= 64
    held = {
        name: (tensor.float() / 2).to(FNUZ) if tensor.dtype == FP8 else 2 * tensor
        for name, tensor in with_every_code(layer, "down_proj").state_dict().items()
    }
    weights = [held[f"{name}{part}"] for name in ("gate_up_proj", "down_proj") for part in ("", "_scale")]
    fixed = {"up_input_scale": held.get("gate_up_proj_input_scale")}
    fixed["down_input_scale"] = held.get("down_proj_input_scale")
    x, ids, shares = torch.randn(5, 128), torch.randint(3, (5, 2)), torch.rand(5, 2)
    with emulated_gpu("gfx942"):
        result = fused(layer)(x, ids, shares)
        assert_same_bits(result, bimetal.moe(x, *weights, ids, shares, **fixed))
    assert result.isfinite().all()


@pytest.mark.usefixtures("_cpu_recodes")
@pytest.mark.parametrize(("scheme", "spoilt"), [("fp8", [7]), ("fp8_block", list(range(136)))])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_in_the_weight_reaches_the_result(scheme, spoilt, code):
    layer = filled(scheme)
    layer.weight.view(torch.uint8)[7, 3] = code
    assert fused(layer)(torch.randn(160)).isnan().nonzero().flatten().tolist() == spoilt


def assert_runs_as(model, plain):
    """Inputs are rounded to other codes, so they differ by about FP8's own error. A stale operand gives far more."""
    actual, expected = (each(tokens(plain)).float() - tokens(plain) for each in (model, plain))
    assert (actual - expected).norm() < 0.07 * expected.norm()


def recoded_layers(model):
    return sum(bool(each.recoded()) for each in model.modules() if isinstance(each, bimetal.nn.Linear))


STEPS = {
    "nothing": lambda model: model,
    "deepcopy": copy.deepcopy,
    "torch.save": reloaded,
    "assign": assigned,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "bfloat16": lambda model: model.bfloat16(),
}


@pytest.mark.usefixtures("_cpu_recodes")
@pytest.mark.parametrize("scheme", ["channel", "block", "static"])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_block_stays_fused_and_recoded(scheme, step):
    pair = twins(Block(), "fp8_block") if scheme == "block" else twins(with_scheme(Block(), SCHEMES[scheme]), None)
    model, plain = map(step, pair)
    assert_runs_as(model, plain)
    assert (len(bimetal.fusions(model)), recoded_layers(model), recoded_layers(plain)) == (4, 7, 0)


@pytest.mark.usefixtures("_cpu_recodes")
def test_torchs_legacy_format_opens_whole_and_in_e4m3fn():
    assert_the_legacy_format_loses_nothing("fp8")


def load_other_weights(module):
    state = {name: tensor.flip(0) for name, tensor in module.state_dict().items()}
    module.load_state_dict({name: 2 * tensor if "scale" in name else tensor for name, tensor in state.items()})


def write_negative_zeros(layer):
    layer.weight.view(torch.uint8)[:, ::2] = 0x80


WRITES = CHANGES | {
    "load all": load_other_weights,
    "load a joined layer": lambda model: load_other_weights(model.mlp.w3),
    "load a single layer": lambda model: load_other_weights(model.mlp.w2),
    "-0 in a joined layer": lambda model: write_negative_zeros(model.mixer.a),
    "-0 in a single layer": lambda model: write_negative_zeros(model.mixer.out),
    "another scale": lambda model: setattr(model.mlp.w2, "weight_scale", 3 * model.mlp.w2.weight_scale),
    "other data in a scale": lambda model: setattr(model.mlp.w2.weight_scale, "data", 3 * model.mlp.w2.weight_scale),
    "an uncounted write, and fuse_": lambda model: (
        model.mlp.w3.weight_scale.data.mul_(3),
        bimetal.fusions(model) and bimetal.fuse_(model),
    ),
}


@pytest.mark.usefixtures("_cpu_recodes")
@pytest.mark.parametrize("change", WRITES.values(), ids=WRITES)
def test_a_change_takes_effect(change):
    model, plain = twins(Block(), "fp8")
    before = model(tokens(model))
    change(model)
    change(plain)
    assert_runs_as(model, plain)
    assert not torch.equal(model(tokens(model)), before)


@pytest.mark.usefixtures("_cpu_recodes")
def test_it_is_traced_as_one_graph_that_follows_a_load():
    model = twins(Block(), "fp8_block")[0]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_same_bits(compiled(tokens(model)), model(tokens(model)))
        load_other_weights(model)
    assert (bimetal.fusions(model), recoded_layers(model)) == (ALL_OF_A_BLOCK, 7)


@pytest.mark.usefixtures("_cpu_recodes")
@pytest.mark.parametrize("scheme", ["channel", "static"])
def test_a_captured_graph_follows_a_load(scheme):
    assert_a_graph_follows_a_load(SCHEMES[scheme])
