"""BimetalConfig in transformers' own loader, and a model's own save_pretrained."""

import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import bimetal
from bimetal.nn import Linear, Scheme
from tests.checkpoints.test_checkpoints import Q_PROJ, edit_tensors
from tests.integrations import architectures
from tests.integrations.architectures import distance, output, tiny
from tests.simulation import SIMULATIONS
from tests.support import FP8, assert_same_bits

ROOT = Path(__file__).parents[2]
ALWAYS = [
    "gpt2",
    "falcon",
    "longcat_flash",
    "zamba2",
    "granitemoe",
    "hrm_text",
    "inkling2_loop_text",
    "t5-base",
    "swinv2-base",
]
SAMPLE = [name for name in ALWAYS if name in architectures.CLASSES]  # an older transformers has fewer
SAMPLE += random.Random(0).sample(sorted(architectures.CLASSES.keys() - architectures.DO_NOT_RUN), 10)


def load(folder, *arguments, **keywords):
    ours = {key: keywords.pop(key) for key in ("skip", "fuse", "fast_accum") if key in keywords}
    config = bimetal.BimetalConfig(*arguments, **ours)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **keywords)


def assert_same_state(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert list(state) == list(expected)
    for name, tensor in state.items():
        assert_same_bits(tensor, expected[name])


@pytest.mark.filterwarnings("ignore:.*leaves in float")
@pytest.mark.parametrize(("index", "name"), list(enumerate(SAMPLE)), ids=SAMPLE)
def test_an_architecture(index, name):
    architectures.check(tiny(name), list(SIMULATIONS)[index % 3])


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("scheme", ["int8", "fp8_block", Scheme(FP8, "tensor")], ids=str)
def test_loading_gives_what_quantize_does(tmp_path, name, scheme):
    (original := tiny(name)).save_pretrained(tmp_path)
    count, model = original.num_parameters(), load(tmp_path, scheme, device_map="auto", dtype=torch.bfloat16)
    assert_same_state(model, bimetal.quantize_(original.bfloat16(), scheme))
    assert (model.dtype, model.num_parameters()) == (torch.bfloat16, count)
    assert (
        bimetal.BimetalConfig.from_dict(json.loads(model.config.to_json_string())["quantization_config"]).scheme
        == scheme
    )


@pytest.mark.needs("native")
def test_on_a_device(backend, dtype, tmp_path):
    (original := tiny("llama", num_hidden_layers=1)).save_pretrained(tmp_path)
    model = load(tmp_path, Scheme(dtype), device_map=backend.device)
    assert {tensor.device for tensor in model.state_dict().values()} == {backend.device}
    assert len(bimetal.fusions(model)) == 4
    assert_same_state(model, bimetal.quantize_(original.to(backend.device), Scheme(dtype)))


def test_its_options_and_pickles(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    options = {"skip": ["layers.0", "model.*.down_proj", "k_proj"], "fuse": False, "fast_accum": True}
    for model in (load(tmp_path, "fp8", **options), bimetal.from_pretrained(tmp_path, scheme="fp8", **options)):
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}
        assert [name.split(".", 2)[2] for name in layers] == [f"1.self_attn.{x}_proj" for x in "qvo"] + [
            "1.mlp.gate_proj",
            "1.mlp.up_proj",
        ]
        assert all(layer.fast_accum for layer in layers.values())
        assert not bimetal.fusions(model)
        assert_same_bits(output(pickle.loads(pickle.dumps(model))), output(model))
    assert model.half().dtype == torch.float16


def test_a_checkpoint_in_torchs_format(tmp_path):
    (original := tiny("llama")).config.save_pretrained(tmp_path)
    torch.save({f"old.{name}": each for name, each in original.state_dict().items()}, tmp_path / "pytorch_model.bin")
    assert_same_state(load(tmp_path, "int8", key_mapping={r"^old\.": ""}), bimetal.quantize_(original))


def test_layers_that_must_stay_in_float32_get_it(tmp_path):
    tiny("t5-base").save_pretrained(tmp_path)
    model = bimetal.from_pretrained(tmp_path, scheme="int8", dtype=torch.float16)
    layers = model.encoder.block[0].layer[1].DenseReluDense
    assert (layers.wi.float_dtype, layers.wo.float_dtype) == (torch.float16, torch.float32)


@pytest.mark.filterwarnings("ignore:Attempting to save")
@pytest.mark.parametrize(("scheme", "offload_buffers"), [("int8", False), ("fp8", True)])
def test_offloading_to_disk(tmp_path, scheme, offload_buffers):
    tiny("qwen2_moe").save_pretrained(tmp_path)
    expected = output(load(tmp_path, scheme, fuse=False))
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    placing = {"device_map": places | {"model.layers.1": "disk"}, "offload_buffers": offload_buffers}
    for folder in (tmp_path, tmp_path / "saved"):  # in floats, and then in 8 bits
        model = load(folder, scheme, fuse=False, offload_folder=tmp_path / "offload", **placing)
        assert_same_bits(output(model), expected)
        assert model.model.layers[1].mlp.experts.down_proj.is_meta
        assert model.model.layers[1].self_attn.q_proj.weight.is_meta
        model.save_pretrained(folder / "saved")


def test_an_automatic_device_map_counts_8_bits(tmp_path):
    (original := tiny("llama")).save_pretrained(tmp_path)
    model = load(tmp_path, "int8", device_map="auto", max_memory={"cpu": 2 * original.num_parameters()})
    assert not any(tensor.is_meta for tensor in model.parameters())


@pytest.mark.parametrize("name", [f"{Q_PROJ}.weight", "model.norm.weight"])
def test_a_missing_tensor_is_an_error(tmp_path, name):
    tiny("llama").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {name: None})
    with pytest.raises(ValueError, match=f"the tensor {name} is missing"):
        load(tmp_path, "int8")


