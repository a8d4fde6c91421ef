"""Other writers' checkpoints, dense and MoE, written here as their source does, and read both ways."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bimetal
from bimetal.nn import Scheme
from tests.checkpoints.test_checkpoints import FLOAT8, QUARK_FP8, edit_config, group, quark
from tests.emulated_gpu import emulated_gpu
from tests.integrations.architectures import distance, output, tiny
from tests.simulation import _spread, simulate_quantize
from tests.support import FP8, assert_same_bits

STATIC = Scheme(FP8, "tensor", "static")
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group("fp8")}, "ignore": []}
QUARK_INT8 = {"dtype": "int8", "qscheme": "per_channel", "ch_axis": 0, "symmetric": True}
INPUT_SCALE = 2.0**-6


def usual(scale):
    return {"weight_scale": scale}


def static(scale):
    return {"weight_scale": scale.reshape(()), "input_scale": torch.tensor(INPUT_SCALE)}


def as_exponents(dtype):
    return lambda scale: {"weight_scale_inv": scale.to(torch.float8_e8m0fnu).view(dtype)}


# Each with its config, the scheme that it describes, and what is stored beside a weight.
WRITERS = {
    "compressed-tensors": (
        COMPRESSED | {"kv_cache_scheme": FLOAT8, "ignore": ["an.older.name"]},
        Scheme(FP8),
        usual,
    ),
    "DeepSeek": (BLOCKS, bimetal.nn.SCHEMES["fp8_block"], lambda scale: {"weight_scale_inv": scale}),
    "e8m0": (BLOCKS | {"scale_fmt": "ue8m0"}, bimetal.nn.SCHEMES["fp8_block"], as_exponents(torch.float8_e8m0fnu)),
    "e8m0 bytes": (BLOCKS | {"scale_fmt": "ue8m0"}, bimetal.nn.SCHEMES["fp8_block"], as_exponents(torch.uint8)),
    "AutoFP8": ({"quant_method": "fp8", "activation_scheme": "static"}, STATIC, static),
    "fbgemm": ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, Scheme(FP8), usual),
    "ModelOpt": (
        {"quant_method": "modelopt", "quant_algo": "FP8"},
        STATIC,
        lambda scale: static(scale) | {"k_scale": torch.ones(())},
    ),
    "ModelOpt's own file": (None, STATIC, static),
    "ModelOpt per token": (
        {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        Scheme(FP8),
        lambda scale: usual(scale.flatten()),
    ),
    "ModelOpt blocks": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
        bimetal.nn.SCHEMES["fp8_block"],
        lambda scale: usual(scale[:, None, :, None]),
    ),
    "Quark": (
        quark() | {"layer_quant_config": {"*k_proj": quark(output_tensors=QUARK_FP8)["global_quant_config"]}},
        STATIC,
        lambda scale: static(scale) | {"output_scale": torch.ones(())},
    ),
    "Quark int8": (
        quark(weight=QUARK_INT8, input_tensors=QUARK_INT8 | {"ch_axis": 1, "is_dynamic": True}),
        Scheme(torch.int8),
        lambda scale: usual(scale.flatten()) | {"weight_zero_point": torch.zeros(len(scale), dtype=torch.int8)},
    ),
}


def write(folder, model, config, scheme, beside, chosen=r"(proj|w[123]|qkv)\.weight"):
    """Returns transformers' own model of the dequantized weights. Scales are powers of two, so those are exact."""
    model.save_pretrained(folder)
    floats = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors, granularity = dict(floats), scheme.weight_format.granularity
    for index, name in enumerate(name for name in floats if re.search(chosen, name)):
        scale = simulate_quantize(floats[name], scheme.dtype, granularity)[1].log2().ceil().exp2() * 2 ** (index % 2)
        tensors[name] = simulate_quantize(floats[name], scheme.dtype, granularity, scale)[0]
        floats[name] = tensors[name].float() * _spread(scale, floats[name], granularity)
        tensors |= {name.removesuffix("weight") + part: each.contiguous() for part, each in beside(scale).items()}
    save_file(floats, folder / "model.safetensors")
    oracle = type(model).from_pretrained(folder, disable_mmap=True).requires_grad_(False)
    save_file(tensors, folder / "model.safetensors")
    if config:
        edit_config(folder, lambda whole: whole.update(quantization_config=config))
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    return oracle


def both_ways(folder, kind=transformers.AutoModelForCausalLM, **options):
    yield bimetal.from_pretrained(folder, **options)
    yield kind.from_pretrained(folder, quantization_config=bimetal.BimetalConfig(**options))


def assert_holds_the_weights_of(model, oracle, count):
    state, wanted = model.state_dict(), oracle.state_dict()
    names = [name for name, tensor in state.items() if tensor.itemsize == 1]
    assert len(names) == count
    for name in names:
        q, scale = state[name], state[f"{name}_scale"]
        if model.get_submodule(name.rpartition(".")[0]).scheme.weights == "block":
            scale = scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
        assert torch.equal(q.float() * scale, wanted[name]), name


