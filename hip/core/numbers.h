// Storage types, and conversions that round the same way on every vendor: to nearest, ties to even.
#pragma once

#include "hip/core/args.h"
#include "hip/core/platform.h"

namespace bimetal {

struct Bfloat16 {
  u16 bits;
};
struct Float16 {
  u16 bits;
};
template <bool kFnuz>
struct Float8 {
  // e4m3fnuz has an exponent bias one higher than e4m3fn's, and its NaN where e4m3fn has -0.
  static constexpr u32 kBias = kFnuz ? 8 : 7, kNan = kFnuz ? 0x80 : 0x7f;
  static constexpr float kMax = kFnuz ? 240 : 448;
  u8 bits;
};
using E4m3fn = Float8<false>;
using E4m3fnuz = Float8<true>;

template <DType kType>
using FloatType = Either<kType == DType::kFloat32, float, Either<kType == DType::kBfloat16, Bfloat16, Float16>>;

BIMETAL_INLINE u32 operator/(u32 x, Divisor divisor) { return u64(x) * divisor.multiplier >> divisor.shift; }
BIMETAL_INLINE u32 operator%(u32 x, Divisor divisor) { return x - x / divisor * divisor.value; }

BIMETAL_INLINE float quiet_nan() { return bit_cast<float>(0x7fc00000); }
BIMETAL_INLINE u32 magnitude_bits(float x) { return bit_cast<u32>(x) & 0x7fffffff; }

// Unlike fminf and fmaxf, this keeps NaN.
BIMETAL_INLINE float clamped(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

// A scale of next to nothing becomes 1, so that zeros stay zeros.
BIMETAL_INLINE float usable_scale(float scale) { return scale < 0x1p-126f ? 1 : scale; }

BIMETAL_INLINE float to_float(float x) { return x; }
BIMETAL_INLINE float to_float(i32 x) { return float(x); }
BIMETAL_INLINE float to_float(i8 x) { return float(x); }
BIMETAL_INLINE float to_float(Bfloat16 x) { return bit_cast<float>(u32(x.bits) << 16); }
BIMETAL_INLINE float to_float(Float16 x) { return float16_to_float(x.bits); }
template <bool kFnuz>
BIMETAL_INLINE float to_float(Float8<kFnuz> x) {
  if ((kFnuz ? x.bits : x.bits & 0x7f) == x.kNan) return quiet_nan();
  // As a float16 with the same mantissa and exponent field, the value is off by the difference of the biases.
  return float16_to_float((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7) * (1 << (15 - x.kBias));
}

// Saturates, infinities too.
template <bool kFnuz>
BIMETAL_INLINE u32 round_to_float8(float x) {
  using Format = Float8<kFnuz>;
  constexpr u32 kLeastExponent = (128 - Format::kBias) << 23;
  const u32 magnitude = lesser(magnitude_bits(x), bit_cast<u32>(Format::kMax));
  const u32 exponent = greater(magnitude & 0x7f800000, kLeastExponent);
  // Adding a number 2^20 times larger leaves three mantissa bits, and the adder does the rounding.
  const u32 large = exponent + (20 << 23);
  const u32 steps = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(large)) - large;
  const u32 code = steps + ((exponent - kLeastExponent) >> 20);
  const u32 sign = kFnuz && code == 0 ? 0 : bit_cast<u32>(x) >> 24 & 0x80;
  return x != x ? Format::kNan : code | sign;
}

// Two values as two adjacent Ts, since that is what the hardware converts at once. The first argument picks T.
BIMETAL_INLINE u64 round_pair(float, float x, float y) { return bit_cast<u64>(Pack<float, 2>{x, y}); }
BIMETAL_INLINE u32 round_pair(Bfloat16, float x, float y) { return round_to_bfloat16_pair(x, y); }
BIMETAL_INLINE u32 round_pair(Float16, float x, float y) { return round_to_float16_pair(x, y); }
BIMETAL_INLINE u16 round_pair(i8, float x, float y) { return round_to_int8_pair(x, y); }
template <bool kFnuz>
BIMETAL_INLINE u16 round_pair(Float8<kFnuz>, float x, float y) {
  if constexpr (kConvertsToE4m3fn && !kFnuz) return round_to_e4m3fn_pair(x, y);
  return round_to_float8<kFnuz>(x) | round_to_float8<kFnuz>(y) << 8;
}

// The bits of kCount adjacent Ts.
template <class T, int kCount>
BIMETAL_INLINE auto round_run(const float* values) {
  if constexpr (kCount == 1) {
    return T{bit_cast<Pack<T, 2>>(round_pair(T{}, values[0], 0.0f)).at[0]};
  } else {
    Pack<decltype(round_pair(T{}, 0.0f, 0.0f)), kCount / 2> run;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) run.at[i] = round_pair(T{}, values[2 * i], values[2 * i + 1]);
    return run;
  }
}

template <int kCount, class T>
BIMETAL_INLINE void store_run(T* to, const float* values) {
  auto run = round_run<T, kCount>(values);
  *reinterpret_cast<decltype(run)*>(to) = run;
}

template <class T>
BIMETAL_INLINE T load_or_zero(const T* from, bool exists) {
  T value{};
  if (exists) value = *from;
  return value;
}

// Each of these calls `visit` with a value of the type that `dtype` names, so that a loop branches once, outside.
template <class Visit>
BIMETAL_INLINE void visit_float_type(DType dtype, Visit visit) {
  if (dtype == DType::kBfloat16) return visit(Bfloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  visit(float{});
}

template <class Visit>
BIMETAL_INLINE void visit_byte_type(DType dtype, Visit visit) {
  if (dtype == DType::kInt8) return visit(i8{});
  if constexpr (kComputesInFnuz) {
    if (dtype == DType::kFloat8E4m3fnuz) return visit(E4m3fnuz{});
  }
  visit(E4m3fn{});
}

template <class Visit>
BIMETAL_INLINE void visit_type(DType dtype, Visit visit) {
  if (dtype <= DType::kFloat16) return visit_float_type(dtype, visit);
  visit_byte_type(dtype, visit);
}

BIMETAL_INLINE float element_of(const Coefficients& from, i64 row, i64 group) {
  float value = from.value;
  if (from.data) {
    const i64 offset = row * from.stride + group * from.group_stride;
    visit_float_type(from.dtype,
                     [&](auto type) { value = to_float(static_cast<const decltype(type)*>(from.data)[offset]); });
  }
  return value;
}

// It never branches, so that several can be in flight.
template <class Word = i32>
BIMETAL_INLINE i64 element_of(const Indices& from, i64 index, int choice = 0) {
  const Word* words =
      static_cast<const Word*>(from.data) + ((index * from.stride + choice * from.choice_stride) << from.is_wide);
  const i32 low = words[0], last = words[from.is_wide];
  return u64(from.is_wide ? last : low >> 31) << 32 | u32(low);
}

BIMETAL_INLINE bool is_below(i64 index, int count) { return u64(index) < u64(count); }

}  // namespace bimetal