def test_wrong_arguments_are_named(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    bimetal.quantize_(tiny("llama")).save_pretrained(tmp_path / "int8")
    for call, message in [
        (lambda: load(tmp_path), "it has no quantization_config; pass scheme="),
        (lambda: load(tmp_path, "int4"), "scheme is 'int4'"),
        (lambda: load(tmp_path, Scheme(FP8, inputs="static")), "needs calibration"),
        (lambda: load(tmp_path, "int8", skip=[1]), r"skip is \[1\]; it must be a list of module names"),
        (lambda: load(tmp_path, "int8", skip="proj"), "skip has 'proj'; it must be part of the name of a module"),
        (lambda: load(tmp_path / "int8", skip="q_proj"), f"skip has {Q_PROJ}, which is stored in 8 bits"),
        (lambda: load(tmp_path / "int8", "fp8"), "it is already quantized"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize(("name", "scheme"), [("llama", "int8"), ("mixtral", "fp8"), ("llama4_text", "int8")])
def test_plain_transformers_reads_what_a_model_saves(tmp_path, name, scheme):
    model = tiny(name)
    twin, fields = type(model)(model.config), model.config.to_dict()
    bimetal.quantize_(model.model, scheme)  # the whole is told nothing
    model.save_pretrained(tmp_path)
    assert distance(output(AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)), output(model)) < 0.03
    assert twin.config.to_dict() == fields
    twin.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


@pytest.mark.filterwarnings("ignore:.*leaves in float")
@pytest.mark.parametrize(("name", "experts"), [("gpt2", None), ("gpt_oss", None), ("llama4_text", False)])
def test_plain_transformers_refuses_what_it_would_misread(tmp_path, name, experts):
    (model := bimetal.quantize_(tiny(name), "fp8", experts=experts)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load_with_bimetal"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_state(load(tmp_path), model)


def run(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_two_ranks(tmp_path):
    assert run("-m", "tests.integrations.two_ranks", tmp_path, timeout=600).count("agrees") == 4


def test_peak_memory(tmp_path):
    assert run("-m", "tests.integrations.peak_memory", tmp_path).count("is under") == 4


def test_the_oldest_transformers(tmp_path):
    assert "4.56" in run("-m", "tests.integrations.oldest", ROOT / ".build" / "transformers-4.56", tmp_path)
