"""The released calls on another transformers: `python -m tests.integrations.oldest ITS_FOLDER EMPTY_FOLDER`."""

import copy
import sys
from pathlib import Path

import pytest
import torch

import bimetal
from tests.support import assert_same_bits

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 99}
IDS = torch.arange(12)[None]


def main(folder):
    import transformers

    experts = {"intermediate_size": 64, "num_key_value_heads": 2}
    for name, changes in {"llama": experts | {"tie_word_embeddings": True}, "mixtral": experts, "gpt2": {}}.items():
        config = transformers.AutoConfig.for_model(name, **SIZES, **changes)
        original = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        original.save_pretrained(folder / name)
        model = bimetal.fuse_(bimetal.quantize_(copy.deepcopy(original), "fp8"))
        expected = model(IDS).logits
        assert (expected - original(IDS).logits).norm() < 0.1 * expected.norm()
        assert_same_bits(bimetal.from_pretrained(folder / name, scheme="fp8")(IDS).logits, expected)
        bimetal.save_pretrained(model, folder / name)
        loaded = bimetal.from_pretrained(folder / name)
        assert_same_bits(loaded(IDS).logits, expected)
        loaded.save_pretrained(folder / name / "own")
        assert_same_bits(bimetal.from_pretrained(folder / name / "own")(IDS).logits, expected)

    release = Path(__file__).parents[1] / "release" / "0.1.0"
    state = bimetal.from_pretrained(release / "model").state_dict()
    for name, tensor in torch.load(release / "expected.pt")["model"].items():
        assert_same_bits(state[name], tensor)
    with pytest.raises(ImportError, match=r"BimetalConfig needs transformers 5\.17 or later"):
        bimetal.BimetalConfig("fp8")
    print(transformers.__version__)


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    main(Path(sys.argv[2]))
