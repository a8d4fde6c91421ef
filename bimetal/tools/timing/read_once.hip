// Reads a weight once, and does nothing else. limit.py defines kMarker and kThreads.
constexpr unsigned kInFlight = 8;

#ifdef __HIP__
using Words = bimetal::Vector<unsigned, 4>;
__device__ inline Words read_and_evict(const Words* words) { return __builtin_nontemporal_load(words); }
__device__ inline void prefetch(const Words*) {}
#else
using Words = uint4;
__device__ inline Words read_and_evict(const Words* words) { return __ldcs(words); }
__device__ inline void prefetch(const Words* words) { asm volatile("prefetch.global.L2 [%0];" ::"l"(words)); }
#endif

using bimetal::u64;

extern "C" __global__ __launch_bounds__(kThreads) void read_once(const Words* weight, unsigned* found, u64 count,
                                                                 u64 prefetched, u64 stride) {
  const u64 first = blockIdx.x * kThreads + threadIdx.x;
  bimetal::allow_next_kernel();
  if (threadIdx.x % 8 == 0)
    for (u64 i = first; i < prefetched; i += stride) prefetch(weight + i);
  bimetal::await_previous_kernel();
  unsigned mix = 0;
  for (u64 i = first; i < count; i += stride * kInFlight) {
    Words words[kInFlight];
#pragma unroll
    for (unsigned j = 0; j < kInFlight; ++j)
      words[j] = i + j * stride < count ? read_and_evict(weight + i + j * stride) : Words{};
#pragma unroll
    for (unsigned j = 0; j < kInFlight; ++j) mix ^= words[j].x ^ words[j].y ^ words[j].z ^ words[j].w;
  }
  if (mix == kMarker) *found = 1;  // so that the loads cannot be dropped
}
