"""from_pretrained and save_pretrained, against compressed-tensors' and transformers' own writers and loaders."""

import copy
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bimetal
from bimetal.nn import Linear, Scheme
from bimetal.tools.demo.model import MODEL
from tests.simulation import simulate_, simulate_quantize
from tests.support import FP8, assert_same_bits

WORDS = 1024
IDS = torch.randint(WORDS, (1, 24), generator=torch.Generator().manual_seed(0))
Q_PROJ = "model.layers.0.self_attn.q_proj"

INT8 = {"num_bits": 8, "type": "int"}
FLOAT8 = {"num_bits": 8, "type": "float"}
PER_TOKEN = {"strategy": "token", "dynamic": True}
GROUPS = {
    "int8": (INT8 | {"strategy": "channel"}, INT8 | PER_TOKEN),
    "int8 static": (INT8 | {"strategy": "tensor"}, INT8),
    "int8 asymmetric": (INT8 | {"strategy": "channel"}, INT8 | PER_TOKEN | {"symmetric": False}),
    "int8 static asymmetric": (INT8 | {"strategy": "channel"}, INT8 | {"symmetric": False}),
    "fp8": (FLOAT8 | {"strategy": "channel"}, FLOAT8 | PER_TOKEN),
    "fp8 static": (FLOAT8, FLOAT8),
    "fp8 per tensor": (FLOAT8, FLOAT8 | {"dynamic": True}),
    "fp8_block": (
        FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
        FLOAT8 | {"group_size": 128, "dynamic": True},
    ),
}


def group(name, *targets):
    return {"targets": list(targets or ["Linear"]), "weights": GROUPS[name][0], "input_activations": GROUPS[name][1]}


def tiny_llama(**changes):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes | changes)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


@pytest.fixture(scope="module")
def smollm():
    """Its first two blocks and first words."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=2, dtype=torch.float32)
    model.resize_token_embeddings(WORDS)
    return model


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.float().cpu()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@torch.no_grad()
def write_with_compressed_tensors(model, folder, groups, ignore=("lm_head",), **saving):
    """Calibrates on ranges, as llmcompressor does with that library."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, inputs = copy.deepcopy(model), {}
    hooks = [each.register_forward_pre_hook(inputs.__setitem__) for each in model.modules()]
    model(IDS)
    for hook in hooks:
        hook.remove()
    groups = {f"group_{index}": each for index, each in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            peaks = simulate_quantize(layer.weight, FP8, scheme.weights.strategy.replace("channel", "token"))[1] * 448
            layer.weight_scale.copy_(calculate_qparams(-peaks, peaks, scheme.weights)[0])
            if not scheme.input_activations.dynamic:
                scale, zero_point = calculate_qparams(*inputs[layer][0].aminmax(), scheme.input_activations)
                layer.input_scale.copy_(scale)
                layer.input_zero_point.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)


def assert_agrees_with_their_loader(ours, folder):
    """As a whole, and then layer by layer on the same inputs, where a wrong detail shows."""
    from compressed_tensors.quantization.lifecycle import forward

    theirs, seen = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}
    assert distance(logits(ours), logits(theirs)) < 0.05

    measure = forward.compute_dynamic_scales_and_zp

    def measure_as_vllm_does(value, args, **rest):
        """compressed-tensors divides an int8 token's peak by 127.5, where vLLM and we divide by 127."""
        scale, zero_point = measure(value, args, **rest)
        return value.abs().amax(-1, keepdim=True) / 127 if args.type == "int" and args.symmetric else scale, zero_point

    for name, layer in ours.named_modules():
        if isinstance(layer, Linear):
            other = theirs.get_submodule(name)
            other.register_forward_hook(lambda _, x, y, layer=layer: seen.update({layer: distance(layer(x[0]), y)}))
    with mock.patch.object(forward, "compute_dynamic_scales_and_zp", measure_as_vllm_does):
        logits(theirs)
    assert max(seen.values()) < 2e-3  # another way to quantize the inputs moves some layer by 6e-3 or more


