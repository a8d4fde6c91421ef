// Sorts a MoE layer's slots by expert, and the tokens' scales with them, and writes the bands of both GEMMs.
//
// Every block counts all the slots, and places only its own. So no block waits for another, and there are no counters
// in global memory to clear. The order among one block's slots of one expert is left to chance: no result depends on
// it.
#include "hip/moe/bands.h"

using namespace bimetal;

namespace {

// The experts of one choice of tokens that are a turn apart, with all their loads in flight. Any may be out of range.
template <int kTurns>
BIMETAL_INLINE Pack<i64, kTurns> experts_of(const RouteArgs& args, u32 token, u32 choice) {
  Pack<i64, kTurns> ids;
#pragma unroll
  for (int i = 0; i < kTurns; ++i)
    ids.at[i] = element_of(args.ids, lesser<u32>(token + i * args.turn_tokens, args.tokens - 1), choice);
  if (args.has_map) {
#pragma unroll
    for (i64& id : ids.at) id = is_below(id, args.map_length) ? element_of(args.expert_map, id) : -1;
  }
  return ids;
}

// Instructions bound this, not memory. So a turn is whole tokens, which spares a division for each slot, and a slot
// without an expert goes to a counter that nothing reads, which spares a branch.
BIMETAL_INLINE void count_slots(const RouteArgs& args, u32 first, u32* counters) {
  constexpr int kInFlight = 8;
  const u32 turn_slots = args.turn_tokens * args.top.value, unread = 2 * args.experts + lane_index();
#pragma unroll 1
  for (u32 in_turn = threadIdx.x; in_turn < turn_slots; in_turn += blockDim.x) {
#pragma unroll 1
    for (u32 slot = in_turn; slot < args.slots;) {
      const auto experts = experts_of<kInFlight>(args, slot / args.top, in_turn % args.top);
#pragma unroll
      for (const i64 expert : experts.at) {
        const u32 own = expert + (slot < first ? 0 : args.experts);
        increment_in_block(counters + (slot < args.slots && is_below(expert, args.experts) ? own : unread));
        slot += turn_slots;
      }
    }
  }
}

// Of `slots` from `first` on, to their `places`.
BIMETAL_INLINE void move_scales(const RouteArgs& args, u32 first, u32 slots, const int* places) {
  constexpr int kInFlight = 4;
  const u32 width = args.scale_count.value, count = slots * width;
#pragma unroll 1
  for (u32 turn = threadIdx.x; turn < count; turn += kInFlight * blockDim.x) {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 index = turn + i * blockDim.x;
        if (index < count) visit(i, index / args.scale_count, index % args.scale_count);
      }
    };
    float scales[kInFlight];
    for_each(
        [&](int i, u32 own, u32 col) { scales[i] = args.scales[(first + own) / args.slots_per_row * width + col]; });
    for_each([&](int i, u32 own, u32 col) {
      if (places[own] >= 0) args.sorted_scales[places[own] * width + col] = scales[i];
    });
  }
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
  count_slots(args, first, counters);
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
      const i64 expert = experts_of<1>(args, slot / args.top, slot % args.top).at[0];
      const int place = is_below(expert, args.experts) ? int(increment_in_block(next_place + expert)) : -1;
      args.places[slot] = places[threadIdx.x] = place;
      if (place >= 0) args.sources[place] = slot / args.slots_per_row;
    }
    __syncthreads();
    if (args.scales) move_scales(args, turn, lesser<int>(end - turn, blockDim.x), places);
  }
}
