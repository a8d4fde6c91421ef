"""A one-tile matmul compiled by Triton, whose idea of each matrix instruction's lane layout is not ours."""

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from .harness import LANES, launch, loaded, random_integers

SIDE, DEPTH, WAVES = 64, 256, 4
DTYPES = {"i8": torch.int8, "fp8e4b8": torch.float8_e4m3fnuz, "fp8e4nv": torch.float8_e4m3fn}


@triton.jit
def matmul(a, b, c, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    rows, depth = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    left = tl.load(a + rows[:, None] * DEPTH + depth[None, :])
    right = tl.load(b + rows[None, :] * DEPTH + depth[:, None])
    tl.store(c + rows[:, None] * SIDE + rows[None, :], tl.dot(left, right))


@triton.jit
def stepped_matmul(a, b, c, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    """For int8. Its last step is out of bounds, and must load zeros over an earlier one."""
    rows, total = tl.arange(0, SIDE), tl.zeros((SIDE, SIDE), tl.int32)
    for k in range(0, DEPTH + 128, 128):
        depth = k + tl.arange(0, 128)
        left = tl.load(a + rows[:, None] * DEPTH + depth[None, :], depth[None, :] < DEPTH)
        right = tl.load(b + rows[None, :] * DEPTH + depth[:, None], depth[:, None] < DEPTH)
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    tl.store(c + rows[:, None] * SIDE + rows[None, :], total)


def compile_matmul(target: str, element: str, instruction_side: int, stepped: bool = False) -> CompiledKernel:
    """``c[SIDE, SIDE] = a[SIDE, DEPTH] @ b[SIDE, DEPTH].T``, where ``element`` is a Triton type name such as "i8"."""
    hints = [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * stepped  # which allows buffer instructions
    total = "i32" if element == "i8" else "fp32"
    source = ASTSource(
        stepped_matmul if stepped else matmul,
        signature={"a": f"*{element}", "b": f"*{element}", "c": f"*{total}", "SIDE": "constexpr", "DEPTH": "constexpr"},
        constexprs={"SIDE": SIDE, "DEPTH": DEPTH},
        attrs={(index,): hints for index in range(3)},
    )
    options = {"num_warps": WAVES, "enable_fp_fusion": False, "matrix_instr_nonkdim": instruction_side}
    return triton.compile(source, target=GPUTarget("hip", target, LANES[target]), options=options)


def _operand(element: str, seed: int) -> torch.Tensor:
    values = random_integers(SIDE, DEPTH, dtype=torch.int8, seed=seed)
    return values.masked_fill(values.view(DTYPES[element]).float().isnan(), 0).view(DTYPES[element])


def is_right(code: bytes, lds: int, target: str, element: str, name: str = "matmul") -> bool:
    """Whether the compiled matmul agrees with float64 on random operands."""
    a, b = _operand(element, seed=1), _operand(element, seed=2)
    c = torch.zeros(SIDE, SIDE, dtype=torch.int32 if element == "i8" else torch.float32)
    with loaded(code, target) as module:
        launch(module, name, a, b, c, 0, 0, block=(WAVES * LANES[target], 1, 1), lds=lds)  # 0, 0: Triton's scratch
    a, b = a.double(), b.double()
    tolerance = 0 if element == "i8" else 1e-6 * (a.abs() @ b.abs().T)
    return bool(((c - a @ b.T).abs() <= tolerance).all())
