"""A tiny model of every architecture, quantized, fused, saved and reloaded.

python -m tests.integrations.architectures [--schemes SCHEME ...] [NAME ...]
"""

import argparse
import collections
import copy
import inspect
import re
import sys
import tempfile
import traceback
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

import bimetal
from tests.simulation import SIMULATIONS, simulate_rounding_

ENCODERS = ["albert", "bert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet", "roberta", "t5"]
VISION = ["beit", "clip_vision_model", "convnext", "deit", "dinov2", "siglip_vision_model", "swin", "swinv2", "vit"]
CLASSES = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | {f"{kind}-base": MODEL_MAPPING_NAMES[kind] for kind in ENCODERS + VISION}

# Settings, by the patterns of their names. The first that matches decides.
SIZES = {
    r"num_kv_shared_layers|num_nextn_predict_layers|zero_expert_num": 0,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"(num_|n_)(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth": 2,
    r"(num|n)_(\w+_)?(key_value|kv)_heads|(num|n|index_num)_(attention_)?heads?|\w*coder_attention_heads": 4,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|d_embed|word_embed_proj_dim|lru_width": 128,
    r"attention_hidden_size|embedding_dim|(in|out)put_embedding_size|pooler_hidden_size": 128,
    r"hidden_size_global|\w*vocab\w*": 128,
    r"(\w+_)?intermediate_(size|dim)(_mlp)?|\w*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner|hidden_dim": 128,
    r"qk_head_dim|\w+_lora_rank": 64,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|image_size": 32,
    r"rotary_dim|(mamba_)?(chunk_size|d_state)|(ssm_)?state_size": 16,
    # Every token goes to every expert: where a router nearly ties, another choice is no fault.
    r"(moe_)?(num|n)_(local_|routed_)?experts|num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 4,
}
NEEDED = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|n_shared_experts"  # though None at first
HYBRID = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 256,
}
SPECIAL = {
    "bailing_hybrid": {"linear_num_heads": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"num_hidden_layers": 6, "layer_types": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 4},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0], "index_num_heads": 1},
    "laguna": {"num_attention_heads_per_layer": [4, 4]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "musicgen_decoder": {"num_codebooks": 2},
    "musicgen_melody_decoder": {"num_codebooks": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"]},
    "swin": {"depths": [2, 2], "num_heads": [2, 2], "embed_dim": 32, "window_size": 2, "out_features": None},
    "xmod": {"default_language": "en_XX"},
    "zamba": HYBRID | {"attention_head_dim": 64},
    "zamba2": HYBRID | {"attention_head_dim": 64, "mamba_headdim": 32, "hybrid_layer_ids": [1, 2]},
    "zaya": {"num_experts_per_tok": 1},
}
SPECIAL["swin"] |= {"_out_features": None, "_out_indices": None, "stage_names": ["stem", "stage1", "stage2"]}
SPECIAL["swinv2"] = SPECIAL["swin"]
MOST_PARAMETERS = 40e6
DO_NOT_RUN = {"gemma3n", "gemma4_assistant", "gemma4_unified_assistant"}  # without timm, or another model's cache


def shrunk(config):
    """Its settings, as keywords."""
    settings, layers = {}, getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PretrainedConfig):
            settings[key] = {"model_type": value.model_type} | shrunk(value)
        elif size is not None and ((type(value) is int and value > 0) or (value is None and re.fullmatch(NEEDED, key))):
            settings[key] = size
        elif isinstance(value, list) and len(value) == layers:  # a layer of each kind, if there are two
            settings[key] = (
                [size] * 2 if size else [value[0], next((each for each in value if each != value[0]), value[0])]
            )
        elif re.fullmatch(r"(pad|bos|eos)_token_id", key) and value is not None:
            settings[key] = 1
    return settings | SPECIAL.get(config.model_type, {})


def tiny(name, **changes):
    kind = getattr(transformers, CLASSES[name])
    config = kind.config_class(**shrunk(kind.config_class()) | changes)
    with torch.device("meta"):
        if (size := kind(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it has {size} parameters")
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):  # they start as zeros
            parameter += torch.randn_like(parameter) / 20
    return model


def output(model):
    generator, wanted = torch.Generator().manual_seed(0), inspect.signature(model.forward).parameters
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(2, 3, 32, 32, generator=generator)}
    else:
        inputs = {"input_ids": torch.randint(3, 99, (2, 12), generator=generator)}
        inputs |= {"decoder_input_ids": inputs["input_ids"]} if "decoder_input_ids" in wanted else {}
    torch.manual_seed(0)
    return model(**inputs, **{"use_cache": False} if "use_cache" in wanted else {})[0].double()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def check(model, scheme):
    """Each way to 8 bits may be twice as far from float as plain rounding is, which in some models is far."""
    kind, twin = type(model), copy.deepcopy(model)
    with tempfile.TemporaryDirectory() as floats, tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(floats)
        expected, rounded = output(copy.deepcopy(twin)), output(simulate_rounding_(twin, *SIMULATIONS[scheme]))
        model = bimetal.quantize_(model, scheme)
        results = {"quantized": output(copy.deepcopy(model)), "fused": output(copy.deepcopy(bimetal.fuse_(model)))}
        model.save_pretrained(saved)
        assert torch.equal(output(bimetal.from_pretrained(saved)), results["fused"]), "reloaded, it gives other results"
        results["loaded"] = output(kind.from_pretrained(floats, quantization_config=bimetal.BimetalConfig(scheme)))
    errors, allowed = {way: distance(each, expected) for way, each in results.items()}, 2 * distance(rounded, expected)
    report = ", ".join(f"{way} {error:.4f}" for way, error in errors.items()) + f"; allowed {allowed:.4f}"
    assert all(error <= allowed for error in errors.values()), report
    return report


def verdict(name, scheme):
    try:
        model = tiny(name)
        assert output(copy.deepcopy(model)).std() > 0
    except Exception as error:
        return "does not run in float", repr(error)
    try:
        return "agrees", check(model, scheme)
    except Exception as error:
        traceback.print_exc()
        return "FAILS", repr(error)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", default=CLASSES)
    parser.add_argument("--schemes", nargs="+", choices=SIMULATIONS, default=SIMULATIONS)
    arguments, counts = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for scheme in arguments.schemes:
        for name in arguments.names:
            result, detail = verdict(name, scheme)
            counts[scheme, result] += 1
            print(f"{scheme:10}{name:28}{result}: {detail[:200]}", flush=True)
    print(*(f"{scheme}: {count} {result}" for (scheme, result), count in sorted(counts.items())), sep="\n")
    return any(result == "FAILS" for _, result in counts)


if __name__ == "__main__":
    sys.exit(main())
