// HIP on NVIDIA. The two languages agree on kernels, so this adds only the primitives that hip/core/amd/primitives.h
// also has.
#pragma once

#include "hip/core/basics.h"

// Keeps a kernel's argument where the copy engine can read the tensor maps in it.
#define BIMETAL_GRID_CONSTANT __grid_constant__
#define BIMETAL_OFFSET_OF(Struct, field) ((size_t)__INTADDR__(&((Struct*)0)->field))
// An SM of sm_107 holds only 1024 threads, and the assembler ignores bounds that ask for more.
#define BIMETAL_LAUNCH_BOUNDS(threads, blocks_per_sm) \
  __launch_bounds__(threads,                          \
                    __CUDA_ARCH__ == 1070 && (threads) * (blocks_per_sm) > 1024 ? 1024 / (threads) : blocks_per_sm)

namespace bimetal {

constexpr int kWarpSize = 32;
constexpr bool kConvertsToE4m3fn = __CUDA_ARCH__ >= 890, kComputesInFnuz = false;
constexpr bool kLoadsPassBranches = true;  // the assembler turns short branches into predicates

BIMETAL_INLINE int lane_index() { return threadIdx.x % kWarpSize; }
// Reading it from one lane tells the compiler that the whole warp branches alike on it.
BIMETAL_INLINE int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }
BIMETAL_INLINE u32 exchange_lanes(u32 value, int lane_mask) { return __shfl_xor_sync(~0u, value, lane_mask); }
BIMETAL_INLINE void sync_lanes() { __syncwarp(); }
BIMETAL_INLINE u32 largest_in_warp(u32 value) { return __reduce_max_sync(~0u, value); }
BIMETAL_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

BIMETAL_INLINE void start_copy_to_shared(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// 16 bytes, to a shared address.
BIMETAL_INLINE void start_chunk_to_shared(u32 to, const u8* from, bool is_wanted = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(to),
      "l"(from), "r"(int(is_wanted))
      : "memory");
}
// Reads only `bytes`, and fills the rest with zeros.
BIMETAL_INLINE void start_partial_chunk_to_shared(u32 to, const u8* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
BIMETAL_INLINE void await_copies_to_shared() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Blocks with adjacent ids already share the one L2 cache.
BIMETAL_INLINE int block_in_cache_order(int /*blocks*/) { return blockIdx.x; }

BIMETAL_INLINE void finish_stores() { __threadfence(); }
BIMETAL_INLINE void release_to_device() { __threadfence(); }
BIMETAL_INLINE void acquire_from_device() { __threadfence(); }
BIMETAL_INLINE u32 increment_on_device(u32* counter) { return atomicAdd(counter, 1); }
BIMETAL_INLINE u32 increment_in_block(u32* counter) { return atomicAdd_block(counter, 1); }

// Programmatic dependent launch. A kernel may start while the one before it runs, so it must not read or write
// global memory before await_previous_kernel(), and every block must call that.
constexpr bool kOverlapsLaunches = __CUDA_ARCH__ >= 900;
BIMETAL_INLINE void allow_next_kernel() {
  if constexpr (kOverlapsLaunches) asm volatile("griddepcontrol.launch_dependents;");
}
BIMETAL_INLINE void await_previous_kernel() {
  if constexpr (kOverlapsLaunches) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// This alone may come before that wait, since L2 is coherent.
BIMETAL_INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// For 128 bytes that nothing will read again: if the cache still has them, it need not write them to memory.
BIMETAL_INLINE void discard_line(void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

// Hides where a value came from, so that the compiler cannot merge this use with others.
BIMETAL_INLINE void pin(i32& value) { asm volatile("" : "+r"(value)); }
BIMETAL_INLINE void pin(float& value) { asm volatile("" : "+f"(value)); }

BIMETAL_INLINE u32 greater_halves(u32 a, u32 b) { return __vmaxu2(a, b); }
BIMETAL_INLINE i32 greater_halves(i32 a, i32 b) { return __vmaxs2(a, b); }
BIMETAL_INLINE i32 add_bytes(i32 sum, i32 bytes) { return __dp4a(bytes, 0x01010101, sum); }
BIMETAL_INLINE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
BIMETAL_INLINE float round_to_integer(float x) { return rintf(x); }

BIMETAL_INLINE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

BIMETAL_INLINE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

BIMETAL_INLINE float approximate_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

BIMETAL_INLINE float float16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

BIMETAL_INLINE u32 round_to_bfloat16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

BIMETAL_INLINE u32 round_to_float16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Saturates; NaN gives 0.
BIMETAL_INLINE u16 round_to_int8_pair(float low, float high) {
  u32 pair;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
  return pair;
}

BIMETAL_INLINE u16 round_to_e4m3fn_pair(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace bimetal
