"""A quantizer that computes its input, on a GPU: how rows are dealt to blocks, and its packed arguments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimetal.backends.cpu.numbers import LARGEST
from bimetal.backends.gpu import Geometry, Gpu
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.kernel_args import dtype_code, enum_value, set_divisor
from bimetal.backends.targets import Target
from bimetal.formats import FLOAT_TYPES, Format, count_groups
from bimetal.ops.core.checks import check_launch_size, merged_strides
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.plans import Plan
from bimetal.tiles.rounding import ceil_div, round_up

_RUN = 8  # elements, as in hip/core/run.h
_PIECE_THREADS = 128


class _Build(NamedTuple):
    held_runs: int  # by a thread
    max_threads: int
    blocks_per_sm: int  # of that size, which limits its registers
    is_aligned: bool = True  # if so, a block must hold its whole piece of a row

    def kernel(self, name: str, input_type: torch.dtype) -> Kernel:
        return Kernel.for_input(f"quantize/{name}", "FusedArgs", input_type, **self._asdict())


_GENERAL = _Build(1, 1024, 1, is_aligned=False)


def _builds(name: str, target: Target, input_type: torch.dtype) -> list[_Build]:
    """For ever longer pieces. Few runs a thread are quick at a few tokens; many threads on an SM, at thousands."""
    if input_type == torch.float32:
        return [_Build(2, 768, 1)]
    if name == "rms_norm_quantize":
        return [_Build(2, 640, 2 if target.is_hopper else 1), _Build(2, 1024, 1)]
    return [_Build(1, 256, 4), _Build(2, 1024, 1), _Build(4, 896 if target.is_hopper else 640, 1)]


def fused_kernels(name: str, target: Target, _: object) -> list[Kernel]:
    return [build.kernel(name, kind) for kind in FLOAT_TYPES for build in (*_builds(name, target, kind), _GENERAL)]


def plan_on_gpu(
    gpu: Gpu, name: str, shape: tuple[int, ...], wanted: Format, operands: Mapping[str, Any], activation: str = "none"
) -> Plan[tuple[Tensor, Tensor]]:
    """`shape` is that of `q`. `operands` are named as in FusedArgs, and the plan takes them in their order."""
    x, given, cols = operands["x"], operands["given_scale"], shape[-1]
    rows = x.numel() // x.shape[-1]
    scales = 1 if wanted.granularity == "tensor" else rows, count_groups(cols) if wanted.granularity == "group" else 1
    sizes = {"x": (rows, x.shape[-1]), "residual": (rows, cols), "weight": (1, cols), "given_scale": scales}
    strides = {}
    for field, size in sizes.items():
        if isinstance(tensor := operands.get(field), Tensor):
            if (found := merged_strides(tensor, size)) is None:
                dense = {**operands, field: tensor.new_empty(tensor.shape)}
                plan = plan_on_gpu(gpu, name, shape, wanted, dense, activation)
                return _copying(field, list(operands).index(field), plan)
            strides[field] = found

    is_aligned = all(
        strides[field][1] == 1 and (strides[field][0] | cols) % _RUN == 0 and operands[field].data_ptr() % 16 == 0
        for field in strides.keys() - {"given_scale"}
    )
    # Neither the number of rows nor their alignment has a say in the block's size, and so in the order of a sum.
    needs_whole_row = "weight" in strides or (wanted.granularity == "token" and given is None)
    pieces = 1 if needs_whole_row else ceil_div(cols, _RUN * _PIECE_THREADS)
    runs = ceil_div(cols, _RUN * pieces)
    build = next(
        (each for each in _builds(name, gpu.target, x.dtype) if runs <= each.held_runs * each.max_threads), _GENERAL
    )
    threads = min(round_up(ceil_div(runs, build.held_runs), gpu.target.warp_size), build.max_threads)
    kernel = (build if is_aligned else _GENERAL).kernel(name, x.dtype)
    args = kernel.new_args()
    args.x_row_stride, args.x_col_stride = strides["x"]
    args.residual_row_stride, args.residual_col_stride = strides.get("residual", (0, 0))
    if "weight" in strides:
        args.weight_stride, args.weight_dtype = strides["weight"][1], dtype_code(operands["weight"].dtype)
    args.cols, args.activation = cols, enum_value("Activation", activation)
    args.row_scale = enum_value("RowScale", wanted.granularity if given is None else "given")
    args.q_dtype, args.largest_code = dtype_code(wanted.dtype), wanted.largest_code or LARGEST[wanted.dtype]
    args.batches = ceil_div(runs, threads)
    set_divisor(args.pieces, pieces)
    check_launch_size("x", x.shape, rows * pieces * threads)

    results = {"q": gpu.allocator(shape, wanted.dtype)}
    if isinstance(given, Tensor):
        field = args.given_scale
        field.stride, field.group_stride, field.dtype = *strides["given_scale"], dtype_code(given.dtype)
    else:
        results["scale"] = gpu.allocator(wanted.scale_shape(shape), torch.float32)
    returns = ["q", "scale" if "scale" in results else "given_scale"]
    geometry = Geometry.line(rows * pieces, threads)
    return Launcher(load_kernel(kernel, gpu), args, geometry, operands, results, returns).run


def _copying(field: str, index: int, plan: Plan[tuple[Tensor, Tensor]]) -> Plan[tuple[Tensor, Tensor]]:
    """For an operand whose leading dimensions do not merge into one."""

    @torch.no_grad()
    def run(*operands: Any) -> tuple[Tensor, Tensor]:
        dense = operands[index].contiguous()
        q, scale = plan(*operands[:index], dense, *operands[index + 1 :])
        if field == "residual":
            operands[index].copy_(dense)
        return q, operands[index] if field == "given_scale" else scale

    return run
