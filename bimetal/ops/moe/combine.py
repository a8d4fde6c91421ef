"""Rows times their router weights: summed for each token, or each on its own before the experts."""

from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu import moe as cpu
from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.kernel_args import dtype_code, set_divisor
from bimetal.backends.selector import find_gpu
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.plans import Plan
from bimetal.tiles.rounding import ceil_div

COMBINE_KERNELS = [Kernel("moe/combine", "CombineArgs", (("IS_ALIGNED", flag),)) for flag in (0, 1)]
_THREADS, _RUN = 128, 8  # as in hip/moe/combine.hip and hip/core/run.h


def _has_whole_runs(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 and (matrix.shape[1] | matrix.stride(0)) % _RUN == 0 and matrix.data_ptr() % 16 == 0


def plan_combine(
    rows: Tensor, places: Tensor | None, weights: Tensor | float, out: Tensor | None, tokens: int, top: int
) -> Plan[Tensor]:
    """The plan takes the first four. Without `places`, `rows` are tokens, and the result has a row for each slot."""
    terms = 1 if places is None else top
    shape = tokens * top // terms, rows.shape[1]
    if (gpu := find_gpu(rows.device)) is None:

        @torch.no_grad()
        def on_cpu(rows: Tensor, places: Tensor | None, weights: Any, out: Tensor | None) -> Tensor:
            places = torch.arange(tokens * top, device=rows.device) // top if places is None else places
            weights = torch.as_tensor(weights, device=rows.device).expand(tokens, top)
            total = cpu.weighted_sum(rows, places.view(-1, terms), weights.reshape(-1, terms))
            return total if out is None else out.copy_(total)

        return on_cpu

    kernel = COMBINE_KERNELS[_has_whole_runs(rows) and (out is None or _has_whole_runs(out))]
    args, pieces = kernel.new_args(), ceil_div(shape[1], _THREADS * _RUN)
    args.row_stride, args.col_stride = rows.stride()
    args.out_row_stride, args.out_col_stride = (shape[1], 1) if out is None else out.stride()
    if isinstance(weights, Tensor):
        args.weights.stride, args.weights.group_stride = weights.stride()
        args.weights.dtype = dtype_code(weights.dtype)
    set_divisor(args.top, top)
    set_divisor(args.pieces, pieces)
    args.terms, args.cols, args.dtype = terms, shape[1], dtype_code(rows.dtype)
    operands = {"rows": rows, "places": places, "weights": weights, "out": out}
    results = {"out": gpu.allocator(shape, rows.dtype)} if out is None else {}
    geometry = Geometry.line(shape[0] * pieces, _THREADS)
    return Launcher(load_kernel(kernel, gpu), args, geometry, operands, results, ["out"]).run
