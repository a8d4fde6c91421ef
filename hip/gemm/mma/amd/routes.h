// The two ways from global memory to LDS, for hip/gemm/mma/amd/feed.h. Each is a Slice, and has:
//   Route(args, work, stages), fill_first_stage()
//                    the start, as in a Feed
//   move(i, step)    writes chunk i to the step's stage, which is kStepsAhead of the one being multiplied
//   await()          returns when this thread's writes for the next step need only a barrier
//   end()            follows the last step
//   kLap             how many steps the loop must unroll
#pragma once

#include "hip/gemm/mma/amd/slice.h"

namespace bimetal {

// Through registers, which allows 16 bytes a lane on every chip and lets gfx942 recode FP8 on the way. Each chunk has a
// queue of kLap loads in flight, since few tokens leave only memory's latency to wait for.
class RegisterRoute : public Slice {
 public:
  // Moving a register would wait for its load. After a whole lap each is back in its place, so none is really moved.
  static constexpr int kStepsAhead = 1, kLap = BIMETAL_IN_FLIGHT;

  BIMETAL_INLINE RegisterRoute(const GemmArgs& args, const Work& work, Stage* stages) : Slice(args, work, stages) {
#pragma unroll
    for (int step = 0; step < kLap; ++step) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        queues_[i][step] = load(i, step);
        keep_order();  // since the loop's waits must also suit the first lap
      }
    }
  }

  BIMETAL_INLINE void fill_first_stage() {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) move(i, 0);
  }

  BIMETAL_INLINE void move(int i, u32 step) {
    store(i, step, queues_[i][0]);
#pragma unroll
    for (int place = 1; place < kLap; ++place) queues_[i][place - 1] = queues_[i][place];
    queues_[i][kLap - 1] = load(i, step + kLap);
  }

  BIMETAL_INLINE void await() {}
  BIMETAL_INLINE void end() {}

 private:
  Words queues_[kChunks][kLap];
};

// gfx950 loads 16 bytes a lane straight to LDS, which leaves the registers to the sums.
class DirectRoute : public Slice {
 public:
  static constexpr int kStepsAhead = kStages, kLap = 1;

  BIMETAL_INLINE DirectRoute(const GemmArgs& args, const Work& work, Stage* stages)
      : Slice(args, work, stages), warp_(warp_index()) {
#pragma unroll
    for (int step = 0; step < kStages; ++step) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) move(i, step);
    }
  }

  BIMETAL_INLINE void fill_first_stage() {}
  BIMETAL_INLINE void move(int i, u32 step) { start_copy(i, step, warp_); }
  // Loads land in order, and every step has the same number, even past the slice's end.
  BIMETAL_INLINE void await() { await_chunks_to_lds<(kStages - 1) * kChunks>(); }
  // None may land after the block has given up its LDS.
  BIMETAL_INLINE void end() { await_chunks_to_lds<0>(); }

 private:
  const int warp_;
};

using Route = Either<kCopiesInLaneOrder, DirectRoute, RegisterRoute>;

}  // namespace bimetal
