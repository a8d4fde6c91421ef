// The Feed of hip/gemm/mma/pipeline.h for a Copier whose copies land in shared memory by themselves.
#pragma once

#include "hip/gemm/mma/stage.h"

namespace bimetal {

template <int kPieces>
class Feed {
 public:
  BIMETAL_INLINE Feed(const GemmArgs& args, const Work& work, Stage* stages)
      : work_(work), k_end_(args.k), stages_(stages), tokens_(args, work), weights_(args, work) {
#pragma unroll
    for (int step = 0; step < Copier::kStepsAhead; ++step) start(step);
  }

  BIMETAL_INLINE void fill_first_stage() {}

  template <class Visit>
  BIMETAL_INLINE void for_each_step(Visit visit) {
    u32 step = 0;
    do visit(step);
    while (++step < u32(work_.steps));
  }

  BIMETAL_INLINE void await(u32 step) {
    Copier::await_oldest_step();
    __syncthreads();  // which also frees the last step's stage
    start(step + Copier::kStepsAhead);
  }

  // The assembler moves reads ahead by itself.
  static __host__ BIMETAL_INLINE constexpr int reads_before(int piece) { return piece + 1; }

  template <int kPiece, class Multiply>
  BIMETAL_INLINE void beside(u32 /*step*/, Multiply multiply) {
    multiply();
  }

 private:
  BIMETAL_INLINE void start(u32 step) {
    if (step < u32(work_.steps)) {
      Stage& stage = stages_[step % kStages];
      start(tokens_, stage.tokens, (work_.first_step + step) * kTileK);
      start(weights_, stage.weights, (work_.first_step + step) * kTileK);
    }
    Copier::end_step();
  }

  template <class Chunks>
  BIMETAL_INLINE void start(const Chunks& chunks, u8* to, int k) {
    const u8* origin = chunks.origin(k);
    if (k + kTileK <= k_end_) {
#pragma unroll
      for (int i = 0; i < Chunks::kCount; ++i)
        if (chunks.has(i)) Copier().start(to + chunks.destination(i), origin + chunks.source(i));
    } else {
      const int bytes = chunks.bytes(k, k_end_);
#pragma unroll
      for (int i = 0; i < Chunks::kCount; ++i) {
        const u8* from = bytes ? origin + chunks.source(i) : chunks.origin(0);
        if (chunks.has(i)) Copier().start_partial(to + chunks.destination(i), from, bytes);
      }
    }
  }

  const Work& work_;
  const int k_end_;
  Stage* const stages_;
  const TokenChunks tokens_;
  const WeightChunks weights_;
};

}  // namespace bimetal