@pytest.mark.parametrize("name", GROUPS)
def test_reads_and_writes_compressed_tensors(smollm, tmp_path, name):
    # compressed-tensors cannot cut SmolLM2's 576 columns into groups of 128, but it can its 1536.
    targets = ["re:.*down_proj"] if name == "fp8_block" else []
    write_with_compressed_tensors(smollm, tmp_path / "theirs", [group(name, *targets)])
    model = bimetal.from_pretrained(tmp_path / "theirs")
    assert sum(isinstance(layer, Linear) for layer in model.modules()) == (2 if targets else 14)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert name != "int8" or model.get_submodule(Q_PROJ).weight.min() == -128
    assert_agrees_with_their_loader(model, tmp_path / "theirs")

    bimetal.save_pretrained(model, tmp_path / "ours")
    assert_agrees_with_their_loader(model, tmp_path / "ours")
    assert_same_bits(logits(bimetal.from_pretrained(tmp_path / "ours")), logits(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_targets_ignore_shards_and_16_bit_scales(tmp_path, dtype):
    groups = [group("int8"), group("fp8", "re:.*mlp"), group("int8 static", "model.layers.1.mlp.up_proj")]
    original, ignore = tiny_llama(attention_bias=True).to(dtype), ["lm_head", r"re:.*\.[kv]_proj$", "re:q_proj"]
    write_with_compressed_tensors(original, tmp_path, groups, ignore, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = bimetal.from_pretrained(tmp_path)
    kinds = [each.weight.dtype for name, each in model.model.layers[1].named_modules() if name.endswith("proj")]
    assert kinds == [torch.int8, dtype, dtype, torch.int8, FP8, torch.int8, FP8]
    assert (model.dtype, model.get_submodule(Q_PROJ).weight_scale.dtype) == (dtype, torch.float32)
    model = bimetal.from_pretrained(tmp_path, dtype=torch.float32)
    assert_agrees_with_their_loader(model, tmp_path)
    bimetal.save_pretrained(model, tmp_path / "ours")
    assert_agrees_with_their_loader(model, tmp_path / "ours")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def write_fp8(model, folder, weights, scale_name, input_scale_name):
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("proj.weight")]:
        tensors[f"{name}.weight"], scale = simulate_quantize(tensors[f"{name}.weight"], FP8, weights)
        tensors[f"{name}.{scale_name}"] = scale[0] if weights == "tensor" else scale
        if input_scale_name:
            tensors[f"{name}.{input_scale_name}"] = torch.tensor(0.125)
    save_file(tensors, folder / "model.safetensors")
    config = {"quant_method": "fp8", "activation_scheme": "static" if input_scale_name else "dynamic"}
    config |= {"weight_block_size": [128, 128]} if weights == "block" else {"ignored_layers": ["lm_head"]}
    edit_config(folder, lambda whole: whole.update(quantization_config=config))


@pytest.mark.parametrize(
    ("weights", "inputs", "scale_name", "input_scale_name"),
    [
        ("tensor", "token", "weight_scale", None),
        ("tensor", "tensor", "weight_scale", "input_scale"),
        ("tensor", "tensor", "weight_scale_inv", "activation_scale"),
        ("block", "group", "weight_scale_inv", None),
    ],
)
def test_reads_fp8(smollm, tmp_path, weights, inputs, scale_name, input_scale_name):
    write_fp8(smollm, tmp_path, weights, scale_name, input_scale_name)
    simulated = simulate_(copy.deepcopy(smollm), FP8, weights, inputs, input_scale_name and torch.tensor(0.125))
    assert distance(logits(bimetal.from_pretrained(tmp_path, fuse=False)), logits(simulated)) < 2e-3


def test_fp8_blocks_mean_what_they_do_to_transformers(tmp_path):
    write_fp8(tiny_llama(), tmp_path, "block", "weight_scale_inv", None)
    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantizing)
    assert distance(logits(bimetal.from_pretrained(tmp_path)), logits(theirs)) < 0.05


def test_quantizes_a_hub_model_as_it_reads_it(smollm):
    model = bimetal.from_pretrained(MODEL, scheme="int8")
    assert (model.dtype, model.training, model.generation_config.eos_token_id) == (torch.bfloat16, False, 2)
    expected = bimetal.quantize_(copy.deepcopy(smollm).bfloat16()).model.layers.state_dict()
    for name, tensor in model.model.layers[:2].state_dict().items():
        assert_same_bits(tensor, expected[name])
    assert_same_bits(model.model.rotary_emb.inv_freq, smollm.model.rotary_emb.inv_freq)


def test_round_trip_on_a_device(backend, dtype, tmp_path):
    model = tiny_llama(num_hidden_layers=1, intermediate_size=128, tie_word_embeddings=True).to(backend.device)
    bimetal.save_pretrained(bimetal.quantize_(model, Scheme(dtype)), tmp_path)
    loaded = bimetal.from_pretrained(tmp_path, device=backend.device)
    assert {tensor.device for tensor in (*loaded.parameters(), *loaded.buffers())} == {backend.device}
    assert loaded.get_submodule(Q_PROJ).weight.dtype == dtype
    with torch.no_grad():
        assert_same_bits(*(each(IDS[:, :2].to(backend.device)).logits for each in (loaded, bimetal.fuse_(model))))


def test_no_float_weight_is_ever_made(tmp_path, monkeypatch):
    bimetal.save_pretrained(bimetal.quantize_(tiny_llama()), tmp_path)
    devices, reset = set(), torch.nn.Linear.reset_parameters
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", lambda self: devices.add(self.weight.device.type))
    bimetal.from_pretrained(tmp_path)
    assert devices == {"meta"}
    monkeypatch.setattr(torch.nn.Linear, "reset_parameters", reset)
    assert not torch.nn.Linear(2, 2).weight.is_meta


@pytest.mark.parametrize("kind", ["gpt_neox", "opt", "qwen3", "gemma2", "phi3"])
def test_other_architectures(tmp_path, kind):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, num_hidden_layers=1, pad_token_id=0, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    head = model.get_output_embeddings()
    expected = logits(bimetal.quantize_(model, filter=lambda _, layer: layer is not head))
    assert_same_bits(logits(bimetal.from_pretrained(tmp_path, scheme="int8", fuse=False)), expected)
    bimetal.save_pretrained(model, tmp_path)
    assert_same_bits(logits(bimetal.from_pretrained(tmp_path, fuse=False)), expected)


def test_experts_that_stay_in_floats_survive_saving(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes))
    bimetal.save_pretrained(bimetal.quantize_(model.eval(), experts=False), tmp_path)
    assert_same_bits(logits(bimetal.from_pretrained(tmp_path)), logits(bimetal.fuse_(model)))
    assert_agrees_with_their_loader(model, tmp_path)


