// wgmma: four warps multiply 64 tokens by kWarpN weight rows, 32 bytes of K at a time, out of shared memory.
#pragma once

#include "hip/gemm/config.h"

namespace bimetal {

// Describes an operand made of groups of 8 rows. Swizzled rows are 128 bytes long; otherwise a row is cut into 16-byte
// chunks, kChunkBytes apart. Addresses count 16 bytes, and never carry out of their 14 bits.
template <bool kSwizzled, u32 kChunkBytes = 16>
struct Descriptor {
  i32 low;

  static BIMETAL_INLINE Descriptor of(const void* rows) {
    return {i32((shared_address(rows) & 0x3ffff) / 16 | kChunkBytes / 16 << 16)};
  }
  BIMETAL_INLINE Descriptor advanced(int count, u32 bytes) const { return {low + count * i32(bytes / 16)}; }
  BIMETAL_INLINE u64 at_chunk(int chunk) const {
    constexpr u32 kGroupBytes = 8 * (kSwizzled ? 128 : 16);
    return u64(kGroupBytes / 16 | u32(kSwizzled) << 30) << 32 | u32(advanced(chunk, kChunkBytes).low);
  }
};

BIMETAL_INLINE void begin_wgmma_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
BIMETAL_INLINE void end_wgmma_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
BIMETAL_INLINE void await_wgmma_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma finishes later. This keeps uses of its sums on their side of a wait.
BIMETAL_INLINE void pin_sums(Sum* sums) {
#pragma unroll
  for (int i = 0; i < kWarpN / 2; ++i) pin(sums[i]);
}

// Inline assembly must number every register. Operand 3 is the first sum, and these list the others for each width.
// clang-format off
#define BIMETAL_SUMS_16(F) F(4) F(5) F(6) F(7) F(8) F(9) F(10)
#define BIMETAL_SUMS_32(F) BIMETAL_SUMS_16(F) F(11) F(12) F(13) F(14) F(15) F(16) F(17) F(18)
#define BIMETAL_SUMS_48(F) BIMETAL_SUMS_32(F) F(19) F(20) F(21) F(22) F(23) F(24) F(25) F(26)
#define BIMETAL_SUMS_64(F) BIMETAL_SUMS_48(F) F(27) F(28) F(29) F(30) F(31) F(32) F(33) F(34)
#define BIMETAL_SUMS_80(F) BIMETAL_SUMS_64(F) F(35) F(36) F(37) F(38) F(39) F(40) F(41) F(42)
#define BIMETAL_SUMS_96(F) BIMETAL_SUMS_80(F) F(43) F(44) F(45) F(46) F(47) F(48) F(49) F(50)
#define BIMETAL_SUMS_112(F) BIMETAL_SUMS_96(F) F(51) F(52) F(53) F(54) F(55) F(56) F(57) F(58)
#define BIMETAL_SUMS_128(F) BIMETAL_SUMS_112(F) F(59) F(60) F(61) F(62) F(63) F(64) F(65) F(66)
#define BIMETAL_SUMS_144(F) BIMETAL_SUMS_128(F) F(67) F(68) F(69) F(70) F(71) F(72) F(73) F(74)
#define BIMETAL_SUMS_160(F) BIMETAL_SUMS_144(F) F(75) F(76) F(77) F(78) F(79) F(80) F(81) F(82)
#define BIMETAL_SUMS_176(F) BIMETAL_SUMS_160(F) F(83) F(84) F(85) F(86) F(87) F(88) F(89) F(90)
#define BIMETAL_SUMS_192(F) BIMETAL_SUMS_176(F) F(91) F(92) F(93) F(94) F(95) F(96) F(97) F(98)
#define BIMETAL_SUMS_208(F) BIMETAL_SUMS_192(F) F(99) F(100) F(101) F(102) F(103) F(104) F(105) F(106)
#define BIMETAL_SUMS_224(F) BIMETAL_SUMS_208(F) F(107) F(108) F(109) F(110) F(111) F(112) F(113) F(114)
#define BIMETAL_SUMS_240(F) BIMETAL_SUMS_224(F) F(115) F(116) F(117) F(118) F(119) F(120) F(121) F(122)
#define BIMETAL_SUMS_256(F) BIMETAL_SUMS_240(F) F(123) F(124) F(125) F(126) F(127) F(128) F(129) F(130)

#define BIMETAL_NAME(i) ", %" #i
#define BIMETAL_INT(i) , "+r"(sums[i - 3])
#define BIMETAL_FLOAT(i) , "+f"(sums[i - 3])
#define BIMETAL_WGMMA_OF_WIDTH(n, types, negations, BIND)                                          \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n "k32." \
               types " {%3" BIMETAL_SUMS_##n(BIMETAL_NAME) "}, %0, %1, p" negations "; }"          \
               : "+l"(tokens), "+l"(weights), "+r"(accumulate) BIND(3) BIMETAL_SUMS_##n(BIND))
#define BIMETAL_ISSUE(n, ...) BIMETAL_WGMMA_OF_WIDTH(n, __VA_ARGS__)
// clang-format on

BIMETAL_INLINE void wgmma(i32* sums, u64 tokens, u64 weights, u32 accumulate) {
  BIMETAL_ISSUE(BIMETAL_WARP_N, "s32.s8.s8", "", BIMETAL_INT);
}
BIMETAL_INLINE void wgmma(float* sums, u64 tokens, u64 weights, u32 accumulate) {
  BIMETAL_ISSUE(BIMETAL_WARP_N, "f32.e4m3.e4m3", ", 1, 1", BIMETAL_FLOAT);
}

}  // namespace bimetal
