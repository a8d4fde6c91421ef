// The Feed of hip/gemm/mma/pipeline.h on AMD GPUs. While step s is multiplied, each thread stores its chunks of
// step s + 1 to LDS and requests those of s + 2 into the same registers, a few beside each piece.
//
// LDS is often too small for two stages. With one, the second half of a step's operands is read into registers early,
// so that the stage can be refilled while that half is multiplied.
#pragma once

#include "hip/gemm/mma/amd/chunks.h"
#include "hip/gemm/mma/stage.h"

namespace bimetal {

template <int kPieces>
class Feed {
  static constexpr int kTokenChunks = TokenChunks::kCount, kChunks = kTokenChunks + WeightChunks::kCount;
  static constexpr int kFirstRefill = kStages == 1 ? kPieces / 2 : 0;
  static constexpr int kPiecesAhead = 2;  // enough matrix instructions to cover the latency of LDS

 public:
  BIMETAL_INLINE Feed(const GemmArgs& args, const Work& work, Stage* stages)
      : first_k_(work.first_step * kTileK),
        k_end_(args.k),
        whole_steps_(lesser<u32>(work.steps, u32(args.k - first_k_) / kTileK)),
        stages_(stages),
        tokens_(args, work),
        weights_(args, work) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) request(i, 0);
  }

  BIMETAL_INLINE void fill_first_stage() { relay<0, kChunks>(0); }

  BIMETAL_INLINE void await(u32 step) {
    if (rarely(step == whole_steps_)) copy_last_step(step);
    sync_lds();
  }

  // Unless it sees that they have landed, the compiler makes every step wait for all loads, ours included.
  static BIMETAL_INLINE void end_other_loads() { await_global_loads(); }

  static __host__ BIMETAL_INLINE constexpr int reads_before(int piece) {
    return kStages == 1 && piece + 1 >= kFirstRefill ? kPieces : lesser(piece + 1 + kPiecesAhead, kPieces);
  }

  template <int kPiece, class Multiply>
  BIMETAL_INLINE void beside(u32 step, Multiply multiply) {
    keep_order();
    if constexpr (kStages == 1 && kPiece == kFirstRefill) sync_lds();
    if constexpr (kPiece >= kFirstRefill) relay<relayed_before(kPiece), relayed_before(kPiece + 1)>(step + 1);
    multiply();
    keep_order();
  }

 private:
  // Left alone, the compiler gathers the loads at the end of the loop, and reads LDS only when it needs the value.
  static BIMETAL_INLINE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

  static __host__ BIMETAL_INLINE constexpr int relayed_before(int piece) {
    return ceil_div((piece - kFirstRefill) * kChunks, kPieces - kFirstRefill);
  }

  template <int kFirst, int kEnd>
  BIMETAL_INLINE void relay(u32 step) {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      store(i, step, in_flight_[i]);
      request(i, step + 1);
    }
  }

  // A step that is partial, or past the slice's end, arrives as zeros.
  BIMETAL_INLINE void request(int i, u32 step) {
    in_flight_[i] = load_chunk_if(step < whole_steps_, origin(i, step), source(i));
  }

  BIMETAL_INLINE void store(int i, u32 step, Words chunk) {
    Stage& stage = stages_[step % kStages];
    if (i < kTokenChunks) {
      if (tokens_.has(i)) store_chunk(stage.tokens + tokens_.destination(i), chunk);
    } else if (weights_.has(i - kTokenChunks)) {
      store_chunk(stage.weights + weights_.destination(i - kTokenChunks), chunk);
    }
  }

  // Where K ends inside a step, this writes what exists of it over those zeros.
  BIMETAL_INLINE void copy_last_step(u32 step) {
    const int bytes = tokens_.bytes(first_k_ + step * kTileK, k_end_);
    Words chunks[kChunks];
    if (bytes == 16) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) chunks[i] = load_chunk_if(true, origin(i, step), source(i));
    } else {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) chunks[i] = load_partial_chunk(origin(i, step) + source(i), bytes);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) store(i, step, chunks[i]);
  }

  BIMETAL_INLINE const u8* origin(int i, u32 step) const {
    const int k = first_k_ + step * kTileK;
    return i < kTokenChunks ? tokens_.origin(k) : weights_.origin(k);
  }
  BIMETAL_INLINE u32 source(int i) const {
    return i < kTokenChunks ? tokens_.source(i) : weights_.source(i - kTokenChunks);
  }

  const int first_k_, k_end_;
  const u32 whole_steps_;
  Stage* const stages_;
  const TokenChunks tokens_;
  const WeightChunks weights_;
  Words in_flight_[kChunks];
};

}  // namespace bimetal
