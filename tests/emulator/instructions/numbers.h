// Arithmetic that the scalar, vector and matrix units share, where it differs from the host's.
#pragma once

#include <limits>

#include "core/base.h"

template <class T>
T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T most(T a, T b) {
  return a > b ? a : b;
}
template <class T>
T median(T a, T b, T c) {
  return most(least(a, b), least(most(a, b), c));
}

template <class T>
T saturate(i64 value) {
  return median<i64>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
}

// Float to integer conversions saturate, and turn NaN into 0.
template <class T>
T truncate_to(double value) {
  return value != value ? 0 : T(median<double>(value, std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
}

// These drop a NaN operand and put -0 below +0.
inline float min_number(float a, float b) { return a < b || b != b || (a == b && bit_cast<i32>(a) < 0) ? a : b; }
inline float max_number(float a, float b) { return a > b || b != b || (a == b && bit_cast<i32>(b) < 0) ? a : b; }
inline float median_number(float a, float b, float c) {
  if (a != a || b != b || c != c) return min_number(min_number(a, b), c);
  return max_number(min_number(a, b), min_number(max_number(a, b), c));
}

// These pass a NaN operand on.
inline float minimum(float a, float b) { return a != a || b != b ? a + b : min_number(a, b); }
inline float maximum(float a, float b) { return a != a || b != b ? a + b : max_number(a, b); }

inline bool is_denormal(double x) { return x != 0 && __builtin_fabs(x) < 0x1p-126; }

// The transcendental unit and the unfused multiply-add have no denormals.
inline float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

inline u32 leading_zeros(u32 x) { return x ? std::countl_zero(x) : -1; }
inline u32 trailing_zeros(u64 x) { return x ? std::countr_zero(x) : -1; }
inline u32 leading_sign_bits(i32 x) { return leading_zeros(x < 0 ? ~x : x); }

// A comparison opcode is the set of relations that it accepts.
enum Relation : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
bool related(T a, T b, u32 accepted) {
  return accepted & (a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered);
}

struct Predicate {
  const char* name;
  u32 accepted;
};
constexpr Predicate kPredicates[] = {
    {"lt", kLess},
    {"eq", kEqual},
    {"le", kLess | kEqual},
    {"gt", kGreater},
    {"lg", kLess | kGreater},
    {"ne", kLess | kGreater},
    {"ge", kGreater | kEqual},
    {"o", kLess | kEqual | kGreater},
    {"u", kUnordered},
    {"nge", kUnordered | kLess},
    {"nlg", kUnordered | kEqual},
    {"ngt", kUnordered | kLess | kEqual},
    {"nle", kUnordered | kGreater},
    {"neq", kUnordered | kLess | kGreater},
    {"nlt", kUnordered | kGreater | kEqual},
};

inline float from_bf16(u16 bits) { return bit_cast<float>(u32(bits) << 16); }

inline u16 to_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 pack(u16 low, u16 high) { return low | u32(high) << 16; }
inline u32 pack_halves(f16 low, f16 high) { return pack(bit_cast<u16>(low), bit_cast<u16>(high)); }

// Free of branches and tables, so that the matrix instructions can decode whole registers with SIMD.
template <bool kFnuz>
float from_fp8(u32 byte) {
  const i32 magnitude = byte & 0x7f;
  const float normal = bit_cast<float>((magnitude << 20) + ((kFnuz ? 119 : 120) << 23));
  const float value = magnitude < 8 ? magnitude * (kFnuz ? 0x1p-10f : 0x1p-9f) : normal;
  const bool is_nan = kFnuz ? (byte & 0xff) == 0x80 : magnitude == 0x7f;
  return is_nan ? __builtin_nanf("") : bit_cast<float>(bit_cast<u32>(value) | (byte & 0x80) << 24);
}

// Rounds to even. As on the hardware in its default mode, overflow gives NaN: a kernel must clamp first.
template <bool kFnuz>
u32 to_fp8(float x) {
  const u32 sign = bit_cast<u32>(x) >> 24 & 0x80;
  const float magnitude = __builtin_fabsf(x) * (kFnuz ? 2 : 1);
  const u32 bits = bit_cast<u32>(magnitude);
  const u32 code = magnitude < 0x1p-6f ? u32(__builtin_rintf(magnitude * 0x1p9f))
                                       : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  if (kFnuz) return code > 0x7f ? 0x80 : code == 0 ? 0 : sign | code;
  return sign | least(code, 0x7fu);
}
