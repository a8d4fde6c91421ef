"""`bimetal demo`: a real model's linear layers in 8 bits, on the best device here."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import bimetal
from bimetal.backends.gpu import Gpu
from bimetal.backends.selector import best_device, find_gpu
from bimetal.cli.options import positive
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.selection import select_tile
from bimetal.tools.demo import model as demo_model
from bimetal.tools.demo.layers import Layer, generated_layers, read_layers, write_layers
from bimetal.tools.demo.text import PROMPT, read_text, show_model
from bimetal.tools.output import progress, say, table
from bimetal.tools.timing.contest import LAUNCHES, ROUNDS
from bimetal.tools.timing.rig import Rig

_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_MOST_FROM_CPU = 1e-2  # FP8 sums differ by device; anything more is a fault


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layers", type=Path, metavar="FILE", help="take the layers from this safetensors file")
    add("--max-layers", type=positive, default=8, metavar="COUNT", help="how many of the file's (default: 8)")
    add("--save-layers", type=Path, metavar="FILE", help="write the layers and their activations, for --layers")
    add("--text", type=Path, metavar="FILE", help="measure perplexity on this text (default: the Gettysburg Address)")
    add("--prompt", default=PROMPT, help="the text that the model continues")
    add("--new-tokens", type=positive, metavar="COUNT", help="how far (default: 32 on a GPU, 8 on the CPU)")


@dataclass(frozen=True)
class Outcome:
    layer: Layer
    mode: str
    tile: str
    error: float  # relative, against the layer in bf16
    from_cpu: float  # relative, against the CPU backend
    us: float
    bf16_us: float


def find_layers(arguments: argparse.Namespace) -> tuple[list[Layer], str, tuple[Any, Any] | None]:
    """Also says what they are, and gives the model and tokenizer if they came from one."""
    if arguments.layers:
        layers = read_layers(arguments.layers, arguments.max_layers)
        real = sum(layer.has_real_input for layer in layers)
        origin = f"{len(layers)} from {arguments.layers}: {real} on its activations, {len(layers) - real} on random"
        return layers, origin, None
    try:
        model, tokenizer = demo_model.load_model()
    except demo_model.ModelUnavailable as reason:
        return generated_layers(), f"generated data, because {reason}", None
    layers = demo_model.record_layers(model, tokenizer(demo_model.PROMPT, return_tensors="pt").input_ids)
    return layers, f"the middle block of {demo_model.MODEL}, on its activations for a prompt", (model, tokenizer)


def _microseconds(call: Callable[[], Tensor], gpu: Gpu | None) -> float:
    call()
    if gpu is None:
        return 1e6 * min(timeit.repeat(call, number=1, repeat=3))

    def launch_all() -> None:
        for _ in range(LAUNCHES):
            call()

    replay = Rig(gpu.device, gpu.name, gpu.target).capture(launch_all)
    return statistics.median(replay() for _ in range(ROUNDS)) / LAUNCHES


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.cpu().float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def _tile_name(layer: Layer, mode: str, gpu: Gpu | None) -> str:
    if gpu is None:
        return "none"
    tile = select_tile(Shape(len(layer.input), *layer.weight.shape), Variant.of_mode(mode), gpu.target).build.tile
    return f"{tile.loop} {tile.m}x{tile.n}x{tile.k}" + f", split {tile.split_k}" * (tile.split_k > 1)


def run_layer(layer: Layer, mode: str, device: torch.device) -> Outcome:
    x, weight, gpu = layer.input.to(device), layer.weight.to(device), find_gpu(device)
    bias = None if layer.bias is None else layer.bias.to(device)

    q, scale = bimetal.quantize(weight, _DTYPES[mode])
    result = bimetal.linear(x, q, scale, bias)

    on_cpu = (
        bimetal.linear(layer.input, *bimetal.quantize(layer.weight, _DTYPES[mode]), bias=layer.bias) if gpu else result
    )
    return Outcome(
        layer,
        mode,
        _tile_name(layer, mode, gpu),
        error=_distance(result, functional.linear(x, weight, bias).cpu()),
        from_cpu=_distance(result, on_cpu),
        us=_microseconds(lambda: bimetal.linear(x, q, scale, bias), gpu),
        bf16_us=_microseconds(lambda: functional.linear(x, weight, bias), gpu),
    )


def _report(outcomes: list[Outcome], on_gpu: bool) -> str:
    header = ["layer", "M x N x K", "type", "tile", "error vs bf16", "us", "bf16 us", *["vs CPU backend"] * on_gpu]
    rows = (
        [
            each.layer.name,
            "x".join(map(str, (len(each.layer.input), *each.layer.weight.shape))),
            each.mode,
            each.tile,
            f"{each.error:.2%}",
            f"{each.us:.1f}",
            f"{each.bf16_us:.1f}",
            *[f"{each.from_cpu:.1e}" if each.from_cpu else "equal"] * on_gpu,
        ]
        for each in outcomes
    )
    return table(header, rows, text_columns=4)


def show_layers(layers: list[Layer], device: torch.device) -> bool:
    """Says whether every result was sound."""
    gpu = find_gpu(device)
    modes = ["int8"] if gpu and not gpu.target.fp8_types else list(_DTYPES)
    cases = [(layer, mode) for layer in layers for mode in modes]
    outcomes = [run_layer(layer, mode, device) for layer, mode in progress(cases, "layers")]
    say(f"\n{_report(outcomes, gpu is not None)}\n\nTimes are for `linear`, which includes quantizing the activations.")
    faults = [outcome for outcome in outcomes if not outcome.from_cpu < _MOST_FROM_CPU]
    for fault in faults:
        say(f"FAILED: {fault.layer.name} in {fault.mode} is not finite, or differs from the CPU backend's result")
    return not faults


def run(arguments: argparse.Namespace) -> int:
    if not arguments.prompt.strip():
        raise ValueError(f"--prompt is {arguments.prompt!r}; it must have some text")
    text, device = read_text(arguments.text), best_device()
    if gpu := find_gpu(device):
        say(f"backend: {gpu.target.vendor}, on {gpu.name} ({gpu.target.name})")
    else:
        say("backend: cpu, which has the kernels' numerics in plain torch, but not their tiles or speed")
    layers, origin, loaded = find_layers(arguments)
    say(f"layers:  {origin}")
    if arguments.save_layers:
        write_layers(arguments.save_layers, layers)
    is_sound = show_layers(layers, device)
    if loaded:
        is_sound &= show_model(*loaded, device, text, arguments.prompt, arguments.new_tokens or (32 if gpu else 8))
    return 0 if is_sound else 1
