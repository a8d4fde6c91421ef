"""`bimetal demo`: a real model's linear layers in 8 bits, on the best device here."""

import argparse
from pathlib import Path

from bimetal.backends.selector import best_device, find_gpu
from bimetal.cli.options import positive
from bimetal.tools.demo.layers import write_layers
from bimetal.tools.demo.model import find_layers
from bimetal.tools.demo.show import show_layers
from bimetal.tools.demo.text import PROMPT, read_text, show_model
from bimetal.tools.output import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layers", type=Path, metavar="FILE", help="take the layers from this safetensors file")
    add("--max-layers", type=positive, default=8, metavar="COUNT", help="how many of the file's (default: 8)")
    add("--save-layers", type=Path, metavar="FILE", help="write the layers and their activations, for --layers")
    add("--text", type=Path, metavar="FILE", help="measure perplexity on this text (default: the Gettysburg Address)")
    add("--prompt", default=PROMPT, help="the text that the model continues")
    add("--new-tokens", type=positive, metavar="COUNT", help="how far (default: 32 on a GPU, 8 on the CPU)")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.prompt.strip():
        raise ValueError(f"--prompt is {arguments.prompt!r}; it must have some text")
    text, device = read_text(arguments.text), best_device()
    if gpu := find_gpu(device):
        say(f"backend: {gpu.target.vendor}, on {gpu.name} ({gpu.target.name})")
    else:
        say("backend: cpu, which has the kernels' numerics in plain torch, but not their tiles or speed")
    layers, origin, loaded = find_layers(arguments.layers, arguments.max_layers)
    say(f"layers:  {origin}")
    if arguments.save_layers:
        write_layers(arguments.save_layers, layers)
    is_sound = show_layers(layers, device)
    if loaded:
        is_sound &= show_model(*loaded, device, text, arguments.prompt, arguments.new_tokens or (32 if gpu else 8))
    return 0 if is_sound else 1
