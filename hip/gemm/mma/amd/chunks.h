// The instructions that move 16-byte chunks from global memory to LDS, and that order them.
#pragma once

#include "hip/gemm/config.h"

namespace bimetal {

using Words = Vector<u32, 4>;

// gfx942 reads a byte as e4m3fnuz: half the value that e4m3fn gives it, apart from -0 and NaN.
constexpr bool kRecodesToFnuz = kComputesInFnuz && kOperandType == DType::kFloat8E4m3fn;

// Older compilers have no builtin for this.
__device__ Words buffer_load(Words buffer, u32 offset, u32 scalar_offset,
                             u32 cache_policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");

// The same for every lane. Unless `wanted`, loads from it give zeros and touch no memory, without a branch.
BIMETAL_INLINE Words buffer_if(bool wanted, const u8* origin) {
#ifdef __GFX9__
  constexpr u32 kRawWords = 0x00020000;  // 32-bit format
#else
  constexpr u32 kRawWords = 0x31004000;  // the same, and bounds that are checked in bytes
#endif
  constexpr u32 kReach = 0xfffffff0;  // not all ones, which the compiler would select in a vector register
  const u64 address = reinterpret_cast<u64>(origin);  // of 48 bits, which leaves the stride above it 0
  return {u32(address), u32(address >> 32), wanted ? kReach : 0, kRawWords};
}

BIMETAL_INLINE Words load_chunk(Words buffer, u32 offset) { return buffer_load(buffer, offset, 0, 0); }

// The lanes' chunks land side by side, from `to` on. Given the builtin, the compiler would wait for them before every
// read of LDS. It does not look into assembly, so the s_nop covers its own last writes to m0 and to `buffer`.
BIMETAL_INLINE void start_chunks_to_lds(u8* to, Words buffer, u32 offset) {
#ifdef __gfx950__
  const u32 address = reinterpret_cast<u64>(to);  // a pointer's low word is its place in LDS
  asm volatile("s_nop 4\nbuffer_load_dwordx4 %0, %1, 0 offen lds" ::"v"(offset), "s"(buffer), "{m0}"(address)
               : "memory");
#endif
}
template <int kStillInFlight>
BIMETAL_INLINE void await_chunks_to_lds() {
  asm volatile("s_waitcnt vmcnt(%0)" ::"n"(lesser(kStillInFlight, 63)) : "memory");
}

// Reads only `bytes`, and fills the rest with zeros.
BIMETAL_INLINE Words load_partial_chunk(const u8* from, int bytes) {
  Words chunk = 0;
#pragma unroll 1
  for (int i = bytes - 1; i >= 0; --i) chunk = chunk << 8 | Words{from[i], chunk.x >> 24, chunk.y >> 24, chunk.z >> 24};
  return chunk;
}

// Turns -0 (0x80) into 0, and NaN (0x7f, 0xff) into 0x80. Adding to a byte's magnitude carries into its top bit.
#ifdef __gfx942__
BIMETAL_INLINE Words recode_to_fnuz(Words bytes) {
  constexpr u32 kSigns = 0x80808080;
  Words magnitudes = bytes & ~kSigns;
  pin(magnitudes);  // or the compiler would rewrite the next line as more instructions
  bytes = (bytes & (magnitudes + ~kSigns)) | magnitudes;
  const Words carries = magnitudes + 0x01010101;
  if (rarely(__builtin_amdgcn_ballot_w64((carries.x | carries.y | carries.z | carries.w) & kSigns))) {
    Words nans = carries & kSigns;
    pin(nans);  // or the compiler would run this branch every time
    bytes = (bytes & ~(nans - (nans >> 7))) | nans;
  }
  return bytes;
}
#endif

BIMETAL_INLINE void store_chunk(u8* to, Words chunk) {
#ifdef __gfx942__
  if constexpr (kRecodesToFnuz) chunk = recode_to_fnuz(chunk);
#endif
  *reinterpret_cast<Words*>(to) = chunk;
}

// Left alone, the compiler gathers the loads at the end of the loop, and reads LDS only when it needs the value.
BIMETAL_INLINE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// That binds only what the compiler has left in place. It may first move arithmetic down to its use, a step or a lap
// later, and run out of registers for the operands.
template <class T>
BIMETAL_INLINE void compute_by_now(T value) {
  asm volatile("" ::"v"(value));
}

// A barrier for LDS alone. The fences of __syncthreads() would also wait for global loads.
BIMETAL_INLINE void sync_lds() {
  asm volatile("" ::: "memory");
#if defined(__GFX9__)
  __builtin_amdgcn_s_waitcnt(0xc07f);  // lgkmcnt(0)
#elif defined(__GFX11__)
  __builtin_amdgcn_s_waitcnt(0xfc07);
#else
  asm volatile("s_wait_dscnt 0" ::: "memory");
#endif
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
}

}  // namespace bimetal
