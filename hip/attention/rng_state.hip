// Writes [seed, offset] for a fused attention's dropout. One thread runs it.
#include "hip/attention/args.h"

using namespace bimetal;

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kWarpSize, 1) rng_state(const RngStateArgs args) {
  allow_next_kernel();
  await_previous_kernel();
  u64 offset = args.offset;
  if (args.device_offset) {
    offset = *args.device_offset;
    *args.device_offset = offset + args.increment;
  }
  args.rng_state[0] = *args.seed;
  args.rng_state[args.rng_state_stride] = offset;
}
