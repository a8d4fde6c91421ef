// Counts the entries above 0. There is one per sequence, so one block does it, and no counter needs zeroing first.
#include "hip/attention/args.h"

using namespace bimetal;

namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kThreads, 1) count_segments(const SegmentCountArgs args) {
  __shared__ u32 warp_counts[kWarps];
  allow_next_kernel();
  await_previous_kernel();
  u32 count = 0;
#pragma unroll 4
  for (u32 i = threadIdx.x; i < args.length; i += kThreads)
    count += args.cu_seqlens.data[i * args.cu_seqlens.stride] > 0;
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) count += exchange_lanes(count, mask);
  if (lane_index() == 0) warp_counts[threadIdx.x / kWarpSize] = count;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) count += warp_counts[warp];
  *args.count = count;
}
