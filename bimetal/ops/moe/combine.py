"""Rows times their router weights: summed for each token, or each on its own before the experts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bimetal.backends.cpu import moe as cpu
from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.kernel_args import dtype_code, set_divisor, set_indices
from bimetal.backends.selector import find_gpu
from bimetal.formats import FLOAT_TYPES
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.plans import Plan
from bimetal.tiles.rounding import ceil_div

_THREADS, _RUN = 128, 8  # as in hip/moe/combine.hip and hip/core/run.h
_LINE_BYTES = 128


class _Build(NamedTuple):
    terms: int
    runs: int
    is_aligned: bool = True

    def kernel(self, input_type: torch.dtype) -> Kernel:
        return Kernel.for_input("moe/combine", "CombineArgs", input_type, **self._asdict())


_FOR_FEW_ROWS, _FOR_MANY_ROWS, _GENERAL = _BUILDS = _Build(4, 1), _Build(2, 2), _Build(1, 1, is_aligned=False)
COMBINE_KERNELS = [build.kernel(kind) for kind in FLOAT_TYPES for build in _BUILDS]


def _has_whole_runs(matrix: Tensor) -> bool:
    return matrix.stride(1) == 1 and (matrix.shape[1] | matrix.stride(0)) % _RUN == 0 and matrix.data_ptr() % 16 == 0


def plan_combine(
    rows: Tensor,
    weights: Tensor | float,
    places: Tensor | None = None,
    choices: Tensor | None = None,
    out: Tensor | None = None,
    *,
    slots: tuple[int, int],
    experts: int = 0,
) -> Plan[Tensor]:
    """The plan takes the first five. Without a Routing's two, `rows` are tokens, and each slot gives a row.

    With `places`, `rows` is scratch from torch's allocator, and holds anything afterwards.
    """
    tokens, top = slots
    terms = 1 if places is None and choices is None else top
    shape = tokens * top // terms, rows.shape[1]
    if (gpu := find_gpu(rows.device)) is None:

        @torch.no_grad()
        def on_cpu(rows: Tensor, weights: Any, places: Any = None, _: object = None, out: Any = None) -> Any:
            places = torch.arange(tokens * top, device=rows.device) // top if places is None else places
            weights = torch.as_tensor(weights, device=rows.device).expand(tokens, top)
            total = cpu.weighted_sum(rows, places.view(-1, terms), weights.reshape(-1, terms))
            return total if out is None else out.copy_(total)

        return on_cpu

    build = _FOR_FEW_ROWS if shape[0] <= gpu.target.processors else _FOR_MANY_ROWS
    build = build if _has_whole_runs(rows) and (out is None or _has_whole_runs(out)) else _GENERAL
    args, pieces = (kernel := build.kernel(rows.dtype)).new_args(), ceil_div(shape[1], _THREADS * _RUN * build.runs)
    args.discards_rows = places is not None and shape[1] * rows.itemsize % _LINE_BYTES == 0
    args.row_stride, args.col_stride = rows.stride()
    args.out_row_stride, args.out_col_stride = (shape[1], 1) if out is None else out.stride()
    if isinstance(weights, Tensor):
        args.weights.stride, args.weights.group_stride = weights.stride()
        args.weights.dtype = dtype_code(weights.dtype)
    if choices is not None:
        set_indices(args.choices, choices)
    set_divisor(args.top, top)
    set_divisor(args.pieces, pieces)
    args.terms, args.experts, args.cols = terms, experts, shape[1]
    operands = {"rows": rows, "weights": weights, "places": places, "choices": choices, "out": out}
    results = {"out": gpu.allocator(shape, rows.dtype)} if out is None else {}
    geometry = Geometry.line(shape[0] * pieces, _THREADS)
    return Launcher(load_kernel(kernel, gpu), args, geometry, operands, results, ["out"]).run
