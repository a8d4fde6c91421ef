"""A gemm problem on a GPU: its kernel and its arguments."""

import dataclasses
import functools

import torch
from torch import Tensor

from bimetal.backends.gpu import Gpu
from bimetal.backends.jit.kernels import load_kernel
from bimetal.backends.kernel_args import KernelArgs, dtype_code, enum_value, set_divisor, set_indices
from bimetal.formats import Format
from bimetal.ops.core.checks import check_launch_size
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.gemm.counters import arrival_counters
from bimetal.ops.gemm.problem import COEFFICIENTS, Operands, Problem
from bimetal.tiles.config import Shape
from bimetal.tiles.loops.loop import Epilogue, Loop
from bimetal.tiles.selection import select_tile, with_split

Strides = tuple[int, ...]  # of the three dimensions in Problem.sizes


def _simplest_epilogue(problem: Problem, operands: Operands, out_is_aligned: bool) -> Epilogue:
    has_extras = operands.alpha != 1 or operands.beta != 0 or operands.out_scale is not None
    if has_extras or problem.out_dtype.itemsize != 2 or not out_is_aligned:
        return "general"
    return "activated" if problem.activation else "plain"


def _set_schedule(args: KernelArgs, build: Loop, shape: Shape) -> None:
    """For hip/gemm/schedule."""
    tile, (rows, cols) = build.tile, build.count_clusters(shape)
    batch, rows = (1, 1) if build.is_grouped else (shape.batch, rows)  # the device counts its own
    band = min(tile.band, rows)
    args.m, args.n, args.k = shape.m, shape.n // build.halves, shape.k
    args.work_count = batch * rows * cols * tile.split_k
    args.prefetch_steps = build.prefetch_steps(shape)
    set_divisor(args.split_k, tile.split_k)
    set_divisor(args.batch_clusters, rows * cols)
    set_divisor(args.band_clusters, band * cols)
    set_divisor(args.band_rows, band)
    set_divisor(args.last_band_rows, rows % band or band)


def _is_aligned(tensor: object) -> bool:
    return not isinstance(tensor, Tensor) or tensor.data_ptr() % 16 == 0


def gemm_launcher(problem: Problem, gpu: Gpu, operands: Operands, strides: dict[str, Strides]) -> Launcher:
    """`strides` has an entry for each of `problem.sizes`. The rows of `a` and `b` must be aligned to 16 bytes."""
    shape, out_item = problem.shape, problem.out_dtype.itemsize
    has_aligned_rows = all(stride * out_item % 16 == 0 for stride in (*strides["out"][:2], problem.out_shape[-1]))
    out_is_aligned = has_aligned_rows and _is_aligned(operands.out)
    build = select_tile(shape, problem.variant, gpu.target, problem.config).build
    build = dataclasses.replace(build, epilogue=_simplest_epilogue(problem, operands, out_is_aligned))
    tiles, geometry = build.count_tiles(shape), build.geometry(shape)
    check_launch_size("the output", problem.out_shape, geometry.threads, tiles * build.tile.split_k)
    function = load_kernel(build.kernel, gpu)
    if build.tile.split_k > 1 and geometry.cluster > 1:
        build = with_split(build, min(build.tile.split_k, gpu.largest_cluster(function.handle, geometry)))
        geometry = build.geometry(shape)

    args, samples = build.kernel.new_args(), operands._asdict()
    _set_schedule(args, build, shape)
    for name, found in strides.items():
        field = getattr(args, name)
        field.batch_stride, field.stride = found[:2]
        if name in COEFFICIENTS:
            field.group_stride, field.dtype = found[2], dtype_code(samples[name].dtype)
    if operands.choices is not None:
        set_indices(args.choices, operands.choices)
        args.groups = shape.batch
    args.activation = enum_value("Activation", problem.activation or "none")
    args.out_dtype, args.out_is_aligned = dtype_code(problem.out_dtype), out_is_aligned
    args.has_bias, args.has_out_scale = operands.bias is not None, operands.out_scale is not None
    if (operands.alpha, operands.beta) == (1, 0):  # and so they are in every call of this plan
        args.alpha, samples["alpha"], samples["beta"] = 1, None, None
    followers = build.fill_args(args, gpu, shape, out_item, all(map(_is_aligned, operands[2:4])))

    allocators = {"out": gpu.allocator(problem.out_shape, problem.out_dtype)} if operands.out is None else {}
    returns = ["out"]
    if problem.variant.gating == "quantized":
        scale_shape = Format(problem.out_dtype, "group").scale_shape(problem.out_shape)
        allocators["group_scales"], returns = gpu.allocator(scale_shape, torch.float32), ["out", "group_scales"]
    if build.tile.split_k > 1 and (each := build.slice_workspace_bytes(shape)):
        allocators["partial_sums"] = gpu.allocator((build.tile.split_k * each,), torch.uint8)
        allocators["arrivals"] = functools.partial(arrival_counters, gpu, tiles)
    return Launcher(function, args, geometry, samples, allocators, returns, followers)
