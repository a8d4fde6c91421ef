// The Feed of hip/gemm/mma/pipeline.h on AMD GPUs. A Route takes chunks to LDS, and this spreads its work among the
// pieces.
//
// With one stage, or with loads straight to LDS, the stage to refill is the one being multiplied. The last of a step's
// operands are then read into registers early, and the refill overlaps their pieces.
#pragma once

#include "hip/gemm/mma/amd/routes.h"

namespace bimetal {

template <int kPieces>
class Feed {
  // Enough matrix instructions to cover the latency of LDS. A piece that is promoted is twice as long.
  static constexpr int kPiecesAhead = kPromotes ? 1 : 2;
  static constexpr bool kRefillsOwnStage = Route::kStepsAhead == kStages;
  static constexpr int kFirstRefill = kRefillsOwnStage ? greater(kPieces / 2, kPieces - 2 * kPiecesAhead) : 0;

 public:
  BIMETAL_INLINE Feed(const GemmArgs& args, const Work& work, Stage* stages)
      : steps_(work.steps), route_(args, work, stages) {}

  BIMETAL_INLINE void fill_first_stage() { route_.fill_first_stage(); }

  // The last lap is filled with steps of zeros. Given a way out of it, the compiler would drain the loads in every lap.
  template <class Visit>
  BIMETAL_INLINE void for_each_step(Visit visit) {
    u32 step = 0;
    do {
#pragma unroll
      for (int i = 0; i < Route::kLap; ++i) visit(step + i);
    } while ((step += Route::kLap) < steps_);
    route_.end();
  }

  BIMETAL_INLINE void await(u32 step) {
    route_.await();
    route_.mend(step);
    sync_lds();
  }

  static __host__ BIMETAL_INLINE constexpr int reads_before(int piece) {
    return kRefillsOwnStage && piece + 1 >= kFirstRefill ? kPieces : lesser(piece + 1 + kPiecesAhead, kPieces);
  }

  template <int kPiece, class Multiply>
  BIMETAL_INLINE void beside(u32 step, Multiply multiply) {
    keep_order();
    if constexpr (kRefillsOwnStage && kPiece == kFirstRefill) sync_lds();  // every wave has read all of it
    if constexpr (kPiece >= kFirstRefill) {
#pragma unroll
      for (int i = moved_before(kPiece); i < moved_before(kPiece + 1); ++i) route_.move(i, step + Route::kStepsAhead);
    }
    multiply();
    keep_order();
  }

 private:
  static __host__ BIMETAL_INLINE constexpr int moved_before(int piece) {
    return ceil_div((piece - kFirstRefill) * Route::kChunks, kPieces - kFirstRefill);
  }

  const u32 steps_;
  Route route_;
};

}  // namespace bimetal
