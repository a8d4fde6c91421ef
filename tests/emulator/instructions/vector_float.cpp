// The vector ALU's floating-point opcodes, in the mode that HIP kernels run in: round to even, keep denormals.
#include "instructions/vector.h"

namespace {

constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");

int exponent_field(float x) { return bit_cast<u32>(x) >> 23 & 0xff; }

// IEEE division is a Newton iteration between these three. The first scales an operand so that no step overflows or
// goes denormal, and flags a quotient that the second has to scale back.
Flagged<float> scale_for_division(float x, float denominator, float numerator) {
  if (numerator == 0 || denominator == 0) return {kNan, false};
  const bool tiny_reciprocal = is_denormal(1.0 / denominator);
  const bool tiny_quotient = is_denormal(double(numerator) / denominator);
  if (exponent_field(numerator) - exponent_field(denominator) >= 96) return {x == denominator ? x * 0x1p64f : x, true};
  if (is_denormal(denominator)) return {x * 0x1p64f, false};
  if (tiny_reciprocal && tiny_quotient) return {x == denominator ? x * 0x1p-64f : x, true};
  if (tiny_reciprocal) return {x * 0x1p-64f, false};
  if (tiny_quotient) return {x == numerator ? x * 0x1p64f : x, true};
  return {exponent_field(numerator) <= 23 ? x * 0x1p64f : x, false};
}

float finish_division(float a, float b, float c, bool scaled) {
  return scaled ? __builtin_fma(a, b, c) * (exponent_field(c) >= 127 ? 0x1p64 : 0x1p-64) : __builtin_fmaf(a, b, c);
}

float fix_up_division(float quotient, float denominator, float numerator) {
  const auto is_special = [](float x) { return x == 0 || !__builtin_isfinite(x); };
  if (is_special(numerator) || is_special(denominator)) return numerator / denominator;
  const float sign = (numerator < 0) != (denominator < 0) ? -1 : 1;
  if (exponent_field(numerator) - exponent_field(denominator) < -150) return sign * 0;
  return __builtin_copysignf(__builtin_isfinite(quotient) ? quotient : kInfinity, sign);
}

// The mask's bits: signalling NaN, quiet NaN, then infinity, normal, denormal and zero from negative to positive.
template <int kExponentBits, int kFractionBits>
bool is_in_class(u32 bits, u32 classes) {
  const u32 exponent = bits >> kFractionBits & low_bits(kExponentBits), fraction = bits & low_bits(kFractionBits);
  const bool top = exponent == low_bits(kExponentBits), negative = bits >> (kExponentBits + kFractionBits);
  const int size = top ? 3 : exponent ? 2 : fraction ? 1 : 0;
  return classes >> (top && fraction ? fraction >> (kFractionBits - 1) : negative ? 5 - size : 6 + size) & 1;
}

template <class T>
void add_arithmetic(VectorTable add, const std::string& type) {
  // "min min_num" becomes "v_min_f32, v_min_num_f32".
  const auto named = [&](const char* prefix, std::string_view stems) {
    std::string names = prefix;
    for (char letter : stems) names += letter == ' ' ? type + ", " + prefix : std::string(1, letter);
    return names + type;
  };
  const auto plain = [&](const char* stems, auto lambda) { add(named("v_", stems), lambda); };
  const auto packed = [&](const char* stems, auto lambda) {
    add.and_packed(named("v_", stems), named("v_pk_", stems), lambda);
  };
  packed("add", [](T a, T b) -> T { return a + b; });
  packed("mul", [](T a, T b) -> T { return a * b; });
  plain("sub", [](T a, T b) -> T { return a - b; });
  plain("subrev", [](T a, T b) -> T { return b - a; });
  packed("fma fmac fmaak fmamk",
         [](T a, T b, T c) -> T { return sizeof(T) == 2 ? __builtin_fma(a, b, c) : __builtin_fmaf(a, b, c); });
  packed("min min_num", [](T a, T b) -> T { return min_number(a, b); });
  packed("max max_num", [](T a, T b) -> T { return max_number(a, b); });
  packed("minimum", [](T a, T b) -> T { return minimum(a, b); });
  packed("maximum", [](T a, T b) -> T { return maximum(a, b); });
  plain("min3 min3_num", [](T a, T b, T c) -> T { return min_number(min_number(a, b), c); });
  plain("max3 max3_num", [](T a, T b, T c) -> T { return max_number(max_number(a, b), c); });
  plain("med3 med3_num", [](T a, T b, T c) -> T { return median_number(a, b, c); });
  plain("minmax minmax_num", [](T a, T b, T c) -> T { return max_number(min_number(a, b), c); });
  plain("maxmin maxmin_num", [](T a, T b, T c) -> T { return min_number(max_number(a, b), c); });
  packed("minimum3", [](T a, T b, T c) -> T { return minimum(minimum(a, b), c); });
  packed("maximum3", [](T a, T b, T c) -> T { return maximum(maximum(a, b), c); });
  plain("minimummaximum", [](T a, T b, T c) -> T { return maximum(minimum(a, b), c); });
  plain("maximumminimum", [](T a, T b, T c) -> T { return minimum(maximum(a, b), c); });
  plain("div_fixup", [](T q, T d, T n) -> T { return fix_up_division(q, d, n); });
  plain("rndne", [](T a) -> T { return __builtin_rintf(a); });
  plain("floor", [](T a) -> T { return __builtin_floorf(a); });
  plain("ceil", [](T a) -> T { return __builtin_ceilf(a); });
  plain("trunc", [](T a) -> T { return __builtin_truncf(a); });

  // The hardware's are within one unit in the last place of these.
  plain("rcp rcp_iflag", [](T a) -> T { return flush(1 / flush(a)); });
  plain("rsq", [](T a) -> T { return 1 / __builtin_sqrt(flush(a)); });
  plain("sqrt", [](T a) -> T { return __builtin_sqrtf(flush(a)); });
  plain("exp", [](T a) -> T { return flush(__builtin_exp2f(a)); });
  plain("log", [](T a) -> T { return __builtin_log2f(flush(a)); });
  add.comparisons<T>(type);
}

void add_fp32_only(VectorTable add) {
  add("v_mad_f32, v_mac_f32, v_madak_f32, v_madmk_f32",
      [](float a, float b, float c) { return flush(flush(flush(a) * flush(b)) + flush(c)); });
  add("v_ldexp_f32", [](float a, i32 n) { return __builtin_ldexpf(a, n); });
  add("v_frexp_mant_f32", [](float a) {
    int exponent;
    return __builtin_frexpf(a, &exponent);
  });
  add("v_frexp_exp_i32_f32", [](float a) { return a == 0 || !__builtin_isfinite(a) ? 0 : __builtin_ilogbf(a) + 1; });
  add("v_div_scale_f32", [](float x, float d, float n) { return scale_for_division(x, d, n); });
  add("v_div_fmas_f32", [](float a, float b, float c, bool scaled) { return finish_division(a, b, c, scaled); });

  constexpr u32 kMixed = Opcode::kMixed | Opcode::kOwnOpSel;
  const auto to_half = [](float a, float b, float c) -> f16 { return __builtin_fmaf(a, b, c); };
  add("v_fma_mix_f32", [](float a, float b, float c) { return __builtin_fmaf(a, b, c); }, kMixed);
  add("v_fma_mixlo_f16", to_half, kMixed);
  add("v_fma_mixhi_f16", to_half, kMixed | Opcode::kWritesHigh);
}

void add_conversions(VectorTable add) {
  add("v_cvt_f32_i32", [](i32 a) { return float(a); });
  add("v_cvt_f32_u32", [](u32 a) { return float(a); });
  add("v_cvt_i32_f32", [](float a) { return truncate_to<i32>(a); });
  add("v_cvt_u32_f32", [](float a) { return truncate_to<u32>(a); });
  for (u32 byte = 0; byte < 4; ++byte) {
    add("v_cvt_f32_ubyte" + std::to_string(byte), [](u32 a, u32 n) { return float(a >> 8 * n & 0xff); }, 0, byte);
  }
  add("v_cvt_f16_f32", [](float a) { return f16(a); });
  add("v_cvt_f32_f16", [](f16 a) { return float(a); });
  add("v_cvt_f16_i16", [](i16 a) { return f16(a); });
  add("v_cvt_f16_u16", [](u16 a) { return f16(a); });
  add("v_cvt_i16_f16", [](f16 a) { return truncate_to<i16>(a); });
  add("v_cvt_u16_f16", [](f16 a) { return truncate_to<u16>(a); });
  add("v_pack_b32_f16", [](f16 a, f16 b) { return pack_halves(a, b); });
  add("v_cvt_pk_f16_f32", [](float a, float b) { return pack_halves(a, b); });
  add("v_cvt_f32_bf16", [](u16 a) { return from_bf16(a); });
  add("v_cvt_pk_bf16_f32", [](float a, float b) { return pack(to_bf16(a), to_bf16(b)); });
}

template <bool kFnuz>
void add_fp8_conversions(VectorTable add, const std::string& variant) {
  add("v_cvt_f32_fp8" + variant, [](u32 a) { return from_fp8<kFnuz>(a); });
  add("v_cvt_pk_f32_fp8" + variant,
      [](u32 a) { return u64(bit_cast<u32>(from_fp8<kFnuz>(a >> 8))) << 32 | bit_cast<u32>(from_fp8<kFnuz>(a)); });
  add("v_cvt_pk_fp8_f32" + variant, [](float a, float b) -> u16 { return to_fp8<kFnuz>(a) | to_fp8<kFnuz>(b) << 8; });
}

}  // namespace

void add_vector_float_opcodes(OpcodeTable& table) {
  const VectorTable add{table};
  add_arithmetic<float>(add, "_f32");
  add_arithmetic<f16>(add, "_f16");
  add_fp32_only(add);
  add_conversions(add);
  add_fp8_conversions<false>(add, "");
  add_fp8_conversions<true>(add, " fnuz");
  add.add_comparison("class_f32",
                     vector_formula([](float a, u32 classes) { return is_in_class<8, 23>(bit_cast<u32>(a), classes); }),
                     {});
  add.add_comparison("class_f16",
                     vector_formula([](f16 a, u32 classes) { return is_in_class<5, 10>(bit_cast<u16>(a), classes); }),
                     {});
}
