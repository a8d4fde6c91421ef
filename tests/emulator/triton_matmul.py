"""A one-tile matmul compiled by Triton, whose idea of each matrix instruction's lane layout is not ours."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .harness import LANES

SIDE, DEPTH, WAVES = 64, 256, 4


@triton.jit
def matmul(a, b, c, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    rows, depth = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    left = tl.load(a + rows[:, None] * DEPTH + depth[None, :])
    right = tl.load(b + rows[None, :] * DEPTH + depth[:, None])
    tl.store(c + rows[:, None] * SIDE + rows[None, :], tl.dot(left, right))


def compile_matmul(target: str, element: str, instruction_side: int) -> CompiledKernel:
    """``c[SIDE, SIDE] = a[SIDE, DEPTH] @ b[SIDE, DEPTH].T``, where ``element`` is a Triton type name such as "i8"."""
    total = "i32" if element == "i8" else "fp32"
    source = ASTSource(
        matmul,
        signature={"a": f"*{element}", "b": f"*{element}", "c": f"*{total}", "SIDE": "constexpr", "DEPTH": "constexpr"},
        constexprs={"SIDE": SIDE, "DEPTH": DEPTH},
        attrs={(index,): [["tt.divisibility", 16]] for index in range(3)},
    )
    options = {"num_warps": WAVES, "enable_fp_fusion": False, "matrix_instr_nonkdim": instruction_side}
    return triton.compile(source, target=GPUTarget("hip", target, LANES[target]), options=options)
