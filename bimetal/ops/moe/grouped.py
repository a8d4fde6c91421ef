"""grouped_gemm."""

import functools
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor

from bimetal.backends.cpu import moe as cpu
from bimetal.backends.gpu import Geometry
from bimetal.backends.jit.kernels import Kernel, load_kernel
from bimetal.backends.kernel_args import set_indices
from bimetal.backends.selector import find_gpu
from bimetal.formats import BYTE_TYPES
from bimetal.ops.core.checks import check_tensor
from bimetal.ops.core.launcher import Launcher
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import shape_error
from bimetal.ops.gemm.dense import config_text
from bimetal.ops.gemm.plan import plan_gemm
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.gemm.shuffle import needing_layout
from bimetal.ops.moe.bands import INDEX_TYPES, BandTable, choose_tile, threads_for
from bimetal.tiles.config import TileConfig

_KERNEL = Kernel("moe/cut_groups", "CutGroupsArgs")


def _fake(a: Tensor, b: Tensor, offsets: Tensor, out_dtype: torch.dtype, **_: object) -> Tensor:
    _check_shapes(a, b, offsets)
    return a.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype)


@declare(
    _fake, kernels=lambda *_: [_KERNEL], writes=["out"], converts={"b": needing_layout("b"), "config": config_text}
)
def grouped_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | float,
    b_scale: Tensor | float,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    config: TileConfig | Mapping[str, Any] | str | None = None,
) -> Plan[Tensor]:
    """`gemm` of each group of `a`'s rows with its own matrix of `b`. Rows past the last group are not written.

    Args:
        a: `[T, K]`, sorted by expert.
        b: `[E, N, K]`.
        b_scale: One number, one per expert (`[E]`), per channel (`[E, N, 1]`) or per block (`[E, N/128, K/128]`).
        offsets: `[E]`, in int32 or int64: the row where each group ends. One that is less than an earlier one gives an
            empty group, and one past T counts as T.
        bias: `[E, N]`.

    The others are as for `gemm`.
    """
    beside = ("a", check_tensor("a", a, BYTE_TYPES))
    _check_shapes(a, check_tensor("b", b, BYTE_TYPES, beside), check_tensor("offsets", offsets, INDEX_TYPES, beside))
    operands = Operands(a, b, a_scale, b_scale, bias, out, bands=offsets)
    options, table = choose_tile(operands, Options(out_dtype, None, fast_accum, cast("str | None", config)))
    multiply, cut = plan_gemm(operands, options), plan_cut(offsets, len(a), table, 0 in (len(a), b.shape[1]))

    def run(a: Tensor, b: Tensor, a_scale: Any, b_scale: Any, offsets: Tensor, bias: Any, out: Any) -> Tensor:
        return multiply(*Operands(a, b, a_scale, b_scale, bias, out, bands=cut(offsets)))

    return run


def _check_shapes(a: Tensor, b: Tensor, offsets: Tensor) -> None:
    if a.dim() != 2:
        raise shape_error("a", a, "[T, K]")
    if b.dim() != 3 or b.shape[0] == 0 or b.shape[2] != a.shape[1]:
        raise shape_error("b", b, f"[E, N, K], with E of 1 or more, and K = {a.shape[1]} as in ", "a")
    if offsets.shape != b.shape[:1]:
        raise shape_error("offsets", offsets, f"[{b.shape[0]}], one for each matrix of ", "b")


def plan_cut(offsets: Tensor, rows: int, table: BandTable, is_empty: bool = False) -> Plan[Tensor]:
    """From offsets to `Operands.bands`."""
    if is_empty:
        return lambda offsets: offsets
    if (gpu := find_gpu(offsets.device)) is None:
        return functools.partial(cpu.group_ends, rows=rows)
    args = _KERNEL.new_args()
    set_indices(args.offsets, offsets)
    args.groups, args.rows, results = len(offsets), rows, {"bands": table.bind(args.bands, gpu)}
    geometry = Geometry.line(1, threads_for(len(offsets), gpu))
    return Launcher(load_kernel(_KERNEL, gpu), args, geometry, {"offsets": offsets}, results, ["bands"]).run
