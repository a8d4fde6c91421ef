// One wave's registers, and access to operands.
#pragma once

#include "core/memory.h"

class CodeObject;

struct Wave {
  alignas(64) u32 vector[kVectorRegisters][kMaxLanes];
  u32 scalar[kScalarRegisters];
  Scoreboard scoreboard;
  enum State { kRunning, kAtBarrier, kEnded } state;
  bool has_signalled;  // gfx12 splits the barrier into a signal and a wait
  bool is_indexing;    // between s_set_gpr_idx_on and _off
  const Instruction* next;
  int index;  // within the workgroup
  int lanes;

  const Target* target;
  const CodeObject* code;
  GlobalMemory* memory;
  Lds* lds;
  u64 scratch;  // the lanes' private memories, one after another
  u32 scratch_bytes_per_lane;

  u64 pair(int first) const { return scalar[first] | u64(scalar[first + 1]) << 32; }
  u64 exec() const { return pair(kExec) & low_bits(lanes); }
  u64 vcc() const { return pair(kVcc) & low_bits(lanes); }

  // The bits of a scalar register or a constant, before any modifier.
  u64 read(const Operand& operand, Type type = Type::kWord) const {
    switch (operand.kind) {
      case Operand::kScalar:
        return operand.count > 1 ? pair(operand.index) : scalar[operand.index];
      case Operand::kReal:
        if (type == Type::kHalf) return bit_cast<u16>(f16(operand.real));
        return is_wide(type) ? bit_cast<u64>(operand.real) : bit_cast<u32>(float(operand.real));
      case Operand::kInteger:
        // A literal has 32 bits. They are the top of a double, and only a signed operand extends their sign.
        if (type == Type::kDouble && operand.integer > 64) return u64(operand.integer) << 32;
        return type == Type::kSigned64 ? i32(operand.integer) : operand.integer;
      default:
        return 0;
    }
  }

  void write(const Operand& operand, u64 value) {
    if (operand.index == kNull) return;
    scalar[operand.index] = value;
    if (operand.count > 1) scalar[operand.index + 1] = value >> 32;
  }

  void set_exec(u64 mask) { write({.index = kExec, .count = u8(lanes / 32)}, mask); }

  // One lane of any operand.
  u64 read_lane(const Operand& operand, int lane) const {
    if (operand.kind != Operand::kVector) return read(operand);
    return vector[operand.index][lane] | (operand.count > 1 ? u64(vector[operand.index + 1][lane]) << 32 : 0);
  }
};
