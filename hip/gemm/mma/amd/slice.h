// One thread's chunks of both operands, over the work's slice of K, for hip/gemm/mma/amd/routes.h to move.
#pragma once

#include "hip/gemm/mma/amd/chunks.h"
#include "hip/gemm/mma/stage.h"

namespace bimetal {

// A step that is partial, or past the slice's end, arrives as zeros.
class Slice {
  static constexpr int kTokenChunks = TokenChunks::kCount;

 public:
  static constexpr int kChunks = kTokenChunks + WeightChunks::kCount;

  BIMETAL_INLINE Slice(const GemmArgs& args, const Work& work, Stage* stages)
      : first_k_(work.first_step * kTileK),
        k_end_(args.k),
        whole_steps_(lesser<u32>(work.steps, u32(args.k - first_k_) / kTileK)),
        partial_step_(whole_steps_ < u32(work.steps) ? whole_steps_ : ~0u),
        stages_(stages),
        tokens_(args, work),
        weights_(args, work) {}

  BIMETAL_INLINE Words load(int i, u32 step) const {
    return load_chunk(buffer_if(step < whole_steps_, origin(i, step)), source(i));
  }

  BIMETAL_INLINE void store(int i, u32 step, Words chunk) const {
    if (i < kTokenChunks ? tokens_.has(i) : weights_.has(i - kTokenChunks))
      store_chunk(destination(i, step, tokens_.destination(0)), chunk);
  }

  // Both at once. Every thread must have the chunk.
  BIMETAL_INLINE void start_copy(int i, u32 step, int warp) const {
    start_chunks_to_lds(destination(i, step, warp * kWarpSize * 16), buffer_if(step < whole_steps_, origin(i, step)),
                        source(i));
  }

  // Where K ends inside this step, writes what exists of it over those zeros.
  BIMETAL_INLINE void mend(u32 step) const {
    if (!rarely(step == partial_step_)) return;
    const int bytes = tokens_.bytes(first_k_ + step * kTileK, k_end_);
    Words chunks[kChunks];
    if (bytes == 16) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) chunks[i] = load_chunk(buffer_if(true, origin(i, step)), source(i));
    } else {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) chunks[i] = load_partial_chunk(origin(i, step) + source(i), bytes);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i) store(i, step, chunks[i]);
  }

 private:
  BIMETAL_INLINE const u8* origin(int i, u32 step) const {
    const int k = first_k_ + step * kTileK;
    __builtin_assume(k >= 0);
    return i < kTokenChunks ? tokens_.origin(k) : weights_.origin(k);
  }
  BIMETAL_INLINE u32 source(int i) const {
    return i < kTokenChunks ? tokens_.source(i) : weights_.source(i - kTokenChunks);
  }
  // `first` is the place of an operand's first chunk.
  BIMETAL_INLINE u8* destination(int i, u32 step, u32 first) const {
    Stage& stage = stages_[step % kStages];
    return (i < kTokenChunks ? stage.tokens : stage.weights) + first +
           (i < kTokenChunks ? i : i - kTokenChunks) * kRowsPerCopy * kTileK;
  }

  const int first_k_, k_end_;
  const u32 whole_steps_, partial_step_;
  Stage* const stages_;
  const TokenChunks tokens_;
  const WeightChunks weights_;
};

}  // namespace bimetal
