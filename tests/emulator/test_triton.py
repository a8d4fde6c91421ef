"""Every matrix instruction, in a matmul that Triton compiled."""

import pytest
import torch

from .harness import LANES, disassemble, launch, loaded, random_integers
from .triton_matmul import DEPTH, SIDE, WAVES, compile_matmul

DTYPES = {"i8": torch.int8, "fp8e4b8": torch.float8_e4m3fnuz, "fp8e4nv": torch.float8_e4m3fn}
INSTRUCTIONS = [
    ("gfx90a", "i8", 16, "v_mfma_i32_16x16x16i8"),
    ("gfx90a", "i8", 32, "v_mfma_i32_32x32x8i8"),
    ("gfx942", "i8", 16, "v_mfma_i32_16x16x32_i8"),
    ("gfx942", "i8", 32, "v_mfma_i32_32x32x16_i8"),
    ("gfx942", "fp8e4b8", 16, "v_mfma_f32_16x16x32_fp8_fp8"),
    ("gfx942", "fp8e4b8", 32, "v_mfma_f32_32x32x16_fp8_fp8"),
    ("gfx950", "i8", 16, "v_mfma_i32_16x16x64_i8"),
    ("gfx950", "i8", 32, "v_mfma_i32_32x32x32_i8"),
    ("gfx950", "fp8e4nv", 16, "v_mfma_f32_16x16x128_f8f6f4"),
    ("gfx950", "fp8e4nv", 32, "v_mfma_f32_32x32x64_f8f6f4"),
    ("gfx1100", "i8", 16, "v_wmma_i32_16x16x16_iu8"),
    ("gfx1201", "i8", 16, "v_wmma_i32_16x16x16_iu8"),
    ("gfx1201", "fp8e4nv", 16, "v_wmma_f32_16x16x16_fp8_fp8"),
]


def operand(element, seed):
    values = random_integers(SIDE, DEPTH, dtype=torch.int8, seed=seed)
    return values.masked_fill(values.view(DTYPES[element]).float().isnan(), 0).view(DTYPES[element])


def is_right(code, lds, target, element):
    a, b = operand(element, seed=1), operand(element, seed=2)
    c = torch.zeros(SIDE, SIDE, dtype=torch.int32 if element == "i8" else torch.float32)
    with loaded(code, target) as module:
        launch(module, "matmul", a, b, c, 0, 0, block=(WAVES * LANES[target], 1, 1), lds=lds)  # 0, 0: Triton's scratch
    a, b = a.double(), b.double()
    tolerance = 0 if element == "i8" else 1e-6 * (a.abs() @ b.abs().T)
    return bool(((c - a @ b.T).abs() <= tolerance).all())


@pytest.mark.parametrize(("target", "element", "side", "instruction"), INSTRUCTIONS)
def test_matmul(target, element, side, instruction):
    kernel = compile_matmul(target, element, side)
    assert f"\t{instruction} " in disassemble(kernel.asm["hsaco"])
    assert is_right(kernel.asm["hsaco"], kernel.metadata.shared, target, element)
