"""`bimetal explain M N K`: the tile that a shape gets, and why. It needs no GPU."""

import argparse
import dataclasses
from collections.abc import Iterable

from bimetal.backends.selector import best_device, find_gpu
from bimetal.backends.targets import Target, find_target
from bimetal.cli.options import positive
from bimetal.tiles.aiter import MAX_SPLIT_K, PRESENT_LAYOUT, WEIGHT_LAYOUT, AiterCall, Request, select_object
from bimetal.tiles.config import MODES, Shape, Variant
from bimetal.tiles.groups import MoeSize, expected_groups
from bimetal.tiles.loops.loop import Loop
from bimetal.tiles.selection import select_tile

ASSUMED_ARCH = "sm_90a"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("m", type=positive, metavar="M", help="tokens")
    parser.add_argument("n", type=positive, metavar="N", help="output channels")
    parser.add_argument("k", type=positive, metavar="K", help="input channels")
    parser.add_argument("--dtype", choices=MODES, default="int8", help="default: int8")
    parser.add_argument("--arch", help="such as sm_89 or gfx942 (default: this machine's GPU)")
    parser.add_argument("--processors", type=positive, help="SMs or compute units (default: the chip's)")
    parser.add_argument("--batch", type=positive, default=1, help="how many weights a batched call has")
    parser.add_argument("--experts", type=positive, metavar="E", help="explain grouped_gemm, with M rows in all")
    parser.add_argument("--top", type=positive, help="with --experts, explain moe: M tokens, and `up` is [E, N, K]")
    aiter = parser.add_argument_group("AITER's asm calls")
    aiter.add_argument("--aiter", action="store_true", help="explain one of them instead of a gemm call")
    aiter.add_argument("--split-k", type=int, choices=range(MAX_SPLIT_K + 1), metavar="LOG2", help="the earlier splitK")
    aiter.add_argument("--sub-m", type=positive, help="the earlier call's sub_m")
    aiter.add_argument("--sub-n", type=positive, help="the earlier call's sub_n")
    aiter.add_argument("--slices", type=positive, help="a present call's splitK; it or the next picks those calls")
    aiter.add_argument("--kernel-name", help="a present call's kernelName")


def _chip(arch: str | None) -> tuple[Target, str]:
    """Also says where it came from."""
    if arch:
        return find_target(arch), "from --arch"
    if gpu := find_gpu(best_device()):
        return gpu.target, gpu.name
    return find_target(ASSUMED_ARCH), "an H100 is assumed, as there is no GPU here; --arch picks another"


def _blocks(build: Loop, shape: Shape) -> str:
    tiles, blocks = build.count_tiles(shape), build.geometry(shape).grid[0]
    if blocks > tiles:
        return f"{blocks}: {tiles} tiles x {build.tile.split_k} slices of K"
    if blocks < tiles:
        return f"{blocks}, which share {tiles} tiles ({tiles / blocks:.2f} each)"
    return f"{tiles}, one per tile"


def _kernel_lines(shape: Shape, variant: Variant, target: Target) -> Iterable[tuple[str, object]]:
    choice = select_tile(shape, variant, target)
    yield "tile", choice.build.tile
    yield "chosen by", choice.reason
    yield "threads", f"{choice.build.threads} per block"
    yield "shared memory", f"{choice.build.shared_bytes} of {target.shared_bytes} bytes"
    yield "blocks", "at most " * choice.build.is_grouped + _blocks(choice.build, shape)


