// Moving 16-byte chunks from global memory to LDS. They pass through registers, which allows 16 bytes a lane on every
// chip and lets gfx942 recode FP8 on the way.
#pragma once

#include "hip/gemm/config.h"

namespace bimetal {

using Words = Vector<u32, 4>;

// gfx942 reads a byte as e4m3fnuz: half the value that e4m3fn gives it, apart from -0 and NaN.
constexpr bool kRecodesToFnuz = kComputesInFnuz && kOperandType == DType::kFloat8E4m3fn;

// Older compilers have no builtin for this.
__device__ Words buffer_load(Words buffer, u32 offset, u32 scalar_offset,
                             u32 cache_policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");

// Unless `wanted`, gives zeros and touches no memory, without a branch. Only `offset` may differ between lanes.
BIMETAL_INLINE Words load_chunk_if(bool wanted, const u8* origin, u32 offset) {
#ifdef __GFX9__
  constexpr u32 kRawWords = 0x00020000;  // 32-bit format
#else
  constexpr u32 kRawWords = 0x31004000;  // the same, and bounds that are checked in bytes
#endif
  constexpr u32 kReach = 0xfffffff0;  // not all ones, which the compiler would select in a vector register
  const u64 address = reinterpret_cast<u64>(origin);
  return buffer_load(Words{u32(address), u32(address >> 32) & 0xffff, wanted ? kReach : 0, kRawWords}, offset, 0, 0);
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

BIMETAL_INLINE void await_global_loads() {
#if defined(__GFX9__)
  __builtin_amdgcn_s_waitcnt(0x0f70);  // vmcnt(0)
#elif defined(__GFX11__)
  __builtin_amdgcn_s_waitcnt(0x03f7);
#else
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
#endif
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
