// The scalar ALU.
#include "core/wave.h"
#include "instructions/numbers.h"

namespace {

void execute_scalar(Wave& wave, const Instruction& instruction) {
  const Formula& formula = instruction.opcode->formula;
  const bool compares = formula.result == Type::kFlag;
  u64 sources[kMaxSources];
  for (int i = 0; i < formula.arity; ++i) {
    const Operand& operand = instruction.operands[i + !compares];
    sources[i] = wave.read(operand, formula.sources[i]);
    if (operand.absolute) sources[i] &= 0x7fffffff;  // only v_s_* has these, on fp32
    if (operand.negate) sources[i] ^= 0x80000000;
  }
  const auto [value, flag] = formula.once(sources);
  if (!compares) wave.write(instruction.operands[0], value);
  if (compares || formula.flagged) wave.scalar[kScc] = flag;
}

template <bool kSavesOld, class Combine>
void update_exec(Wave& wave, const Instruction& instruction) {
  const u64 old = wave.exec();
  wave.set_exec(Combine{}(wave.read(instruction.operands[1]), old));
  wave.write(instruction.operands[0], kSavesOld ? old : wave.exec());
  wave.scalar[kScc] = wave.exec() != 0;
}

template <class T>
Flagged<T> nonzero(T value) {
  return {value, value != 0};
}
Flagged<u32> carried(u64 value) { return {u32(value), value >> 32 != 0}; }
Flagged<i32> overflowed(i64 value) { return {i32(value), value != i32(value)}; }

// `field` has the offset in its low bits and the width from bit 16.
template <class T>
Flagged<T> extract(T value, u32 field) {
  const int width = least<int>(field >> 16 & 0x7f, 64);
  const u64 bits = value >> (field & (8 * sizeof(T) - 1)) & low_bits(width);
  return nonzero<T>(std::is_signed_v<T> && width ? sign_extend(bits, width) : bits);
}

struct ScalarTable {
  OpcodeTable& table;

