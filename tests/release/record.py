"""Records a release: `python -m tests.release.record FOLDER`, with that release installed."""

import json
import pickle
import shutil
import sys
from pathlib import Path

import torch
import transformers

import bimetal
from bimetal.cli import main
from bimetal.nn import SCHEMES, Linear, Scheme
from tests.release import interface

LAYERS = SCHEMES | {
    "asymmetric": Scheme(torch.int8, asymmetric=True),
    "static": Scheme(torch.float8_e4m3fn, "tensor", "static"),
    "static_asymmetric": Scheme(torch.int8, "channel", "static", True),
}
SIZES = 160, 16


def layer_of(scheme):
    layer = Linear(*SIZES, scheme=scheme)
    for name, tensor in layer.state_dict().items():
        tensor.copy_((torch.rand(tensor.shape) + 0.5) / 32 if "scale" in name else 20 * torch.randn(tensor.shape))
    return layer


def record(folder):
    torch.manual_seed(0)
    folder.mkdir()
    described = {"names": interface.names(), "schemas": interface.schemas(), "flags": interface.flags()}
    lines = (",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) for part in described.values())
    (folder / "interface.json").write_text(
        '{{"names": {{\n{}\n}}, "schemas": {{\n{}\n}}, "flags": {{\n{}\n}}}}\n'.format(*lines)
    )

    layers, x = (
        torch.nn.ModuleDict({name: layer_of(scheme) for name, scheme in LAYERS.items()}),
        torch.randn(3, SIZES[0]),
    )
    torch.save(layers.state_dict(), folder / "state.pt")
    torch.save(layers, folder / "layers.pt")
    (folder / "layers.pickle").write_bytes(pickle.dumps(layers))
    results = {name: layer(x) for name, layer in layers.items()}

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = bimetal.quantize_(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)))
    bimetal.save_pretrained(model, folder / "model")
    torch.save({"x": x, "results": results, "model": model.state_dict()}, folder / "expected.pt")

    for name in ("sm_90a.yaml", "gfx942.yaml", "aiter.yaml"):
        shutil.copy(Path(bimetal.__file__).with_name("configs") / name, folder)
    main(["build", "--arch", "gfx1100", "--dtype", "fp8", "--out", str(folder / "bundle")])
    shutil.rmtree(folder / "bundle/gfx1100")  # a later release has other source, and so reads no object


if __name__ == "__main__":
    record(Path(sys.argv[1]))
