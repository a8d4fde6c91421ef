// The Feed of hip/gemm/mma/pipeline.h for a Copier whose copies land in shared memory by themselves.
//
// The large tiles keep shared memory nearly as busy as the matrix units, so neither may wait for the other: reads run a
// pass ahead, also across the barrier between steps, and copies are spread among the pieces.
#pragma once

#include "hip/gemm/mma/stage.h"

namespace bimetal {

template <int kPieces>
class Feed {
  // A promoted pass is a whole step's weights, of which registers hold only one.
  static constexpr int kPiecesAhead = kPromotes ? 0 : kTileM / kWarpsM / 16;
  static constexpr int kCopyingPieces = Copier::kStepsAhead == 1 ? 1 : greater(kPieces / 2, 1);
  static constexpr int kCopies = WeightChunks::kCount + TokenChunks::kCount;

 public:
  BIMETAL_INLINE Feed(const GemmArgs& args, const Work& work, Stage* stages)
      : work_(work),
        k_end_(lesser(args.k, (work.first_step + work.steps) * kTileK)),
        stages_(stages),
        tokens_(args, work),
        weights_(args, work) {
    if (kOverlapsLaunches && !Schedule::kReadsMemory && work.corner.row == 0) prefetch_weights(args.prefetch_steps);
    await_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < Copier::kStepsAhead; ++step) start_past_whole(step), start<0, kCopies>(step);
  }

  BIMETAL_INLINE void fill_first_stage() {}

  template <class Visit>
  BIMETAL_INLINE void for_each_step(Visit visit) {
    const int whole_end = k_end_ / kTileK - work_.first_step - Copier::kStepsAhead;
    int step = 0;
#pragma unroll 1
    do {
      if (kPiecesAhead > 0) start_past_whole(step + Copier::kStepsAhead);
#pragma unroll 1
      do visit(step);
      while (++step < whole_end);
    } while (step < work_.steps);
    // For the tile's coefficients. They queued behind the first stages, so a wait then would have drained those.
    await_copies_to_shared();
    __syncthreads();
  }

  BIMETAL_INLINE void await(u32 step) {
    Copier::await_oldest_step();
    __syncthreads();  // which also frees the last step's stage
    if (kPiecesAhead == 0) start_past_whole(step + Copier::kStepsAhead);
  }

  static __host__ BIMETAL_INLINE constexpr int reads_before(int piece) { return piece + 1 + kPiecesAhead; }

  template <int kPiece, class Multiply>
  BIMETAL_INLINE void beside(u32 step, Multiply multiply) {
    if constexpr (kPiece < kCopyingPieces)
      start<copies_before(kPiece), copies_before(kPiece + 1)>(step + Copier::kStepsAhead);
    multiply();
  }

 private:
  static __host__ BIMETAL_INLINE constexpr int copies_before(int piece) { return piece * kCopies / kCopyingPieces; }

  // Keeps memory busy between the previous kernel's last load and this one's first.
  BIMETAL_INLINE void prefetch_weights(int steps) const {
    const int first = work_.first_step * kTileK, end = lesser(first + steps * kTileK, k_end_);
#pragma unroll 1
    for (int k = first; k < end; k += kTileK) {
#pragma unroll
      for (int i = 0; i < WeightChunks::kCount; ++i)
        if (threadIdx.x % 4 == 0 && weights_.has(i) && weights_.bytes(k, end))
          prefetch_line(weights_.origin(k) + weights_.source(i));
    }
  }

  // Some of a step's copies. Those of whole chunks are predicated, since a branch would part the pieces around it.
  template <int kFirst, int kEnd>
  BIMETAL_INLINE void start(u32 step) {
    if constexpr (kFirst == kEnd) return;
    Stage& stage = stages_[step % kStages];
    const int k = (work_.first_step + step) * kTileK;
    const bool is_whole = k + kTileK <= k_end_;
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      if (const int own = i - WeightChunks::kCount; own < 0) {
        start_whole(weights_, stage.weights, k, i, is_whole && weights_.has(i));
      } else {  // rows past the edge would all ask for the same lines
        start_whole(tokens_, stage.tokens, k, own, is_whole && tokens_.own_row(own) < work_.size.row);
      }
    }
    if (kEnd == kCopies) Copier::end_step();
  }

  // All the copies of a step in which K ends.
  BIMETAL_INLINE void start_past_whole(u32 step) {
    Stage& stage = stages_[step % kStages];
    const int k = (work_.first_step + step) * kTileK;
    if (!rarely(k + kTileK > k_end_)) return;
    allow_next_kernel();  // any earlier, its prefetch would only queue ahead of this kernel's loads
    if (k < k_end_) start_partial(weights_, stage.weights, k), start_partial(tokens_, stage.tokens, k);
  }

  template <class Chunks>
  static BIMETAL_INLINE void start_whole(const Chunks& chunks, u8* to, int k, int i, bool is_wanted) {
    Copier::start(to + chunks.destination(i), chunks.origin(k) + chunks.source(i), is_wanted);
  }

  template <class Chunks>
  BIMETAL_INLINE void start_partial(const Chunks& chunks, u8* to, int k) const {
    const int bytes = chunks.bytes(k, k_end_);
#pragma unroll
    for (int i = 0; i < Chunks::kCount; ++i) {
      const u8* from = bytes ? chunks.origin(k) + chunks.source(i) : chunks.origin(0);
      if (chunks.has(i)) Copier::start_partial(to + chunks.destination(i), from, bytes);
    }
  }

  const Work& work_;
  const int k_end_;  // of the slice
  Stage* const stages_;
  const TokenChunks tokens_;
  const WeightChunks weights_;
};

}  // namespace bimetal
