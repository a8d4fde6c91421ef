// The Promoter of hip/gemm/mma/pipeline.h where the assembler overlaps the pieces by itself.
#pragma once

#include "hip/gemm/accumulators.h"

namespace bimetal {

template <class Layout>
struct Promoter {
  template <class Multiply, class ReadScales>
  BIMETAL_INLINE void add(int patch, Multiply multiply, ReadScales read_scales, Accumulators<Layout>& accumulators) {
    Sum partial[Layout::kValues] = {};
    multiply(partial, 0, Layout::kAtoms);
    accumulators.promote(patch, partial, accumulators.factors(patch, read_scales()));
  }

  BIMETAL_INLINE void finish(Accumulators<Layout>&) {}
};

}  // namespace bimetal
