"""bimetal.nn.Experts, and quantize_ on mixtures of experts."""

import copy
import pickle

import peft
import pytest
import torch

import bimetal
from bimetal.nn import Experts, Linear, Scheme
from tests.integrations.architectures import distance, output, tiny
from tests.support import FP8, assert_same_bits

MODELS = ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "llama4_text"]


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")][-1]


def routing(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    ids = torch.rand(9, 4, generator=generator).argsort()[:, :2]
    return [
        each.to(device)
        for each in (torch.randn(9, 128, generator=generator), ids, torch.rand(9, 2, generator=generator))
    ]


@pytest.mark.needs("native")
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_from_float_agrees_with_float64(backend, dtype, name):
    original = experts_of(tiny(name, initializer_range=0.1, experts_implementation="eager"))
    layer = Experts.from_float(copy.deepcopy(original).to(backend.device), Scheme(dtype))
    x, ids, weights = routing()
    expected = original.double()(x.double(), ids, weights.double())
    assert distance(layer(*routing(backend.device)).cpu(), expected) < (0.025 if dtype == torch.int8 else 0.08)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_shrinks_to_half_and_keeps_its_routers(name):
    def size(model):
        return sum(tensor.nbytes for tensor in model.state_dict().values())

    model = tiny(name, vocab_size=100).bfloat16()
    before, expected = size(model), output(copy.deepcopy(model).float())
    assert type(experts_of(bimetal.quantize_(model))).__module__ == Experts.__module__
    assert 0.5 < size(model) / before < 0.56
    assert distance(output(model), expected) < 0.04
    routers = [tensor for name, tensor in model.named_parameters() if name.endswith((".gate.weight", ".router.weight"))]
    assert {tensor.dtype for tensor in routers} == {torch.bfloat16}


def test_routers_that_are_linear_layers_stay_in_float():
    block = {name: torch.nn.Linear(8, 8) for name in ("gate", "shared_expert_gate", "router", "experts")}
    model = torch.nn.ModuleList([torch.nn.ModuleDict(block), torch.nn.ModuleDict({"gate": torch.nn.Linear(8, 8)})])
    converted = [name for name, layer in bimetal.quantize_(model).named_modules() if isinstance(layer, Linear)]
    assert converted == ["0.experts", "1.gate"]


def test_a_filter_is_given_only_linear_layers_and_experts_have_a_keyword():
    model, seen = tiny("mixtral"), set()
    with pytest.warns(UserWarning, match=r"leaves in float: model.layers.\*.mlp.experts.gate_up_proj \(MixtralExperts"):
        bimetal.quantize_(model, filter=lambda name, layer: seen.add(type(layer)) or "q_proj" in name)
    assert (seen, type(experts_of(model)).__name__) == ({torch.nn.Linear}, "MixtralExperts")
    bimetal.quantize_(model, filter=lambda *_: False, experts=True, skip=["layers.0"])
    kinds = [type(module) for module in model.modules() if isinstance(module, Experts | Linear)]
    assert kinds == [Linear, Linear, Experts]


@pytest.mark.parametrize("name", ["nemotron_h", "deepseek_v4"])
def test_experts_with_another_formula_stay_and_are_named(name):
    with pytest.warns(UserWarning, match=r"leaves in float: .*experts\.\w*up_proj"):
        model = bimetal.quantize_(tiny(name))
    with pytest.raises(TypeError, match=r"experts is \w+Experts; it must be a transformers model's experts, gated by"):
        Experts.from_float(experts_of(model))


def test_blocks_that_do_not_fit_are_refused_before_anything_changes():
    model = tiny("mixtral", intermediate_size=192)
    with pytest.raises(ValueError, match=r"model.layers.0.mlp.experts: intermediate_size is 192; .* multiple of 128"):
        bimetal.quantize_(model, "fp8_block")
    assert not any(isinstance(module, Linear) for module in model.modules())


@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
def test_copies_casts_and_traces_compute_the_same(scheme):
    layer = Experts.from_float(experts_of(tiny("gpt_oss")), scheme)
    filled = Experts(4, 128, 128, True, "meta", scheme=scheme, activation="swiglu_oai")
    filled.load_state_dict(layer.state_dict(), assign=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for other in (filled, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).double().float(), compiled):
        assert_same_bits(other(*routing()), layer(*routing()))


def test_errors():
    layer, (x, ids, weights) = Experts(4, 128, 128, scheme="fp8"), routing()
    with pytest.raises(ValueError, match="top_k_weights has shape"):
        layer(x, ids, weights[:, :1])
    with pytest.raises(RuntimeError, match="down_proj is float32; it must be float8_e4m3fn"):
        layer.load_state_dict(layer.state_dict() | {"down_proj": torch.ones(4, 128, 128)})
    with pytest.raises(RuntimeError, match="is for inference"):
        layer(x, ids, weights.requires_grad_()).sum().backward()
    assert Experts(1, 8, 8, scheme=Scheme(FP8, "tensor", "tensor")).scheme == Scheme(FP8)


def test_lora_on_experts():
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            target_modules=["q_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config).eval().requires_grad_(False)

    expected = output(model := adapted(tiny("mixtral")))
    with pytest.warns(UserWarning, match="leaves in float: .*experts"):
        assert distance(output(bimetal.quantize_(model)), expected) < 0.04
    with pytest.raises(ValueError, match="experts=False"):
        output(adapted(bimetal.quantize_(tiny("mixtral"))))
