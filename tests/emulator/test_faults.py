"""Faults planted in working code are each caught, and reported with their place."""

import re
import struct

import pytest
import torch

from tests import emulator

from .harness import LANES, HipError, assemble, compile_hip, disassemble, launch, loaded, ordered, random_integers
from .triton_matmul import compile_matmul, is_right

THREADS = 256
SOURCE = """
extern "C" __attribute__((global)) void reverse_twice(const int* in, int* out) {
  __attribute__((shared)) int staged[256];
  const unsigned thread = __builtin_amdgcn_workitem_id_x();
  int value = in[thread];
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    staged[thread] = value;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
    value = staged[255 - thread] * 3 + round;
    if (round == 1) break;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  }
  out[thread] = value;
}
"""
BARRIER = r"\ts_barrier(_wait.*)?\n"
WAIT = r"\ts_wait(cnt |_load|_store|_ds|_km).*\n"
VALUES = random_integers(THREADS, dtype=torch.int16).int()


@pytest.fixture(params=emulator.TARGETS)
def target(request):
    return request.param


@pytest.fixture
def assembly(target):
    return compile_hip(SOURCE, target, "-S").decode()


def run(assembly, target, values=VALUES, out=None):
    out = torch.zeros(THREADS, dtype=torch.int32) if out is None else out
    with loaded(assemble(assembly, target), target) as module:
        launch(module, "reverse_twice", values, out, block=(THREADS, 1, 1))
    return out


def without(assembly, pattern, occurrence):
    start, end = list(re.finditer(pattern, assembly))[occurrence].span()
    return assembly[:start] + assembly[end:]


def before_the_store(assembly, line):
    return assembly.replace("\tglobal_store", f"\t{line}\n\tglobal_store")


def test_the_unchanged_kernel_is_right(assembly, target):
    assert torch.equal(run(assembly, target), VALUES * 9 + 1)


@pytest.mark.parametrize("order", emulator.ORDERS)
@pytest.mark.parametrize("barrier", range(3))
def test_a_dropped_barrier(assembly, target, barrier, order):
    with ordered(order), pytest.raises(HipError, match="LDS race"):
        run(without(assembly, BARRIER, barrier), target)


@pytest.mark.parametrize("order", emulator.ORDERS)
def test_with_races_ignored_a_wait_stands_in_for_the_barrier_after_a_read(order):
    racy = without(compile_hip(SOURCE, "gfx942", "-S").decode(), BARRIER, 1)
    with ordered(order), emulator.ignoring_lds_races():
        assert torch.equal(run(racy, "gfx942"), VALUES * 9 + 1)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("global_load", r"missing waitcnt: s\d+ .* scalar load"),
        ("ds_write|ds_store", r"missing waitcnt: v\d+ .* global load"),
        ("s_barrier", "LDS race"),
        ("global_store", r"missing waitcnt: v\d+ .* LDS load"),
    ],
)
def test_a_dropped_wait(assembly, target, before, message):
    position = re.search(rf"\t({before})", assembly).start()
    with pytest.raises(HipError, match=message):
        run(without(assembly[:position], WAIT, -1) + assembly[position:], target)


def test_a_wait_that_leaves_one_load_too_many(assembly, target):
    lenient = assembly.replace("vmcnt(0)", "vmcnt(1)").replace("s_wait_loadcnt 0x0", "s_wait_loadcnt 0x1")
    with pytest.raises(HipError, match="missing waitcnt"):
        run(lenient, target)


def test_a_store_past_the_end(assembly, target):
    buffer = torch.zeros(THREADS, dtype=torch.int32)
    with pytest.raises(HipError, match=r"out of bounds: 4-byte store .* offset 1020 .* of 1020 bytes") as raised:
        run(assembly, target, out=buffer[:-1])
    assert buffer[-1] == 0
    last_wave = THREADS // LANES[target] - 1
    assert re.search(r"at pc 0x\w+: global_store", str(raised.value))
    assert f"in workgroup (0, 0, 0), wave {last_wave} of reverse_twice on {target}" in str(raised.value)


