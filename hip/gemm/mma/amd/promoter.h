// The Promoter of hip/gemm/mma/pipeline.h on AMD GPUs, where only block scales need one. A wave issues in order, so
// reading the sums of the matrix instruction just issued would idle the unit. Each half of a patch is therefore
// promoted just before the next piece needs its registers, with the other half's instructions between.
#pragma once

#include "hip/gemm/accumulators.h"
#include "hip/gemm/mma/amd/chunks.h"

namespace bimetal {

template <class Layout>
class Promoter {
  using Sums = Accumulators<Layout>;
  using Pair = Vector<float, 2>;  // which CDNA takes in one instruction
  static constexpr int kAtoms = Layout::kAtoms, kValues = Layout::kValues, kLast = Layout::kPatches - 1;
  static constexpr int kPairs = kValues / 2 / kHalves;

 public:
  template <class Multiply, class ReadScales>
  BIMETAL_INLINE void add(int patch, Multiply multiply, ReadScales read_scales, Sums& accumulators) {
    if (patch == 0) scales_ = read_scales();  // a whole piece before they are used
    float* previous = accumulators.sums + (patch == 0 ? kLast : patch - 1) * kValues;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = half * kAtoms / 2, end = (half + 1) * kAtoms / 2;
      promote(previous, first, end);
      keep_order();
      if (patch == 0 && half == 0 && kHalves > 1) keep_factors_paired();  // which the loop's end would undo
      multiply(partial_, first, end - first);
      keep_order();
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) compute_by_now(previous[i]);
    take_factors(patch);
  }

  BIMETAL_INLINE void finish(Sums& accumulators) { promote(accumulators.sums + kLast * kValues, 0, kAtoms); }

 private:
  BIMETAL_INLINE void take_factors(int patch) {
    const auto factors = Sums::factors(patch, scales_);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) factors_[i] = {factors.at[2 * i], factors.at[2 * (i + kPairs) % kValues]};
    keep_factors_paired();
  }

  // Given a lone register, the instruction would still name the next, and wait for any load into that.
  BIMETAL_INLINE void keep_factors_paired() {
#pragma unroll
    for (Pair& pair : factors_)
      if (kWarpSize == 64) asm("" : "+v"(pair));
  }

  BIMETAL_INLINE void promote(float* sums, int first_atom, int end_atom) {
#pragma unroll
    for (int i = first_atom * kValues / kAtoms; i < end_atom * kValues / kAtoms; i += 2) {
      const Pair pair = factors_[i / 2 % kPairs], factor = kHalves == 1 ? pair : Pair(pair[i / 2 / kPairs]);
      const Pair result =
          __builtin_elementwise_fma(Pair{partial_[i], partial_[i + 1]}, factor, Pair{sums[i], sums[i + 1]});
      sums[i] = result.x, sums[i + 1] = result.y;
      partial_[i] = partial_[i + 1] = 0;
    }
  }

  // Before the first piece these add nothing.
  float partial_[kValues] = {};
  Pair factors_[kPairs] = {};  // each holds one factor twice, or if gated, those of the patch's two halves
  typename Sums::Scales scales_;
};

}  // namespace bimetal
