// Quantizes activation(gate) * up, where a row of x is its gates and then its ups.
#include "hip/core/activations.h"
#include "hip/quantize/fused.h"

using namespace bimetal;

namespace {

class Gated {
 public:
  static constexpr bool kNormalizes = false;

  BIMETAL_INLINE Gated(const FusedArgs& args, i64 row)
      : activation_(args.activation),
        gates_(row_of<Input>(args.x, row * args.x_row_stride, args.x_col_stride, args.cols)),
        ups_{gates_.data + args.cols * gates_.stride, gates_.stride, args.cols} {}

  BIMETAL_INLINE void compute(Batch& batch, bool /*is_repeat*/) const {
    Row<Input>::Run gates[kHeldRuns], ups[kHeldRuns];
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run)
      gates[run] = gates_.load(batch.col(run)), ups[run] = ups_.load(batch.col(run));
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      float up[kRunLength];
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) batch.values[run][i] = gates[run][i], up[i] = ups[run][i];
      apply_gates(activation_, batch.values[run], up);
    }
  }

 private:
  const Activation activation_;
  const Row<Input> gates_, ups_;
};

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kMaxThreads, BIMETAL_BLOCKS_PER_SM)
    gated_quantize(const FusedArgs args) {
  quantize_from<Gated>(args);
}
