"""Our GEMM on a weight that shuffle_weight made."""

import torch
from torch import Tensor

from bimetal.formats import BYTE_TYPES
from bimetal.ops.core.checks import check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.core.refusals import shape_error
from bimetal.ops.gemm.plan import plan_converted, plan_gemm
from bimetal.ops.gemm.problem import MAX_ROW_BYTES, Operands, Options
from bimetal.ops.gemm.shuffle import CHUNK, check_shape, needing_layout


def plan_shuffled(operands: Operands, options: Options) -> Plan[Tensor]:
    """As `plan_gemm`, with `b` the whole of a weight in layout `(options.shuffle_rows, 16)`."""
    a, b = check_tensor("a", operands.a, BYTE_TYPES), check_tensor("b", operands.b, BYTE_TYPES)
    check_shape("b", b, options.shuffle_rows)
    if a.dim() == 0:
        raise shape_error("a", a, "[..., M, K]")
    if b.dim() != 2 or not (k := a.shape[-1]) <= b.shape[1] <= MAX_ROW_BYTES:
        raise shape_error("b", b, f"[N, L], with L from K = {a.shape[-1]} to {MAX_ROW_BYTES}")
    if k % CHUNK and b.dtype != torch.int8:
        # Hopper loads whole chunks and relies on zeros in a, which do not cancel a NaN in the padding.
        raise ValueError(f"K is {k}; with a shuffled FP8 weight it must be a multiple of {CHUNK}")

    # gemm's own repacking copies rows, which would scramble the first K columns. So it must find b dense and aligned.
    needs_copy = b.stride() != (b.shape[1], 1) or b.data_ptr() % 16 != 0
    if not needs_copy and k == b.shape[1]:
        return plan_gemm(operands, options)

    def with_usable_weight(given: Operands) -> Operands:
        weight = given.b.new_empty(given.b.shape).copy_(given.b.detach()) if needs_copy else given.b
        return given._replace(b=weight[:, :k])

    return plan_converted(with_usable_weight, operands, options)


def _fake(a: Tensor, b: Tensor, out_dtype: torch.dtype, **_: object) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[0]), dtype=out_dtype)


@declare(_fake, writes=["out"], converts={"b": needing_layout("b", (16, CHUNK))})
def gemm_shuffled(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    out: Tensor | None = None,
) -> Plan[Tensor]:
    """`b` is in layout (16, 16), and its rows may be longer than `a`'s."""
    return plan_shuffled(Operands(a, b, a_scale, b_scale, bias, out), Options(out_dtype, shuffle_rows=16))
