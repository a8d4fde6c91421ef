// Sorts a MoE layer's slots by expert, and the tokens' scales with them, and writes the bands of both GEMMs.
//
// Every block counts all the slots, and places only its own. So no block waits for another, and there are no counters
// in global memory to clear. The order among one block's slots of one expert is left to chance: no result depends on
// it.
#include "hip/moe/bands.h"

using namespace bimetal;

namespace {

// Of slots that are a block's size apart, with the loads of all in flight together. One that has none gets -1.
template <int kSlots>
BIMETAL_INLINE Pack<int, kSlots> experts_of(const RouteArgs& args, u32 first) {
  i64 ids[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    const u32 slot = lesser<u32>(first + i * blockDim.x, args.slots - 1);
    ids[i] = element_of(args.ids, slot / args.top, slot % args.top);
  }
  if (args.has_map) {
#pragma unroll
    for (i64& id : ids) id = is_below(id, args.map_length) ? element_of(args.expert_map, id) : -1;
  }
  Pack<int, kSlots> experts;
#pragma unroll
  for (int i = 0; i < kSlots; ++i) experts.at[i] = is_below(ids[i], args.experts) ? ids[i] : -1;
  return experts;
}

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kMaxThreads, 1) route(const RouteArgs args) {
  extern __shared__ u32 counters[];
  __shared__ int places[kMaxThreads];
  u32 *const earlier = counters, *const others = counters + args.experts;  // slots before this block's, and the rest
  const int first = blockIdx.x * args.block_slots, end = lesser(first + args.block_slots, args.slots);
  allow_next_kernel();
  for (int i = threadIdx.x; i < 2 * args.experts; i += blockDim.x) counters[i] = 0;
  __syncthreads();
  await_previous_kernel();

  constexpr int kInFlight = 8;
  for (int turn = threadIdx.x; turn < args.slots; turn += kInFlight * blockDim.x) {
    const auto experts = experts_of<kInFlight>(args, turn);
#pragma unroll
    for (int i = 0, slot = turn; i < kInFlight; ++i, slot += blockDim.x)
      if (slot < args.slots && experts.at[i] >= 0)
        increment_in_block((slot < first ? earlier : others) + experts.at[i]);
  }
  __syncthreads();

  u32* const next_place = earlier;
  Scan<true> rows;
  BandWriter up_bands(args.up_bands), down_bands(args.down_bands);
  for (int turn = 0; turn < args.experts; turn += blockDim.x) {
    const int expert = turn + threadIdx.x;
    const u32 count = expert < args.experts ? earlier[expert] + others[expert] : 0, first_row = rows.give(count);
    if (expert < args.experts) next_place[expert] += first_row;
    if (blockIdx.x == 0) up_bands.add(expert, first_row, count);
    if (blockIdx.x == gridDim.x - 1) down_bands.add(expert, first_row, count);
  }

  for (int turn = first; turn < end; turn += blockDim.x) {
    __syncthreads();
    if (const int slot = turn + threadIdx.x; slot < end) {
      const int expert = experts_of<1>(args, slot).at[0];
      const int place = expert < 0 ? -1 : int(increment_in_block(next_place + expert));
      args.places[slot] = places[threadIdx.x] = place;
      if (place >= 0) args.sources[place] = slot / args.slots_per_row;
    }
    __syncthreads();
    const u32 width = args.scale_count.value, scales = args.scales ? lesser<int>(end - turn, blockDim.x) * width : 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < scales; i += blockDim.x) {
      const u32 own = i / args.scale_count, col = i % args.scale_count;
      const float scale = args.scales[(turn + own) / args.slots_per_row * width + col];
      if (places[own] >= 0) args.sorted_scales[places[own] * width + col] = scale;
    }
  }
}
