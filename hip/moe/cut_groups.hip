// From grouped_gemm's offsets to its bands, in one block. An offset is held to the rows that exist, and to the greatest
// before it, so that groups never overlap.
#include "hip/moe/bands.h"

using namespace bimetal;

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kMaxThreads, 1) cut_groups(const CutGroupsArgs args) {
  allow_next_kernel();
  await_previous_kernel();
  Scan<false> ends;
  BandWriter bands(args.bands);
  for (int turn = 0; turn < args.groups; turn += blockDim.x) {
    const int group = turn + threadIdx.x;
    const u32 end = group < args.groups ? lesser<i64>(greater<i64>(element_of(args.offsets, group), 0), args.rows) : 0;
    const u32 first = ends.give(end);
    bands.add(group, first, greater(end, first) - first);
  }
}
