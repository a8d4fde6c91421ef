"""fuse_ on transformers' own models."""

import copy

import pytest
import torch
import transformers

import bimetal

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": 99, "pad_token_id": 0}
# For each layer: norms that quantize, joint GEMMs and gated GEMMs.
FAMILIES = {
    "llama": (2, 1, 1),
    "mistral": (2, 1, 1),
    "qwen2": (2, 1, 1),
    "qwen3": (2, 1, 1),
    "gemma": (2, 1, 1),
    "gemma2": (2, 1, 1),
    "gemma3_text": (2, 1, 1),
    "granite": (2, 1, 1),
    "smollm3": (2, 1, 1),
    "phi3": (2, 0, 1),
    "glm4": (2, 1, 1),
    "olmo2": (0, 1, 1),  # its norms come after its blocks
    "cohere": (0, 1, 1),  # and these are not RMS norms
    "stablelm": (0, 1, 1),
    "starcoder2": (0, 1, 0),
    "arcee": (2, 1, 0),
    "mixtral": (1, 1, 0),  # the router takes the second norm's result too
    "opt": (0, 1, 0),
}


def tiny(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases start as constants
            parameter += torch.randn_like(parameter) / 4
    return model


def distance(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases know no other name
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
def test_a_family_agrees_with_its_unfused_self(family, scheme):
    """They differ by far less than either does from the float model."""
    exact, ids = tiny(family), torch.randint(1, 99, (2, 9))
    plain = bimetal.quantize_(copy.deepcopy(exact), scheme)
    fused = bimetal.fuse_(copy.deepcopy(plain))
    lines = [line for line in bimetal.fusions(fused) if "layers.0" in line]
    counts = [sum(words in line for line in lines) for words in ("norm quantizes", "one GEMM", "one gated GEMM")]
    assert tuple(counts) == FAMILIES[family], lines

    def logits(model):
        first = model(ids[:, :8], use_cache=True)
        return torch.cat([first.logits, model(ids[:, 8:], past_key_values=first.past_key_values).logits], 1)

    assert distance(logits(fused), logits(plain)) < 0.7 * distance(logits(plain), logits(exact))


def test_hidden_states_and_attentions_are_still_recorded():
    plain, ids = bimetal.quantize_(tiny("llama")), torch.randint(1, 99, (1, 9))
    plain.set_attn_implementation("eager")
    fused = bimetal.fuse_(copy.deepcopy(plain))
    actual, expected = (model(ids, output_hidden_states=True, output_attentions=True) for model in (fused, plain))
    for name in ("hidden_states", "attentions"):
        assert distance(torch.stack(actual[name]), torch.stack(expected[name])) < 0.03
    assert len(bimetal.fusions(fused)) == 8


def test_loading_fuses_and_saving_does_not_show_it(tmp_path):
    plain = bimetal.quantize_(tiny("qwen2"), "fp8")
    bimetal.save_pretrained(plain, tmp_path / "plain")
    fused = bimetal.from_pretrained(tmp_path / "plain", fast_accum=True)
    assert len(bimetal.fusions(fused)) == 8
    assert fused.model.layers[0].mlp.up_proj.fast_accum
    assert bimetal.fusions(bimetal.from_pretrained(tmp_path / "plain", fuse=False)) == []
    bimetal.save_pretrained(fused, tmp_path / "fused")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "fused")}) == 1
    with pytest.raises(TypeError, match="fuse is 'no'"):
        bimetal.from_pretrained(tmp_path / "plain", fuse="no")


def test_a_whole_model_compiles_as_one_graph():
    fused, ids, graphs = bimetal.fuse_(bimetal.quantize_(tiny("llama"))), torch.randint(1, 99, (1, 9)), []
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled(ids, use_cache=False).logits, fused(ids, use_cache=False).logits)
    assert [graph.code.count("bimetal.rms_norm_quantize") for graph in graphs] == [4]