def _grouped_lines(shape: Shape, variant: Variant, top: int | None, target: Target) -> Iterable[tuple[str, object]]:
    gemms = [(shape, dataclasses.replace(variant, grouping="grouped"))]
    if top is not None:
        if shape.n % 2:
            raise ValueError(f"N is {shape.n}; with --top it is 2I, and must be even")
        gemms = MoeSize(shape.batch, top, shape.k, shape.n // 2).gemms(shape.m, variant)
    groups, rows = expected_groups(gemms[0][0])
    yield "expected", f"{rows:.1f} tokens for each of {groups} experts"
    for name, (own, own_variant) in zip(("up", "down"), gemms, strict=False):
        if top is not None:
            yield name, f"M={own.m} N={own.n} K={own.k}"
        yield from _kernel_lines(own, own_variant, target)


def _request(arguments: argparse.Namespace) -> Request | None:
    is_earlier = any(value is not None for value in (arguments.split_k, arguments.sub_m, arguments.sub_n))
    is_present = arguments.slices is not None or arguments.kernel_name is not None
    if not arguments.aiter:
        if is_earlier or is_present:
            raise ValueError(
                "--split-k, --sub-m, --sub-n, --slices and --kernel-name are for AITER's calls; add --aiter"
            )
        return None
    if arguments.dtype not in ("int8", "fp8_block") or arguments.batch != 1:
        given = f"--dtype is {arguments.dtype} and --batch is {arguments.batch}"
        raise ValueError(f"{given}; --aiter takes int8 or fp8_block, and 1")
    if not is_present and arguments.dtype == "int8":
        return Request(WEIGHT_LAYOUT, 1 << (arguments.split_k or 0), (arguments.sub_m or 128, arguments.sub_n or 128))
    if is_earlier:
        raise ValueError("--split-k, --sub-m and --sub-n do not go with --slices, --kernel-name or fp8_block")
    return Request(PRESENT_LAYOUT, arguments.slices or 1, symbol=arguments.kernel_name or "")


def _aiter_lines(shape: Shape, mode: str, request: Request, target: Target) -> Iterable[tuple[str, object]]:
    (m, n, k, _), rows = shape, request.weight_layout[0]
    if n % rows:
        raise ValueError(f"N is {n}; with --aiter it must be a multiple of {rows}")
    call = AiterCall(m, n, k, (k, k, 2 * n), request)
    if mode == "fp8_block":  # in the chip's own kind of FP8
        call = dataclasses.replace(call, dtype=target.fp8_types[-1], scale_orders=("km", "nk"))
    choice = select_object(call, target)
    yield "runs", f"AITER's {choice.gemm.file}" if choice.gemm else "bimetal's kernel, on the shuffled weight"
    for index, reason in enumerate(choice.reasons):
        yield "" if index else "because", reason
    if choice.gemm is None:
        variant = Variant(call.dtype, Variant.of_mode(mode).summation, rows)
        yield from _kernel_lines(shape, variant, target)


def run(arguments: argparse.Namespace) -> int:
    target, origin = _chip(arguments.arch)
    target = dataclasses.replace(target, processors=arguments.processors or target.processors)
    if arguments.dtype != "int8" and not target.fp8_types:
        raise ValueError(f"--dtype is {arguments.dtype}, but {target.name} has no FP8 matrix units; use int8")
    if arguments.top and not arguments.experts:
        raise ValueError(f"--top is {arguments.top}, but there are no --experts to pick from")
    if arguments.experts and (arguments.aiter or arguments.batch != 1):
        raise ValueError(f"--experts is {arguments.experts}; it does not go with --aiter or --batch")
    shape = Shape(arguments.m, arguments.n, arguments.k, arguments.experts or arguments.batch)
    request = _request(arguments)
    lines: list[tuple[str, object]] = [
        ("problem", f"M={shape.m} N={shape.n} K={shape.k} batch={shape.batch}, {arguments.dtype}"),
        ("chip", f"{target.name} with {target.processors} processors ({origin})"),
    ]
    if request:
        lines += _aiter_lines(shape, arguments.dtype, request, target)
    elif arguments.experts:
        lines += _grouped_lines(shape, Variant.of_mode(arguments.dtype), arguments.top, target)
    else:
        lines += _kernel_lines(shape, Variant.of_mode(arguments.dtype), target)
    for label, text in lines:
        print(f"{label:<14} {text}")
    return 0
