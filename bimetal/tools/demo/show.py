"""The demo's table of layers: each one's tile, error and time."""

import functools
import itertools
import statistics
import timeit
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import bimetal
from bimetal.backends.gpu import Gpu
from bimetal.backends.selector import find_gpu
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.selection import select_tile
from bimetal.tools.demo.layers import Layer
from bimetal.tools.output import progress, say, table
from bimetal.tools.timing.contest import LAUNCHES, ROUNDS
from bimetal.tools.timing.rig import Rig

_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_MOST_FROM_CPU = 1e-2  # FP8 sums differ by device; anything more is a fault


def _microseconds(call: Callable[[], Tensor], gpu: Gpu | None) -> float:
    call()
    if gpu is None:
        return 1e6 * min(timeit.repeat(call, number=1, repeat=3))
    replay = Rig(gpu.device, gpu.name, gpu.target).capture(lambda: [call().shape for _ in range(LAUNCHES)])
    return statistics.median(replay() for _ in range(ROUNDS)) / LAUNCHES


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.cpu().float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def _tile_name(layer: Layer, mode: str, gpu: Gpu | None) -> str:
    if gpu is None:
        return "none"
    tile = select_tile(Shape(len(layer.input), *layer.weight.shape), Variant.of_mode(mode), gpu.target).build.tile
    return f"{tile.loop} {tile.m}x{tile.n}x{tile.k}" + f", split {tile.split_k}" * (tile.split_k > 1)


def _run_layer(layer: Layer, mode: str, device: torch.device) -> tuple[list[str], bool]:
    """Its row of the table, and whether its result was sound."""
    x, weight, gpu = layer.input.to(device), layer.weight.to(device), find_gpu(device)
    bias = None if layer.bias is None else layer.bias.to(device)
    ours = functools.partial(bimetal.linear, x, *bimetal.quantize(weight, _DTYPES[mode]), bias=bias)
    in_bf16, result = functools.partial(functional.linear, x, weight, bias), ours()
    q, scale = bimetal.quantize(layer.weight, _DTYPES[mode])
    from_cpu = _distance(result, bimetal.linear(layer.input, q, scale, layer.bias) if gpu else result)
    row = [layer.name, "x".join(map(str, (len(x), *weight.shape))), mode, _tile_name(layer, mode, gpu)]
    row += [
        f"{_distance(result, in_bf16().cpu()):.2%}",
        *(f"{_microseconds(call, gpu):.1f}" for call in (ours, in_bf16)),
    ]
    return row + [f"{from_cpu:.1e}" if from_cpu else "equal"] * bool(gpu), from_cpu < _MOST_FROM_CPU


def show_layers(layers: list[Layer], device: torch.device) -> bool:
    """Says whether every result was sound."""
    gpu = find_gpu(device)
    cases = list(itertools.product(layers, ["int8"] if gpu and not gpu.target.fp8_types else _DTYPES))
    rows, are_sound = zip(*(_run_layer(*case, device) for case in progress(cases, "layers")), strict=True)
    header = ["layer", "M x N x K", "type", "tile", "error vs bf16", "us", "bf16 us", *["vs CPU backend"] * bool(gpu)]
    say(
        f"\n{table(header, rows, text_columns=4)}\n\nTimes are for `linear`, which includes quantizing the activations."
    )
    for (layer, mode), is_sound in zip(cases, are_sound, strict=True):
        if not is_sound:
            say(f"FAILED: {layer.name} in {mode} is not finite, or differs from the CPU backend's result")
    return all(are_sound)
