"""What loading adds to peak resident memory, on Linux: `python -m tests.integrations.peak_memory FOLDER`."""

import multiprocessing
import re
import sys
from pathlib import Path

import torch
import transformers

import bimetal

SIZES = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "vocab_size": 1024}
SHARD_MB = 16
WAYS = {
    "from_pretrained": lambda folder: bimetal.from_pretrained(folder, scheme="int8"),
    "BimetalConfig": lambda folder: transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=bimetal.BimetalConfig("int8")
    ),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def write(folder, layers):
    config = transformers.MixtralConfig(num_hidden_layers=layers, num_local_experts=4, **SIZES)
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(config).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder, max_shard_size=f"{SHARD_MB}MB")


def measure(way, folder):
    """Pages that are mapped from the files count too. The first load brings in the code."""
    WAYS[way](folder.with_name("warm"))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    size = sum(tensor.nbytes for tensor in WAYS[way](folder).state_dict().values()) / 1e6
    peak = megabytes("VmHWM") - before
    is_under = peak < size + 2 * SHARD_MB
    print(
        f"{way}: a peak of {peak:.0f} MB is {'under' if is_under else 'OVER'} {size:.0f} MB and two shards", flush=True
    )


def apart(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0


def main(folder, least_layers=1):
    torch.set_num_threads(1)
    bimetal.BimetalConfig()
    small = transformers.MixtralConfig(num_hidden_layers=1, **SIZES | {"hidden_size": 64, "intermediate_size": 64})
    transformers.MixtralForCausalLM(small).bfloat16().save_pretrained(folder / "warm")
    for layers in (int(least_layers), 12 * int(least_layers)):
        apart(write, folder / str(layers), layers)
        for way in WAYS:
            apart(measure, way, folder / str(layers))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
