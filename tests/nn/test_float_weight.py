"""Models that look at a layer's weight, and what else a converted layer must keep."""

import contextlib
import copy
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import bimetal
from bimetal.nn import Linear
from tests.integrations.architectures import distance, output, tiny
from tests.simulation import SIMULATIONS, rounded
from tests.support import FP8, assert_same_bits

X = torch.randn(5, 160, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def product(layer, x):
    return x @ layer.weight.T


class Helper:
    def __call__(self, layer, x):
        return sum([x @ each.weight.float().T for each in [layer] if self])


class Parent(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.inner, self.use = nn.ModuleList([nn.Linear(160, 136)]), use

    def forward(self, x):
        return self.use(self.inner[0], x)


USES = {
    "linear": lambda layer, x: functional.linear(x, weight=layer.weight, bias=layer.bias),
    "in a helper": product,
    "in a helper's method": Helper(),
    "cast first": lambda layer, x: x.double() @ layer.weight.type(torch.float64).T,
    "its dtype": lambda layer, x: x.half().to(layer.weight.dtype).to(layer.weight.device) @ layer.weight.data.t(),
    "a slice": lambda layer, x: x * layer.weight[3] / layer.weight.shape[1],
    "in a list": lambda layer, x: torch.cat([layer.weight, layer.weight]) @ x.T,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
def test_a_parent_gets_the_dequantized_weight(use, scheme):
    model = bimetal.quantize_(copy.deepcopy(plain := Parent(use)), scheme)
    plain.inner[0].weight.copy_(rounded(plain.inner[0].weight, *SIMULATIONS[scheme][:2]))
    torch.compiler.reset()
    for run in (model, model.forward, torch.compile(model, fullgraph=True, backend="eager")):
        torch.testing.assert_close(run(X), plain(X))
    assert model.inner[0].weight.dtype == model.state_dict()["inner.0.weight"].dtype == SIMULATIONS[scheme][0]


def test_also_where_torch_compile_gives_up():
    class Looping(Parent):
        def forward(self, x):
            for layer in self.inner:
                torch._dynamo.graph_break()
                x = product(layer, x) + layer.weight.sum()
            return x

    model = bimetal.quantize_(Looping(None))
    assert_same_bits(torch.compile(model, backend="eager")(X), model(X))


def test_code_that_knows_of_scales_and_hooks_get_the_codes():
    model, seen = (
        bimetal.quantize_(Parent(lambda layer, x: bimetal.linear(x, layer.weight, layer.weight_scale, layer.bias))),
        [],
    )
    for run in (model, torch.compile(model, fullgraph=True, backend="eager")):
        assert_same_bits(run(X), model.inner[0](X))
    model.use = lambda layer, x: layer(x)
    model.inner[0].register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
    model(X)
    model.use, model.inner[0] = (
        lambda layer, x: seen.append(layer.weight.dtype),
        Linear(160, 136),
    )  # it replaced nothing
    model(X)
    assert seen == [torch.int8, torch.int8]


def test_asking_for_a_dtype_dequantizes_nothing_and_follows_casts(monkeypatch):
    model = bimetal.quantize_(
        Parent(lambda layer, x: (layer.weight.dtype, layer.weight.shape, layer.weight.device)), "fp8"
    )
    monkeypatch.delattr(bimetal.nn.Scheme, "dequantize")
    assert model.bfloat16()(X) == (torch.bfloat16, (136, 160), X.device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_a_parent_writes_is_kept(mode):
    model = bimetal.quantize_(Parent(lambda layer, x: layer.weight.data.div_(4)))
    before = copy.deepcopy(model.inner[0])
    with mode():
        model(X)
    assert_same_bits(model.inner[0].weight, before.weight)
    torch.testing.assert_close(model.inner[0].weight_scale, before.weight_scale / 4)


def test_torchs_encoder_layer():
    plain, x = nn.TransformerEncoderLayer(160, 4, 256, batch_first=True).eval(), X[None]
    with pytest.warns(UserWarning, match="leaves in float: self_attn.in_proj_weight"):
        model = bimetal.quantize_(copy.deepcopy(plain))
    assert 1e-4 < distance(model(x), plain(x)) < 0.01


@pytest.mark.parametrize(("name", "scheme"), [("t5-base", "fp8"), ("mamba", "int8"), ("rwkv", "int8"), ("gpt2", "fp8")])
def test_models_in_16_bits(name, scheme):
    model = tiny(name, **{"rescale_every": 1} if name == "rwkv" else {})
    expected = output(copy.deepcopy(model).double())
    assert distance(output(bimetal.quantize_(model.half(), scheme)), expected) < (0.03 if scheme == "int8" else 0.1)


def test_a_model_keeps_its_dtype_and_its_count_of_parameters():
    class Bare(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PretrainedConfig())
            self.first, self.norm = nn.Linear(8, 8, bias=False), nn.LayerNorm(8)

    model = bimetal.quantize_(Bare().bfloat16(), "fp8").requires_grad_(True)
    for each in (model, copy.deepcopy(model), copy.deepcopy(model).to("meta")):
        assert (each.dtype, each.num_parameters(), each.first.weight.dtype) == (torch.bfloat16, 80, FP8)
        assert not each.first.weight.requires_grad


def mlp():
    return nn.Sequential(nn.Linear(160, 64), nn.GELU(), nn.Linear(64, 32))


def test_hooks_move_to_the_new_layer_with_their_handles():
    model = mlp()
    plain = bimetal.quantize_(copy.deepcopy(model))
    model[0].register_forward_pre_hook(lambda _, x, keywords: ((-x[0],), keywords), with_kwargs=True)
    with model[2].register_forward_hook(lambda _, x, y: 2 * y):
        assert_same_bits(bimetal.quantize_(model)(X), 2 * plain(-X))
    assert_same_bits(model(X), plain(-X))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.random_unstructured(prune.random_unstructured(layer, "weight", 0.5), "bias", 0.5),
    ],
)
def test_a_weight_that_is_computed_is_the_current_one(change):
    source, model = mlp().eval(), mlp().eval()
    change(source[0])
    change(model[0])
    model.load_state_dict(source.state_dict())
    assert distance(bimetal.quantize_(model)(X), source(X)) < 0.02
    assert list(model[0].state_dict()) == ["bias", "weight", "weight_scale"]


@pytest.mark.needs("native")
def test_autocast(backend, dtype):
    model, scheme = tiny("llama").to(backend.device), bimetal.nn.Scheme(dtype)
    ids, x = torch.arange(8, device=backend.device)[None], X[:, :128].to(backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        expected = model(ids).logits
        for prepare in (lambda: bimetal.quantize_(model, scheme), lambda: bimetal.fuse_(model)):
            assert distance(prepare()(ids).logits.float(), expected.float()) < 0.1
            assert model.model.layers[0].mlp(x).dtype == torch.bfloat16


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloading(offload_buffers):
    model = bimetal.quantize_(mlp(), "fp8")
    expected = model(X)
    accelerate.cpu_offload(model, "cpu", offload_buffers=offload_buffers)
    for _ in range(2):
        assert_same_bits(model(X), expected)
        assert model[0].weight.is_meta


def test_a_layer_that_cannot_be_replaced_is_named_and_nothing_changes():
    offloaded, patched = mlp(), mlp()
    accelerate.cpu_offload(offloaded[2], "cpu")
    patched[2].forward = lambda x: x
    for model, message in [(offloaded, "2 is offloaded"), (patched, "2 has had its forward replaced")]:
        with pytest.raises(ValueError, match=message):
            bimetal.quantize_(model)
        assert type(model[0]) is nn.Linear
        assert type(bimetal.quantize_(model, skip=["2"])[0]) is Linear


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("name", "targets"), [("llama", ["q_proj", "down_proj"]), ("gpt2", ["c_attn", "c_proj"])])
@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_lora_before_or_after(name, targets, scheme):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).eval()

    plain, tolerance = adapted(tiny(name)), 0.04 if scheme == "int8" else 0.1
    expected = output(plain)
    assert distance(output(tiny(name)), expected) > 2.5 * tolerance
    first = bimetal.fuse_(bimetal.quantize_(copy.deepcopy(plain), scheme))
    later = adapted(bimetal.fuse_(bimetal.quantize_(tiny(name), scheme)))
    peft.set_peft_model_state_dict(later, peft.get_peft_model_state_dict(plain))
    for model in (first, later):
        assert distance(output(model), expected) < tolerance
        assert {each.dtype for name, each in model.named_parameters() if "lora" in name} == {torch.float32}
        with pytest.raises(RuntimeError) if name == "gpt2" else contextlib.nullcontext():
            assert distance(output(model.merge_and_unload()), expected) < 1.5 * tolerance


def test_a_pickle_still_shows_its_parent_floats():
    model = bimetal.quantize_(Parent(product), "fp8")
    assert_same_bits(pickle.loads(pickle.dumps(model))(X), model(X))
