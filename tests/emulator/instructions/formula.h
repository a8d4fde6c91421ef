// Turns a lambda into an opcode's arithmetic. Its signature says how operands are read and where results go:
//
//   [](u32 a, u32 b, bool carry) -> Flagged<u32>
//
// A bool is a lane's bit of a mask on the vector unit, and SCC on the scalar unit.
#pragma once

#include <type_traits>
#include <utility>

#include "core/base.h"

constexpr int kMaxSources = 4;

enum class Type : u8 { kFlag, kInt16, kHalf, kWord, kFloat, kUnsigned64, kSigned64, kDouble };

constexpr bool is_narrow(Type type) { return type == Type::kInt16 || type == Type::kHalf; }
constexpr bool is_wide(Type type) { return type >= Type::kUnsigned64; }

template <class T>
struct Flagged {
  T value;
  bool flag;
};

struct SourceLanes {
  const u32* low;
  const u32* high;
};

struct alignas(64) ResultLanes {
  u32 low[kMaxLanes], high[kMaxLanes], flag[kMaxLanes];
};

struct Formula {
  Flagged<u64> (*once)(const u64* sources);
  void (*per_lane)(const SourceLanes* sources, ResultLanes& result, int lanes);
  Type result;
  bool flagged;
  int arity;
  Type sources[kMaxSources];
};

namespace formula {

template <class T>
constexpr Type kType = std::is_same_v<T, bool>     ? Type::kFlag
                       : std::is_same_v<T, f16>    ? Type::kHalf
                       : std::is_same_v<T, float>  ? Type::kFloat
                       : std::is_same_v<T, double> ? Type::kDouble
                       : std::is_same_v<T, i64>    ? Type::kSigned64
                       : sizeof(T) == 8            ? Type::kUnsigned64
                       : sizeof(T) == 2            ? Type::kInt16
                                                   : Type::kWord;
template <class T>
constexpr Type kType<Flagged<T>> = kType<T>;

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, u64,
                                std::conditional_t<sizeof(T) == 4, u32, std::conditional_t<sizeof(T) == 2, u16, u8>>>;

template <class T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, bool>) return bits != 0;
  return __builtin_bit_cast(T, Bits<T>(bits));
}

template <class T>
Flagged<u64> to_bits(T value) {
  return {__builtin_bit_cast(Bits<T>, value), false};
}
inline Flagged<u64> to_bits(bool flag) { return {0, flag}; }
template <class T>
Flagged<u64> to_bits(Flagged<T> result) {
  return {to_bits(result.value).value, result.flag};
}

template <class T>
T lane_of(SourceLanes source, int lane) {
  return from_bits<T>(sizeof(T) == 8 ? u64(source.high[lane]) << 32 | source.low[lane] : source.low[lane]);
}

template <bool kVector, class Lambda, class Result, class... Source>
Formula describe(Result (Lambda::*)(Source...) const) {
  return []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    constexpr bool kFlagged = std::is_class_v<Result>;
    Formula formula{nullptr, nullptr, kType<Result>, kFlagged, sizeof...(Source), {kType<Source>...}};
    if constexpr (kVector) {
      formula.per_lane = [](const SourceLanes* sources, ResultLanes& __restrict result, int lanes) {
        __builtin_assume(lanes == 32 || lanes == 64);
        for (int lane = 0; lane < lanes; ++lane) {
          const auto [value, flag] = to_bits(Lambda{}(lane_of<Source>(sources[kIndex], lane)...));
          result.low[lane] = value;
          if constexpr (is_wide(kType<Result>)) result.high[lane] = value >> 32;
          if constexpr (kFlagged || kType<Result> == Type::kFlag) result.flag[lane] = flag;
        }
      };
    } else {
      formula.once = [](const u64* sources) { return to_bits(Lambda{}(from_bits<Source>(sources[kIndex])...)); };
    }
    return formula;
  }(std::index_sequence_for<Source...>{});
}

}  // namespace formula

template <class Lambda>
Formula scalar_formula(Lambda) {
  return formula::describe<false>(&Lambda::operator());
}

template <class Lambda>
Formula vector_formula(Lambda) {
  return formula::describe<true>(&Lambda::operator());
}