@pytest.mark.parametrize("writer", WRITERS)
def test_a_mixture_of_experts(tmp_path, writer):
    scheme = WRITERS[writer][1]
    oracle = write(tmp_path, tiny("mixtral", intermediate_size=256), *WRITERS[writer])
    for model in both_ways(tmp_path):
        assert_holds_the_weights_of(model, oracle, 12)
        layer = model.model.layers[1]
        assert (layer.self_attn.o_proj.scheme, layer.mlp.experts.scheme.inputs) == (scheme, scheme.inputs)
        assert distance(output(model), output(oracle)) < 0.05
    model.save_pretrained(tmp_path / "ours")
    assert_same_bits(output(bimetal.from_pretrained(tmp_path / "ours", fuse=writer != "fbgemm")), output(model))


@pytest.mark.parametrize("writer", ["DeepSeek", "ModelOpt"])
def test_fp8_becomes_int8_where_a_chip_has_no_fp8(tmp_path, writer):
    oracle = write(tmp_path, tiny("qwen3_moe"), *WRITERS[writer])
    with emulated_gpu("gfx1100"):
        with pytest.raises(ValueError, match="has no FP8 matrix units; use int8"):
            bimetal.from_pretrained(tmp_path)
        state = bimetal.from_pretrained(tmp_path, scheme="int8").state_dict()
    for name, expected in oracle.state_dict().items():
        if "proj" in name:
            assert_same_bits(state[name], simulate_quantize(expected, torch.int8, "token")[0])


def test_experts_share_their_largest_input_scale(tmp_path):
    scales = iter(torch.rand(99, generator=torch.Generator().manual_seed(0)))
    write(
        tmp_path,
        tiny("mixtral"),
        *WRITERS["AutoFP8"][:2],
        lambda scale: static(scale) | {"input_scale": next(scales).clone()},
    )
    stored, experts = (
        load_file(tmp_path / "model.safetensors"),
        bimetal.from_pretrained(tmp_path).model.layers[0].mlp.experts,
    )
    for held, pattern in ((experts.gate_up_proj_input_scale, "w[13]"), (experts.down_proj_input_scale, "w2")):
        assert held == max(each for name, each in stored.items() if re.search(rf"layers\.0.*{pattern}\.input", name))


def test_fbgemms_bound_saturates_inputs(tmp_path):
    write(tmp_path, tiny("llama"), {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}, Scheme(FP8), usual)
    layer, x = bimetal.from_pretrained(tmp_path).model.layers[0].mlp.up_proj, 3 * torch.randn(4, 128)
    scale = x.abs().amax(-1, True).clamp(max=2) / 448
    expected = (simulate_quantize(x, FP8, "token", scale)[0].double() * scale) @ (
        layer.weight.double() * layer.weight_scale
    ).T
    assert distance(layer(x), expected) < 1e-6


@pytest.mark.parametrize("writer", ["compressed-tensors", "AutoFP8", "DeepSeek"])
def test_a_weight_that_transformers_splits(tmp_path, writer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.NomicBertModel(transformers.NomicBertConfig(vocab_size=128, **sizes)).eval()
    oracle = write(
        tmp_path,
        model,
        *WRITERS[writer][:2],
        lambda scale: {part: each.reshape(each.shape or 1) for part, each in WRITERS[writer][2](scale).items()},
        chosen=r"qkv\.weight",
    )
    for model in both_ways(tmp_path, transformers.AutoModel):
        assert_holds_the_weights_of(model, oracle, 3)


@pytest.mark.parametrize(
    ("name", "config", "suffix", "shape"),
    [
        ("llama4_text", WRITERS["fbgemm"][0], "_scale", (4, 1, -1)),
        ("gpt_oss", WRITERS["ModelOpt per token"][0], "_weight_scale", (4, -1)),
    ],
)
def test_experts_that_are_stored_stacked_and_transposed(tmp_path, name, config, suffix, shape):
    original = tiny(name)
    original.save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    for key in [key for key in tensors if re.search(r"experts\.\w+proj$", key)]:
        q, scale = simulate_quantize(tensors[key].mT, FP8, "token")
        tensors |= {key: q.mT.contiguous(), key + suffix: scale.reshape(shape)}
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, lambda whole: whole.update(quantization_config=config))
    expected = bimetal.quantize_(original, "fp8", lambda *_: False, experts=True).state_dict()
    for model in both_ways(tmp_path):
        for key, tensor in model.state_dict().items():
            assert_same_bits(tensor, expected[key])


def test_what_no_layer_can_run_is_refused_by_name(tmp_path):
    for name, changes, message in [
        ("nemotron_h", {"layers_block_type": ["moe", "moe"]}, r"a quantized NemotronHExperts \(.*experts\.0\."),
        ("mixtral", {"intermediate_size": 192}, "experts: intermediate_size is 192"),
    ]:
        write(tmp_path, tiny(name, **changes), *WRITERS["DeepSeek"])
        with pytest.raises(ValueError, match=message):
            bimetal.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        (r"3\.w2", "1 of the 4 tensors .*w2.weight are missing"),
        (r"1\.w1", "1 of the 4 tensors .*w1.weight are missing, for model.layers.0"),
        ("w2", "the tensor model.layers.0.mlp.experts.down_proj is missing"),
        (r"2\.w3\.weight_", "2.w3.weight_scale is missing"),
    ],
)
def test_a_missing_expert_is_an_error(tmp_path, lost, message):
    write(tmp_path, tiny("mixtral"), *WRITERS["DeepSeek"])
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: each.clone() for name, each in tensors.items() if not re.search(lost, name)},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(ValueError, match=message):
        bimetal.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=bimetal.BimetalConfig())
