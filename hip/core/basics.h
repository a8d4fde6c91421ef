// Types and helpers that need nothing from a vendor.
#pragma once

#define BIMETAL_INLINE __device__ inline __attribute__((always_inline))

namespace bimetal {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Values that move to or from memory in one access, or in 16-byte accesses if there are more.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

template <bool kCondition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, class Then, class Else>
using Either = typename Choice<kCondition, Then, Else>::Type;

template <class A, class B>
constexpr bool kAreSame = false;
template <class A>
constexpr bool kAreSame<A, A> = true;

template <class To, class From>
BIMETAL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {  // NVRTC has no __builtin_memcpy, and both compilers define this
    From from;
    To to;
  } both{from};
  return both.to;
}

template <class T>
__host__ BIMETAL_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
__host__ BIMETAL_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}
__host__ BIMETAL_INLINE constexpr int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
__host__ BIMETAL_INLINE constexpr int gcd(int a, int b) {
  int divisor = lesser(a, b);
  while (a % divisor || b % divisor) --divisor;
  return divisor;
}

BIMETAL_INLINE bool rarely(bool condition) { return __builtin_expect(condition, false); }

// Ends one of several similar branches. Otherwise the compiler may merge them into one that indexes its operands,
// which moves those from registers to memory.
template <int kBranch>
BIMETAL_INLINE void keep_apart() {
  asm volatile("" ::"n"(kBranch));
}

struct Point {
  int row, col;
  BIMETAL_INLINE constexpr Point operator+(Point other) const { return {row + other.row, col + other.col}; }
};

}  // namespace bimetal
