// Number types, the modelled chips, and the fault that ends a launch.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>

using i8 = int8_t;
using u8 = uint8_t;
using i16 = int16_t;
using u16 = uint16_t;
using i32 = int32_t;
using u32 = uint32_t;
using i64 = int64_t;
using u64 = uint64_t;
using f16 = _Float16;
using std::bit_cast;

constexpr int kMaxLanes = 64;

// Fills whatever a kernel has not written. It is a NaN as fp32, bf16, fp16 and e4m3fn, and a large integer.
constexpr u32 kPoison = 0x7fff7fff;

struct Target {
  const char* name;
  u32 elf_machine;
  int generation;
  int minor;
  int lanes;
  int compute_units;
  int chiplets;
  u32 lds_bytes;
  bool fnuz;  // FP8 means e4m3fnuz, not e4m3fn
};

struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

constexpr u64 low_bits(int count) { return count >= 64 ? ~u64(0) : (u64(1) << count) - 1; }
constexpr i64 sign_extend(u64 value, int bits) { return i64(value << (64 - bits)) >> (64 - bits); }

template <class Visit>
void for_each_lane(u64 mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}