def test_saving_replaces_the_old_model_and_unties_a_quantized_head(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    bimetal.save_pretrained(bimetal.quantize_(model, filter=lambda *_: True), tmp_path, max_shard_size="200KB")
    assert not (tmp_path / "model.safetensors").exists()
    loaded = bimetal.from_pretrained(tmp_path)
    assert_same_bits(logits(loaded), logits(bimetal.fuse_(model)))
    assert_agrees_with_their_loader(loaded, tmp_path)
    bimetal.save_pretrained(loaded, tmp_path)
    assert {file.name for file in tmp_path.glob("[!.]*")} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


def test_saving_checks_before_it_writes(tmp_path):
    for model, message in [
        (torch.nn.Sequential(Linear(2, 2)), "it must be a transformers model"),
        (tiny_llama(), "model has no bimetal.nn.Linear"),
        (bimetal.quantize_(tiny_llama()).to("meta"), "is on the meta device"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            bimetal.save_pretrained(model, tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def saved(tmp_path):
    bimetal.save_pretrained(bimetal.quantize_(tiny_llama(num_hidden_layers=1)), tmp_path)
    return tmp_path


QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}


def quark(**changes):
    return {"quant_method": "quark", "global_quant_config": {"weight": QUARK_FP8, "input_tensors": QUARK_FP8} | changes}


def with_group(**changes):
    return {"config_groups": {"group_0": group("int8") | changes}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method is 'gptq'"),
        (
            with_group(weights={"num_bits": 4}, input_activations=None) | {"format": "pack-quantized"},
            "4-bit int weights",
        ),
        (with_group(input_activations=None), "weight-only"),
        (with_group(input_activations=FLOAT8), "int8 weights with float8_e4m3fn activations"),
        (with_group(weights=FLOAT8 | {"group_size": 32}), "weights in groups of 32"),
        (with_group(weights=INT8 | {"symmetric": False}), "asymmetric weights"),
        (with_group(weights=FLOAT8 | {"strategy": "block", "block_structure": [64, 64]}), r"is \[64, 64\]"),
        (with_group(output_activations=INT8), "quantized outputs"),
        (with_group(targets=["re:("]), "it must be a regular expression"),
        (with_group(targets="Linear"), "it must be a list of strings"),
        ({"config_groups": {"W4A16": ["Linear"]}}, "the scheme W4A16"),
        ({"config_groups": None}, "config_groups is NoneType"),
        ({"format": "dense"}, "format is 'dense'"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, r"sparse weights \(sparse-24-bitmask\)"),
        ({"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}}, "rotated weights"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo is 'NVFP4'"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": "x"}, "activation_scale_ub is 'x'"),
        (quark(weight={"dtype": "fp4"}), "weight in fp4"),
        (quark(input_tensors=None), "input_tensors in floats"),
        (quark(input_tensors=QUARK_FP8 | {"qscheme": "per_channel"}), "a scale per static channel"),
        (quark(weight=QUARK_FP8 | {"qscheme": "per_channel", "ch_axis": 1}), "weight with a scale per channel"),
        (quark(bias=QUARK_FP8), "quantized biases"),
        (quark() | {"export": {"weight_format": "fake_quantized"}}, "weight_format is 'fake_quantized'"),
        (quark() | {"algo_config": [{"name": "rotation", "r4": True}]}, "rotated weights"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, r"weight_block_size is \[1, 32\]"),
        ({"quant_method": "fp8", "activation_scheme": "none"}, "activation_scheme is 'none'"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, changes, message):
    config = {"quant_method": "compressed-tensors", **with_group(), **changes}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    with pytest.raises(ValueError, match=rf"config\.json: .*{message}"):
        bimetal.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (with_group(targets=["Linear", "Embedding"]), r"a quantized Embedding \(model.embed_tokens\)"),
        (with_group(targets=["nothing"]), "no torch.nn.Linear of LlamaForCausalLM"),
        ({"ignore": ["lm_head", Q_PROJ]}, "q_proj.weight is int8; by the config it must be float32"),
        ({"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, "q_proj.weight is int8; by the config it must be float8"),
    ],
)
def test_a_config_must_fit_its_tensors(saved, changes, message):
    edit_config(saved, lambda config: config["quantization_config"].update(changes))
    with pytest.raises(ValueError, match=message):
        bimetal.from_pretrained(saved)


def edit_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{Q_PROJ}.weight_scale", None, "q_proj.weight_scale is missing"),
        ("model.norm.weight", None, "model.norm.weight is missing"),
        ("lm_head.weight", None, "lm_head.weight is missing"),
        (f"{Q_PROJ}.weight_scale", torch.ones(1), r"has shape \[1\]; it must be \[128, 1\]"),
        (f"{Q_PROJ}.weight_scale", torch.full((128, 1), torch.nan), "it must be finite"),
        (f"{Q_PROJ}.weight_zero_point", torch.ones(128, 1).char(), "that layer has no weight_zero_point"),
        (f"{Q_PROJ}.bias", torch.ones(128), "that layer has no bias"),
        (f"{Q_PROJ}.weight_scale", torch.ones(128, 1).int(), "weight_scale is int32; it must hold floats"),
        (f"{Q_PROJ}.pre_quant_scale", torch.ones(128), "that layer has no pre_quant_scale"),
        (f"{Q_PROJ}.input_scale", torch.ones(1), "that layer has no input_scale"),
        ("lm_head.weight_scale", torch.ones(1), "that layer has no weight_scale"),
        ("model.norm.weight", torch.ones(2), r"model.norm.weight has shape \[2\]; it must be \[128\]"),
        ("model.embed_tokens.weight", torch.ones(WORDS, 128).char(), "embed_tokens.weight is int8"),
    ],
)
def test_wrong_tensors_are_named(saved, name, tensor, message):
    edit_tensors(saved, {name: tensor})
    with pytest.raises(ValueError, match=f"{saved}: .*{message}"):
        bimetal.from_pretrained(saved)


def test_what_older_writers_and_editors_add_is_accepted(saved):
    expected = logits(bimetal.from_pretrained(saved))
    edit_tensors(saved, {f"{Q_PROJ}.weight_zero_point": torch.zeros(128, 1).char(), "other.weight": torch.ones(1)})
    older = {"config_groups": {"W8A8": ["Linear"]}, "sparsity_config": {"format": "dense"}, "transform_config": {}}
    edit_config(saved, lambda config: config.update(compression_config=config.pop("quantization_config") | older))
    (saved / "config.json").write_text((saved / "config.json").read_text(), encoding="utf-8-sig")
    with pytest.warns(UserWarning, match="no place for 1 stored tensors, such as other.weight"):
        assert_same_bits(logits(bimetal.from_pretrained(saved)), expected)


def index_naming(shard):
    return {"model.safetensors": None, "model.safetensors.index.json": json.dumps({"weight_map": {"x": shard}})}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": "{"}, "config.json is not valid JSON"),
        ({"config.json": "[" * 10**6}, "config.json is not valid JSON"),
        ({"config.json": "[]"}, "config.json holds list"),
        ({"config.json": "{}" + " " * 2**24}, "config.json is too large"),
        ({"config.json": "{}"}, "config.json: it has no quantization_config; pass scheme="),
        ({"config.json": '{"quantization_config": {"quant_method": "fp8"}}'}, "config.json: model_type is None"),
        ({"model.safetensors": "version https://git-lfs"}, "model.safetensors is not a whole safetensors file"),
        ({"model.safetensors": None}, "only safetensors files are read"),
        (index_naming("gone.safetensors"), "has no gone.safetensors"),
        (index_naming("../model.safetensors"), "it must be a file in the same folder"),
        (index_naming("/model.safetensors"), "it must be a file in the same folder"),
    ],
)
def test_wrong_files_are_named(saved, files, message):
    for name, text in files.items():
        (saved / name).unlink() if text is None else (saved / name).write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        bimetal.from_pretrained(saved)


def test_wrong_arguments_are_named(saved):
    with pytest.raises(ValueError, match="already quantized; scheme must be None"):
        bimetal.from_pretrained(saved, scheme="fp8")
    with pytest.raises(TypeError, match="dtype is int8"):
        bimetal.from_pretrained(saved, dtype=torch.int8)
    for path in (Path("nowhere"), "./nowhere", saved / "config.json"):
        with pytest.raises(FileNotFoundError, match="it must be a folder"):
            bimetal.from_pretrained(path)
