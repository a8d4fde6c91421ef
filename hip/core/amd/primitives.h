// The primitives that every kernel may use, on AMD GPUs. cuda/shim.cuh has the same ones.
#pragma once

#ifndef __HIPCC_RTC__
#include "hip/core/amd/language.h"
#endif
#include "hip/core/basics.h"

#define BIMETAL_GRID_CONSTANT
#define BIMETAL_OFFSET_OF(Struct, field) __builtin_offsetof(Struct, field)
// A compute unit has four SIMDs, and the compiler budgets registers by the waves on each.
#define BIMETAL_LAUNCH_BOUNDS(threads, blocks_per_sm)     \
  __attribute__((amdgpu_flat_work_group_size(1, threads), \
                 amdgpu_waves_per_eu(((threads) * (blocks_per_sm) / bimetal::kWarpSize + 3) / 4)))

namespace bimetal {

#ifdef __GFX9__
constexpr int kWarpSize = 64;
#else
constexpr int kWarpSize = 32;
#endif

#ifdef __gfx942__
constexpr bool kComputesInFnuz = true;
#else
constexpr bool kComputesInFnuz = false;
#endif

#if defined(__gfx942__) || defined(__gfx950__)
constexpr int kChiplets = 8;
#else
constexpr int kChiplets = 1;
#endif

constexpr bool kLoadsPassBranches = false;  // one that stands in a branch is awaited there

// The chips that have the instruction differ in format and in what overflow gives, so all round in software.
constexpr bool kConvertsToE4m3fn = false;
__device__ u16 round_to_e4m3fn_pair(float low, float high);

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

BIMETAL_INLINE int lane_index() { return threadIdx.x % kWarpSize; }
BIMETAL_INLINE int warp_index() { return __builtin_amdgcn_readfirstlane(threadIdx.x / kWarpSize); }
BIMETAL_INLINE u32 exchange_lanes(u32 value, int lane_mask) {
  return __builtin_amdgcn_ds_bpermute((lane_index() ^ lane_mask) * 4, value);
}

BIMETAL_INLINE u32 largest_in_warp(u32 value) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) value = greater(value, exchange_lanes(value, mask));
  return value;
}

// Blocks are dealt in turn to chiplets that each have their own L2 cache. This numbers each chiplet's consecutively.
BIMETAL_INLINE int block_in_cache_order(int blocks) {
  const int chiplet = blockIdx.x % kChiplets;
  return chiplet * (blocks / kChiplets) + lesser(chiplet, blocks % kChiplets) + blockIdx.x / kChiplets;
}

// Before a barrier, so that one thread's release_to_device() after it covers this thread's stores too. They need only
// have reached L2, which the whole block shares.
BIMETAL_INLINE void finish_stores() {
#ifdef __GFX9__
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");  // which a workgroup's fence leaves out here
#else
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
#endif
}

// Agent scope writes back and invalidates the chiplet's L2 cache, which workgroup scope would not.
BIMETAL_INLINE void release_to_device() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  finish_stores();  // the compiler drops its own wait for the write-back where it sees no store in flight
}
BIMETAL_INLINE void acquire_from_device() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }
BIMETAL_INLINE u32 increment_on_device(u32* counter) {
  return __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
BIMETAL_INLINE u32 increment_in_block(u32* counter) {
  return __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

// Kernels on a stream never overlap here.
BIMETAL_INLINE void allow_next_kernel() {}
BIMETAL_INLINE void await_previous_kernel() {}
BIMETAL_INLINE void prefetch_line(const void* /*address*/) {}
BIMETAL_INLINE void discard_line(void* /*address*/) {}
BIMETAL_INLINE void sync_lanes() {}

// Hides where a value came from, so that the compiler cannot merge this use with others.
template <class T>
BIMETAL_INLINE void pin(T& value) {
  asm volatile("" : "+v"(value));
}

template <class Word>
BIMETAL_INLINE Word greater_halves(Word a, Word b) {
  using Halves = Vector<Either<(Word(-1) < 0), short, u16>, 2>;
  return bit_cast<Word>(__builtin_elementwise_max(bit_cast<Halves>(a), bit_cast<Halves>(b)));
}

BIMETAL_INLINE i32 add_bytes(i32 sum, i32 bytes) {
#ifdef __GFX9__
  return __builtin_amdgcn_sdot4(bytes, 0x01010101, sum, false);
#else
  return __builtin_amdgcn_sudot4(true, bytes, true, 0x01010101, sum, false);
#endif
}

BIMETAL_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
BIMETAL_INLINE float round_to_integer(float x) { return __builtin_rintf(x); }
BIMETAL_INLINE float approximate_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
BIMETAL_INLINE float approximate_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
BIMETAL_INLINE float approximate_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

BIMETAL_INLINE float float16_to_float(u16 bits) {
  // In the compiler's sight, the conversion joins a multiply-add as v_fma_mix_f32, which not every manual says is
  // fused. pin() would also keep the conversions that nothing uses.
  float value = bit_cast<_Float16>(bits);
  asm("" : "+v"(value));
  return value;
}

BIMETAL_INLINE u32 round_to_bfloat16_pair(float low, float high) {
#ifdef __gfx950__
  return bit_cast<u32>(__builtin_convertvector(Vector<float, 2>{low, high}, Vector<__bf16, 2>));
#else
  const auto round = [](float x) {
    const u32 bits = bit_cast<u32>(x);
    return x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
  };
  return round(low) >> 16 | (round(high) & 0xffff0000);
#endif
}

BIMETAL_INLINE u32 round_to_float16_pair(float low, float high) {
  // Unpinned, a multiply before the conversion can fuse with it and round once where other vendors round twice.
  pin(low);
  pin(high);
  return bit_cast<u32>(Vector<_Float16, 2>{_Float16(low), _Float16(high)});
}

// Saturates; NaN gives 0.
BIMETAL_INLINE u16 round_to_int8_pair(float low, float high) {
  const auto round = [](float x) { return x != x ? 0 : int(__builtin_amdgcn_fmed3f(__builtin_rintf(x), -128, 127)); };
  return (round(low) & 0xff) | (round(high) & 0xff) << 8;
}

}  // namespace bimetal