def test_a_load_past_the_end(assembly, target):
    with pytest.raises(HipError, match="out of bounds: 4-byte load"):
        run(assembly, target, values=VALUES[:-1].clone())


def test_lds_past_the_end(assembly, target):
    with pytest.raises(HipError, match="out of bounds: 4 bytes at LDS offset 1020 of 1020"):
        run(assembly.replace("group_segment_fixed_size 1024", "group_segment_fixed_size 1020"), target)


def test_arguments_past_the_end(assembly, target):
    with pytest.raises(HipError, match="out of bounds: 16-byte scalar load"):
        run(re.sub(r"(\ts_load_\w+ .*), 0x0\n", r"\1, 0x200\n", assembly), target)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("v_cubeid_f32 v0, v0, v0, v0", "unknown opcode v_cubeid_f32"),
        ("v_add_f32_e64 v0, v0, v0 mul:2", "unknown operand or modifier mul:2"),
        ("v_mad_u32_u24 v0, v0, v0, v0 clamp", "unknown modifier clamp"),
    ],
)
def test_an_unknown_instruction(assembly, target, line, message):
    assembly = before_the_store(assembly, line)
    with pytest.raises(HipError, match=message):
        run(assembly, target)
    assert emulator.unsupported_instructions(assemble(assembly, target), target) == [f"{message}: {line}"]


def test_registers_and_lds_start_poisoned(assembly, target):
    stored = re.search(r"\tglobal_store_\w+ v\d+, (v\d+)", assembly)[1]
    for unwritten in ("v7", "s20"):
        assert (
            run(before_the_store(assembly, f"v_mov_b32 {stored}, {unwritten}"), target)
            .view(torch.float32)
            .isnan()
            .all()
        )
    unwritten_lds = run(re.sub(r"\tds_(write|store).*\n", "", assembly), target)
    assert (unwritten_lds == torch.tensor(0x7FFF7FFF, dtype=torch.int32) * 3 + 1).all()


def test_a_wait_for_another_workgroup_ends():
    source = 'extern "C" __attribute__((global)) void spin(volatile int* flag) { while (!*flag); }'
    with loaded(compile_hip(source, "gfx1100"), "gfx1100") as module, pytest.raises(HipError, match="no end after"):
        launch(module, "spin", torch.zeros(1, dtype=torch.int32), block=(1, 1, 1))


@pytest.mark.parametrize(
    ("target", "instruction"), [("gfx942", "v_mfma"), ("gfx1100", "v_wmma"), ("gfx1201", "v_wmma")]
)
def test_a_wrong_lane_map(target, instruction):
    """Exchanging A and B transposes each tile, as mistaking the accumulator's rows for its columns would."""
    kernel = compile_matmul(target, "i8", 16)
    code = transposed = kernel.asm["hsaco"]
    for words in set(re.findall(rf"\t{instruction}.*: (\w{{8}}) (\w{{8}})", disassemble(code))):
        head, sources = (int(word, 16) for word in words)
        exchanged = sources >> 18 << 18 | (sources & 511) << 9 | sources >> 9 & 511  # A and B take 9 bits each
        transposed = transposed.replace(struct.pack("<2I", head, sources), struct.pack("<2I", head, exchanged))
    assert is_right(code, kernel.metadata.shared, target, "i8")
    assert not is_right(transposed, kernel.metadata.shared, target, "i8")


def test_rdna3_operands_that_are_not_mirrored():
    source = """
    using Words4 = int __attribute__((ext_vector_type(4)));
    using Words8 = int __attribute__((ext_vector_type(8)));
    extern "C" __attribute__((global)) void tile(const Words4* in, Words8* out) {
      const unsigned lane = __builtin_amdgcn_workitem_id_x();
      out[lane] = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, in[lane], true, in[lane], Words8{}, false);
    }
    """
    rows, out = random_integers(32, 16, dtype=torch.int8), torch.zeros(32, 8, dtype=torch.int32)
    with loaded(compile_hip(source, "gfx1100"), "gfx1100") as module, pytest.raises(HipError, match="lanes 16 to 31"):
        launch(module, "tile", rows, out, block=(32, 1, 1))
