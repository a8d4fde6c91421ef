// What global and LDS instructions share: moving one lane's bytes to or from registers, and the atomic operations.
#pragma once

#include <cstring>

#include "core/wave.h"
#include "instructions/numbers.h"

constexpr int kMaxTransferBytes = 16;

// Flat instructions use these too.
void read_lds(Wave&, const Instruction&);
void write_lds(Wave&, const Instruction&);
void update_lds(Wave&, const Instruction&);

struct NamedTransfer {
  const char* gfx9;
  const char* gfx11;
  Transfer transfer;
};

inline void to_registers(Wave& wave, int first, int lane, Transfer transfer, const u8* data) {
  if (transfer.bytes >= 4) {
    for (int i = 0; i < transfer.bytes / 4; ++i) memcpy(&wave.vector[first + i][lane], data + 4 * i, 4);
    return;
  }
  u32 value = transfer.bytes == 2 ? data[0] | data[1] << 8 : data[0];
  if (transfer.is_signed) value = sign_extend(value, 8 * transfer.bytes);
  u32& word = wave.vector[first][lane];
  word = transfer.part == Transfer::kWhole     ? value
         : transfer.part == Transfer::kLowHalf ? pack(value, word >> 16)
                                               : pack(word, value);
}

inline void from_registers(const Wave& wave, int first, int lane, Transfer transfer, u8* data) {
  if (transfer.bytes >= 4) {
    for (int i = 0; i < transfer.bytes / 4; ++i) memcpy(data + 4 * i, &wave.vector[first + i][lane], 4);
    return;
  }
  const u32 value = wave.vector[first][lane] >> (transfer.part == Transfer::kHighHalf ? 16 : 0);
  data[0] = value;
  if (transfer.bytes == 2) data[1] = value >> 8;
}

// The part of operand 0 that a load writes.
inline Operand loaded_field(const Instruction& instruction) {
  Operand field = instruction.operands[0];
  const Transfer::Part part = instruction.opcode->transfer.part;
  if (part != Transfer::kWhole) field.bits = 16, field.shift = part == Transfer::kHighHalf ? 16 : 0;
  return field;
}

struct AtomicOperation {
  const char* gfx9;  // of the global opcode; LDS opcodes use the gfx11 spelling everywhere
  const char* gfx11;
  Formula formula;  // of the old value and the operand
};

inline std::vector<AtomicOperation> atomic_operations() {
  const auto add_bf16_pairs = [](u32 a, u32 b) {
    return pack(to_bf16(from_bf16(a) + from_bf16(b)), to_bf16(from_bf16(a >> 16) + from_bf16(b >> 16)));
  };
  return {
      {"add", "add_u32", scalar_formula([](u32 old, u32 x) { return old + x; })},
      {"add_x2", "add_u64", scalar_formula([](u64 old, u64 x) { return old + x; })},
      {"sub", "sub_u32", scalar_formula([](u32 old, u32 x) { return old - x; })},
      {"smin", "min_i32", scalar_formula([](i32 old, i32 x) { return least(old, x); })},
      {"smax", "max_i32", scalar_formula([](i32 old, i32 x) { return most(old, x); })},
      {"umin", "min_u32", scalar_formula([](u32 old, u32 x) { return least(old, x); })},
      {"umax", "max_u32", scalar_formula([](u32 old, u32 x) { return most(old, x); })},
      {"umax_x2", "max_u64", scalar_formula([](u64 old, u64 x) { return most(old, x); })},
      {"and", "and_b32", scalar_formula([](u32 old, u32 x) { return old & x; })},
      {"or", "or_b32", scalar_formula([](u32 old, u32 x) { return old | x; })},
      {"xor", "xor_b32", scalar_formula([](u32 old, u32 x) { return old ^ x; })},
      {"inc", "inc_u32", scalar_formula([](u32 old, u32 limit) { return old >= limit ? 0 : old + 1; })},
      {"dec", "dec_u32", scalar_formula([](u32 old, u32 limit) { return old - 1 >= limit ? limit : old - 1; })},
      {"swap", "swap_b32", scalar_formula([](u32, u32 x) { return x; })},
      {"swap_x2", "swap_b64", scalar_formula([](u64, u64 x) { return x; })},
      {"cmpswap", "cmpswap_b32", scalar_formula([](u32 old, u64 x) { return old == x >> 32 ? u32(x) : old; })},
      {nullptr, "add_f32", scalar_formula([](float old, float x) { return old + x; })},
      {nullptr, "min_f32", scalar_formula([](float old, float x) { return min_number(old, x); })},
      {nullptr, "min_num_f32", scalar_formula([](float old, float x) { return min_number(old, x); })},
      {nullptr, "max_f32", scalar_formula([](float old, float x) { return max_number(old, x); })},
      {nullptr, "max_num_f32", scalar_formula([](float old, float x) { return max_number(old, x); })},
      {nullptr, "pk_add_bf16", scalar_formula(add_bf16_pairs)},
  };
}

inline Opcode atomic_opcode(Execute execute, const Formula& formula) {
  return {execute, Opcode::kAtomic, formula, {}, {.bytes = u8(is_wide(formula.result) ? 8 : 4)}};
}

// Updates `place`, and gives the old value to operand 0 if the instruction returns it.
inline void apply_atomic(Wave& wave, const Instruction& instruction, int lane, u8* place) {
  const Opcode& opcode = *instruction.opcode;
  u64 sources[2] = {0, wave.read_lane(instruction.operands[instruction.returns + 1], lane)};
  memcpy(&sources[0], place, opcode.transfer.bytes);
  if (instruction.returns) to_registers(wave, instruction.operands[0].index, lane, opcode.transfer, place);
  const u64 updated = opcode.formula.once(sources).value;
  memcpy(place, &updated, opcode.transfer.bytes);
}
