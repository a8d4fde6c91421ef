"""gemm on a weight in shuffle_weight's (16, 16) layout, and its torch op."""

import torch
from torch import Tensor

from bimetal.ops.core.checks import BYTE_TYPES, check_tensor
from bimetal.ops.core.op import find_plan, keep_plan, needs_dispatcher, register_op
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.gemm.shuffle import check_layout, make_shuffled_plan

_LAYOUT = (16, 16)


def gemm_shuffled(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """`b`'s rows may be longer than `a`'s."""
    check_layout("b", b, _LAYOUT)  # the op may be given a copy, which has lost the note
    run = torch.ops.bimetal.gemm_shuffled if needs_dispatcher(a) else _run
    return run(a, b, a_scale, b_scale, bias, out_dtype)


def _run(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        check_tensor("a", a, BYTE_TYPES)
        check_tensor("b", b, BYTE_TYPES)
    operands = Operands(a, b, a_scale, b_scale, bias, None, None, None, 1.0, 0.0)
    key = ("gemm_shuffled", a.shape, b.shape, a.get_device(), a.data_ptr() & 15, b.data_ptr() & 15, out_dtype)
    if (plan := find_plan(key, operands)) is None:
        plan = keep_plan(key, operands, make_shuffled_plan(operands, Options(out_dtype, shuffle_rows=_LAYOUT[0])))
    return plan(operands)  # type: ignore[no-any-return]


register_op(
    "gemm_shuffled(Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Tensor? bias, ScalarType out_dtype) -> Tensor",
    _run,
    lambda a, b, a_scale, b_scale, bias, out_dtype: a.new_empty((*a.shape[:-1], b.shape[0]), dtype=out_dtype),
)
