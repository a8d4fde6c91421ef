// Tokens that lie anywhere in `a`. The copy engine takes only boxes, so the scale warps bring these, to where it would.
#pragma once

#include "cuda/sm90/block.cuh"

namespace bimetal {

// One thread's part in the stages for these groups of K. It never waits for its copies. An SM has few of those in
// flight, so rows past the tile's end are left as they are.
BIMETAL_INLINE void gather_tokens(const GemmArgs& args, BlockMemory& shared, const Work& work, int group, int end_group,
                                  int& thread, Ring<kStages>::Cursor& stage) {
  constexpr int kChunks = kSwizzleBytes / 16, kRowsAtOnce = kScaleThreads / kChunks;
  constexpr int kRounds = ceil_div(kTileM, kRowsAtOnce);
  pin(thread);  // or all that follows from it, here and in the caller, would be kept between calls, on the stack
  const int top = u32(thread) / kChunks, chunk = u32(thread) % kChunks;
  const int rounds = count_below<kRowsAtOnce>(top, work.size.row);
  const auto source = [&](int row) {
    return source_row(args, work, lesser(row, work.size.row - 1)) * u32(args.a.stride);
  };
  const auto destination = [&](u32 row) { return row * kSwizzleBytes + (chunk ^ row % 8) * 16; };
  u32 sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) sources[i] = source(top + i * kRowsAtOnce);

#pragma unroll 1
  for (; group < end_group; stage.advance()) {
    shared.stage_ring.await_emptied(stage);
#pragma unroll 1
    for (int in_step = 0; in_step < kGroupsPerStep; ++in_step, ++group) {
      const int k = group * kSwizzleBytes + chunk * 16;
      const u32 to = shared_address(shared.tokens[stage.slot][in_step]);
      const u8* const tokens = static_cast<const u8*>(args.a.data);
      if (k + 16 <= args.k) {
#pragma unroll
        for (int i = 0; i < kRounds; ++i) {
          const int down = i / 2 * 2 * kRowsAtOnce, row = top + i % 2 * kRowsAtOnce;  // the swizzle repeats by then
          start_chunk_to_shared(to + destination(row) + down * kSwizzleBytes, tokens + k + sources[i], i < rounds);
        }
      } else {  // past the end of K there must be zeros, since a stale NaN would reach every sum
#pragma unroll 1
        for (int row = top, bytes = greater(args.k - k, 0); row < work.size.row; row += kRowsAtOnce)
          start_partial_chunk_to_shared(to + destination(row), bytes ? tokens + k + source(row) : tokens, bytes);
      }
    }
    shared.stage_ring.filled[stage.slot].arrive_with_own_copies();
  }
}

}  // namespace bimetal