  template <class Lambda>
  void operator()(std::string_view names, Lambda lambda, std::optional<u32> constant = {}) const {
    table.add(names, {execute_scalar, 0, scalar_formula(lambda), constant});
  }
};

template <class T>
void add_bitwise(ScalarTable add, const std::string& width) {
  constexpr u32 kBitIndex = 8 * sizeof(T) - 1;
  const auto logic = [&]<class Combine>(const std::string& name, Combine) {
    add("s_" + name + width, [](T a, T b) { return nonzero<T>(Combine{}(a, b)); });
    add.table.add("s_" + name + "_saveexec" + width, {update_exec<true, Combine>});
    add.table.add("s_" + name + "_wrexec" + width, {update_exec<false, Combine>});
  };
  logic("and", [](u64 a, u64 b) { return a & b; });
  logic("or", [](u64 a, u64 b) { return a | b; });
  logic("xor", [](u64 a, u64 b) { return a ^ b; });
  logic("nand", [](u64 a, u64 b) { return ~(a & b); });
  logic("nor", [](u64 a, u64 b) { return ~(a | b); });
  logic("xnor", [](u64 a, u64 b) { return ~(a ^ b); });
  for (auto name : {"andn2", "and_not1"}) logic(name, [](u64 a, u64 b) { return a & ~b; });
  for (auto name : {"orn2", "or_not1"}) logic(name, [](u64 a, u64 b) { return a | ~b; });
  for (auto name : {"andn1", "and_not0"}) logic(name, [](u64 a, u64 b) { return ~a & b; });

  add("s_mov" + width, [](T a) { return a; });
  add("s_cmov" + width, [](T a, T old, bool scc) { return scc ? a : old; });
  add("s_cselect" + width, [](T a, T b, bool scc) { return scc ? a : b; });
  add("s_not" + width, [](T a) { return nonzero<T>(~a); });
  add("s_lshl" + width, [](T a, u32 n) { return nonzero<T>(a << (n & kBitIndex)); });
  add("s_lshr" + width, [](T a, u32 n) { return nonzero<T>(a >> (n & kBitIndex)); });
  add("s_bfm" + width, [](u32 bits, u32 n) -> T { return low_bits(bits & kBitIndex) << (n & kBitIndex); });
  add("s_brev" + width, [](T a) -> T { return __builtin_bitreverse64(a) >> (63 - kBitIndex); });
  add("s_bitset0" + width, [](u32 n, T old) -> T { return old & ~(T(1) << (n & kBitIndex)); });
  add("s_bitset1" + width, [](u32 n, T old) -> T { return old | T(1) << (n & kBitIndex); });
  add("s_bitcmp0" + width, [](T a, u32 n) -> bool { return ~a >> (n & kBitIndex) & 1; });
  add("s_bitcmp1" + width, [](T a, u32 n) -> bool { return a >> (n & kBitIndex) & 1; });
  add("s_bcnt1_i32" + width, [](T a) { return nonzero<u32>(std::popcount(a)); });
  add("s_ff1_i32" + width + ", s_ctz_i32" + width, [](T a) { return trailing_zeros(a); });
}

void add_integer(ScalarTable add) {
  add("s_movk_i32", [](i16 a) -> i32 { return a; });
  add("s_cmovk_i32", [](i16 a, i32 old, bool scc) -> i32 { return scc ? a : old; });
  add("s_add_u32, s_add_co_u32", [](u32 a, u32 b) { return carried(u64(a) + b); });
  add("s_sub_u32, s_sub_co_u32", [](u32 a, u32 b) { return carried(u64(a) - b); });
  add("s_addc_u32, s_add_co_ci_u32", [](u32 a, u32 b, bool carry) { return carried(u64(a) + b + carry); });
  add("s_subb_u32, s_sub_co_ci_u32", [](u32 a, u32 b, bool borrow) { return carried(u64(a) - b - borrow); });
  add("s_add_i32, s_add_co_i32", [](i32 a, i32 b) { return overflowed(i64(a) + b); });
  add("s_sub_i32, s_sub_co_i32", [](i32 a, i32 b) { return overflowed(i64(a) - b); });
  add("s_addk_i32, s_addk_co_i32", [](i16 a, i32 old) { return overflowed(i64(a) + old); });
  add("s_add_nc_u64", [](u64 a, u64 b) { return a + b; });
  add("s_sub_nc_u64", [](u64 a, u64 b) { return a - b; });
  add("s_mul_u64", [](u64 a, u64 b) { return a * b; });
  add("s_mul_i32", [](u32 a, u32 b) { return a * b; });
  add("s_mulk_i32", [](i16 a, u32 old) { return a * old; });
  add("s_mul_hi_u32", [](u32 a, u32 b) -> u32 { return u64(a) * b >> 32; });
  add("s_mul_hi_i32", [](i32 a, i32 b) -> i32 { return i64(a) * b >> 32; });
  for (u32 shift = 1; shift <= 4; ++shift) {
    const auto shift_and_add = [](u32 a, u32 b, u32 n) { return carried((u64(a) << n) + b); };
    add("s_lshl" + std::to_string(shift) + "_add_u32", shift_and_add, shift);
  }
  add("s_min_i32", [](i32 a, i32 b) { return Flagged{least(a, b), a < b}; });
  add("s_min_u32", [](u32 a, u32 b) { return Flagged{least(a, b), a < b}; });
  add("s_max_i32", [](i32 a, i32 b) { return Flagged{most(a, b), a > b}; });
  add("s_max_u32", [](u32 a, u32 b) { return Flagged{most(a, b), a > b}; });
  add("s_abs_i32", [](i32 a) { return nonzero(most(a, -a)); });
  add("s_absdiff_i32", [](i32 a, i32 b) { return nonzero(most(a - b, b - a)); });
  add("s_ashr_i32", [](i32 a, u32 n) { return nonzero(a >> (n & 31)); });
  add("s_ashr_i64", [](i64 a, u32 n) { return nonzero(a >> (n & 63)); });
  add("s_bfe_u32", [](u32 a, u32 field) { return extract(a, field); });
  add("s_bfe_i32", [](i32 a, u32 field) { return extract(a, field); });
  add("s_bfe_u64", [](u64 a, u32 field) { return extract(a, field); });
  add("s_bfe_i64", [](i64 a, u32 field) { return extract(a, field); });
  add("s_sext_i32_i8", [](u32 a) -> i32 { return i8(a); });
  add("s_sext_i32_i16", [](u32 a) -> i32 { return i16(a); });
  add("s_flbit_i32_b32, s_clz_i32_u32", [](u32 a) { return leading_zeros(a); });
  add("s_flbit_i32_b64, s_clz_i32_u64", [](u64 a) -> u32 { return a ? std::countl_zero(a) : -1; });
  add("s_flbit_i32, s_cls_i32", [](i32 a) { return leading_sign_bits(a); });
  add("s_pack_ll_b32_b16", [](u32 a, u32 b) { return pack(a, b); });
  add("s_pack_lh_b32_b16", [](u32 a, u32 b) { return pack(a, b >> 16); });
  add("s_pack_hl_b32_b16", [](u32 a, u32 b) { return pack(a >> 16, b); });
  add("s_pack_hh_b32_b16", [](u32 a, u32 b) { return pack(a >> 16, b >> 16); });
}

template <class T>
void add_float(ScalarTable add, const std::string& type) {
  add("s_add" + type, [](T a, T b) -> T { return a + b; });
  add("s_sub" + type, [](T a, T b) -> T { return a - b; });
  add("s_mul" + type, [](T a, T b) -> T { return a * b; });
  add("s_min_num" + type, [](T a, T b) -> T { return min_number(a, b); });
  add("s_max_num" + type, [](T a, T b) -> T { return max_number(a, b); });
  add("s_minimum" + type, [](T a, T b) -> T { return minimum(a, b); });
  add("s_maximum" + type, [](T a, T b) -> T { return maximum(a, b); });
  add("s_rndne" + type, [](T a) -> T { return __builtin_rintf(a); });
  add("s_floor" + type, [](T a) -> T { return __builtin_floorf(a); });
  add("s_ceil" + type, [](T a) -> T { return __builtin_ceilf(a); });
  add("s_trunc" + type, [](T a) -> T { return __builtin_truncf(a); });
}

void add_fp32_only(ScalarTable add) {
  add("s_fmac_f32, s_fmaak_f32, s_fmamk_f32", [](float a, float b, float c) { return __builtin_fmaf(a, b, c); });
  add("s_cvt_f32_i32", [](i32 a) { return float(a); });
  add("s_cvt_f32_u32", [](u32 a) { return float(a); });
  add("s_cvt_i32_f32", [](float a) { return truncate_to<i32>(a); });
  add("s_cvt_u32_f32", [](float a) { return truncate_to<u32>(a); });
  add("s_cvt_f16_f32", [](float a) { return f16(a); });
  add("s_cvt_f32_f16", [](f16 a) { return float(a); });
  add("s_cvt_hi_f32_f16", [](u32 a) { return float(bit_cast<f16>(u16(a >> 16))); });
  add("v_s_rcp_f32", [](float a) { return flush(1 / flush(a)); });
  add("v_s_rsq_f32", [](float a) -> float { return 1 / __builtin_sqrt(flush(a)); });
  add("v_s_sqrt_f32", [](float a) { return __builtin_sqrtf(flush(a)); });
  add("v_s_exp_f32", [](float a) { return flush(__builtin_exp2f(a)); });
  add("v_s_log_f32", [](float a) { return __builtin_log2f(flush(a)); });
}

template <class T, class Second = T>
void add_comparisons(ScalarTable add, const std::string& prefix, const std::string& type) {
  for (const auto [name, accepted] : kPredicates) {
    add(prefix + name + type, [](T a, Second b, u32 relations) { return related<T>(a, b, relations); }, accepted);
  }
}

}  // namespace

void add_scalar_opcodes(OpcodeTable& table) {
  const ScalarTable add{table};
  add_bitwise<u32>(add, "_b32");
  add_bitwise<u64>(add, "_b64");
  add_integer(add);
  add_float<float>(add, "_f32");
  add_float<f16>(add, "_f16");
  add_fp32_only(add);
  add_comparisons<i32>(add, "s_cmp_", "_i32");
  add_comparisons<u32>(add, "s_cmp_", "_u32");
  add_comparisons<u64>(add, "s_cmp_", "_u64");
  add_comparisons<float>(add, "s_cmp_", "_f32");
  add_comparisons<f16>(add, "s_cmp_", "_f16");
  add_comparisons<i32, i16>(add, "s_cmpk_", "_i32");
  add_comparisons<u32, u16>(add, "s_cmpk_", "_u32");
}
