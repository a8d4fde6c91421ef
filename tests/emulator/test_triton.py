"""Every matrix instruction, in a matmul that Triton compiled."""

import re

import pytest

from .harness import disassemble
from .triton_matmul import compile_matmul, is_right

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


@pytest.mark.parametrize(("target", "element", "side", "instruction"), INSTRUCTIONS)
def test_matmul(target, element, side, instruction):
    kernel = compile_matmul(target, element, side)
    assert f"\t{instruction} " in disassemble(kernel.asm["hsaco"])
    assert is_right(kernel.asm["hsaco"], kernel.metadata.shared, target, element)


def test_loads_of_16_bytes_straight_to_lds(monkeypatch):
    monkeypatch.setenv("TRITON_HIP_USE_ASYNC_COPY", "1")
    kernel = compile_matmul("gfx950", "i8", 16, stepped=True)
    assert re.search(r"buffer_load_dwordx4 .* offen lds", disassemble(kernel.asm["hsaco"]))
    assert is_right(kernel.asm["hsaco"], kernel.metadata.shared, "gfx950", "i8", kernel.name)
