#include "instructions/vector.h"

#include "core/wave.h"

namespace {

struct alignas(64) Scratch {
  u32 low[kMaxLanes], high[kMaxLanes];
};

void apply_modifiers(const Operand& operand, Type type, Scratch& values) {
  if (operand.bits != 32) {
    const int above = 32 - operand.bits - operand.shift, rest = 32 - operand.bits;
    for (u32& x : values.low) x = operand.sign_extend ? i32(x << above) >> rest : x << above >> rest;
  }
  if (operand.from_half) {
    for (u32& x : values.low) x = bit_cast<u32>(float(bit_cast<f16>(u16(x))));
  }
  if (operand.absolute || operand.negate) {
    const u32 sign = is_narrow(type) ? 0x8000 : 0x80000000;
    const u32 clear = operand.absolute ? sign : 0, flip = operand.negate ? sign : 0;
    for (u32& x : is_wide(type) ? values.high : values.low) x = (x & ~clear) ^ flip;
  }
}

SourceLanes fetch(const Wave& wave, const Operand& operand, Type type, Scratch& scratch) {
  const bool modified = operand.bits != 32 || operand.absolute || operand.negate;
  if (operand.kind == Operand::kVector) {
    const u32 *low = wave.vector[operand.index], *high = wave.vector[operand.index + (operand.count > 1)];
    if (!modified) return {low, high};
    for (int lane = 0; lane < kMaxLanes; ++lane) scratch.low[lane] = low[lane], scratch.high[lane] = high[lane];
  } else if (type == Type::kFlag) {
    const u64 mask = wave.read(operand);
    for (int lane = 0; lane < kMaxLanes; ++lane) scratch.low[lane] = mask >> lane & 1;
  } else {
    const u64 value = wave.read(operand, operand.from_half ? Type::kHalf : type);
    for (int lane = 0; lane < kMaxLanes; ++lane) scratch.low[lane] = value, scratch.high[lane] = value >> 32;
  }
  if (modified) apply_modifiers(operand, type, scratch);
  return {scratch.low, scratch.high};
}

// Returns the lanes that are still to be written.
u64 apply_dpp(const Wave& wave, const Dpp& dpp, SourceLanes& source, Scratch& moved) {
  const u64 readable = dpp.read_inactive ? low_bits(wave.lanes) : wave.exec();
  u64 written = wave.exec() & dpp.enabled;
  for (int lane = 0; lane < wave.lanes; ++lane) {
    const int from = dpp.source[lane];
    const bool valid = from >= 0 && readable >> from & 1;
    moved.low[lane] = valid ? source.low[from] : 0;
    moved.high[lane] = valid ? source.high[from] : 0;
    if (!valid && !dpp.zero_invalid) written &= ~(u64(1) << lane);
  }
  source = {moved.low, moved.high};
  return written;
}

template <class T>
void clamp_to_unit(u32 (&lanes)[kMaxLanes]) {
  for (u32& x : lanes) x = formula::to_bits(T(min_number(max_number(formula::from_bits<T>(x), 0), 1))).value;
}

// Returns the lanes to write.
u64 compute(const Wave& wave, const Instruction& instruction, const Operand* operands, ResultLanes& result) {
  const Formula& formula = instruction.opcode->formula;
  Scratch scratch[kMaxSources], moved;
  SourceLanes sources[kMaxSources];
  for (int i = 0; i < formula.arity; ++i) sources[i] = fetch(wave, operands[i], formula.sources[i], scratch[i]);
  const u64 written = instruction.dpp ? apply_dpp(wave, *instruction.dpp, sources[0], moved) : wave.exec();
  formula.per_lane(sources, result, wave.lanes);
  if (instruction.clamp)
    formula.result == Type::kHalf ? clamp_to_unit<f16>(result.low) : clamp_to_unit<float>(result.low);
  return written;
}

void store(u32* __restrict destination, const u32* values, u64 lanes, const Operand& field = {}) {
  const u32 shift = field.shift, mask = low_bits(field.bits) << shift, kept = field.keep_others ? ~mask : 0;
  for (int first = 0; first < kMaxLanes && lanes >> first; first += 32) {
    const u32 active = lanes >> first;
    for (int i = 0; i < 32; ++i) {
      const u32 old = destination[first + i], merged = (old & kept) | (values[first + i] << shift & mask);
      destination[first + i] = active >> i & 1 ? merged : old;
    }
  }
}

void commit(Wave& wave, const Instruction& instruction, const ResultLanes& result, u64 lanes) {
  const Formula& formula = instruction.opcode->formula;
  const Operand& destination = instruction.operands[0];
  if (formula.result != Type::kFlag) store(wave.vector[destination.index], result.low, lanes, destination);
  if (is_wide(formula.result)) store(wave.vector[destination.index + 1], result.high, lanes);
  if (formula.result == Type::kFlag || formula.flagged) {
    u64 mask = 0;
    for (int lane = 0; lane < wave.lanes; ++lane) mask |= u64(result.flag[lane]) << lane;
    wave.write(instruction.operands[formula.flagged], mask & lanes);
    if (instruction.opcode->traits & Opcode::kWritesExec) wave.set_exec(mask & lanes);
  }
}

void execute_lanewise(Wave& wave, const Instruction& instruction) {
  ResultLanes result;
  const u64 lanes = compute(wave, instruction, &instruction.operands[1 + instruction.opcode->formula.flagged], result);
  // Both halves of a dual-issue pair read before either writes.
  if (instruction.partner) execute_lanewise(wave, *instruction.partner);
  commit(wave, instruction, result, lanes);
}

void execute_packed(Wave& wave, const Instruction& instruction) {
  const Formula& formula = instruction.opcode->formula;
  const bool narrow = is_narrow(formula.result);
  ResultLanes results[2];
  for (int half = 0; half < 2; ++half) {
    Operand sources[kMaxSources];
    for (int i = 0; i < formula.arity; ++i) {
      Operand& source = sources[i] = instruction.operands[1 + i];
      const bool high = (half ? instruction.op_sel_hi : instruction.op_sel) >> i & 1;
      source.negate = (half ? instruction.neg_hi : instruction.neg_lo) >> i & 1;
      if (narrow) {
        source.shift = 16 * high, source.bits = 16;
      } else if (source.is_register()) {
        source.index += high, source.count = 1;
      } else if (high) {
        source.integer = wave.read(source) >> 32, source.kind = Operand::kInteger;
      }
    }
    compute(wave, instruction, sources, results[half]);
  }
  for (int half = 0; half < 2; ++half) {
    const Operand field = narrow ? Operand{.shift = u8(16 * half), .bits = 16} : Operand{};
    store(wave.vector[instruction.operands[0].index + (narrow ? 0 : half)], results[half].low, wave.exec(), field);
  }
}

u32 clamp_trait(const Formula& formula) {
  return formula.result == Type::kFloat || formula.result == Type::kHalf ? Opcode::kTakesClamp : 0;
}

}  // namespace

void VectorTable::add(std::string_view names, const Formula& formula, u32 traits, std::optional<u32> constant) const {
  table.add(names, {execute_lanewise, traits | clamp_trait(formula), formula, constant});
}

void VectorTable::add_packed(std::string_view names, const Formula& formula) const {
  table.add(names, {execute_packed, Opcode::kOwnOpSel | clamp_trait(formula), formula});
}

void VectorTable::add_comparison(const std::string& name, const Formula& formula, std::optional<u32> constant) const {
  add("v_cmp_" + name, formula, 0, constant);
  add("v_cmpx_" + name, formula, Opcode::kWritesExec, constant);
}
