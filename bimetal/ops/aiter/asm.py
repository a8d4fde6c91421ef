"""The op behind AITER's present asm calls, which take layout (16, 16)."""

from torch import Tensor

from bimetal.formats import FLOAT_TYPES
from bimetal.ops.aiter.plan import plan_asm
from bimetal.ops.core.checks import check_integer, check_tensor
from bimetal.ops.core.op import declare
from bimetal.ops.core.plans import Plan
from bimetal.ops.gemm.problem import Operands
from bimetal.ops.gemm.shuffle import needing_layout
from bimetal.tiles.aiter import PRESENT_LAYOUT, Request


@declare(writes=["out"], converts={"b": needing_layout("b", PRESENT_LAYOUT)})
def gemm_asm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    out: Tensor,
    bias: Tensor | None,
    symbol: str = "",
    slices: int = 1,
) -> Plan[Tensor]:
    """As `gemm_shuffled`, on one of AITER's objects if any can do the call. Only an object heeds the last two."""
    check_tensor("out", out, FLOAT_TYPES)
    check_integer("slices", slices, 1)
    return plan_asm(Operands(a, b, a_scale, b_scale, bias, out), Request(PRESENT_LAYOUT, slices, symbol=symbol))
