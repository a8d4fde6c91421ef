// The Epilogue that makes one result of each sum. hip/gemm/contract.h says what an Epilogue is.
#pragma once

#include "hip/gemm/accumulators.h"
#include "hip/gemm/epilogue/patch.h"

namespace bimetal {

template <class Layout>
struct PlainEpilogue {
  using Results = Layout;

  const GemmArgs& args;
  const Work& work;
  const TileCoefficients& coefficients;
  Accumulators<Layout>& accumulators;

  template <class Pipeline>
  BIMETAL_INLINE void reduce_rows(Pipeline&) {}

  BIMETAL_INLINE Patch<Results> finish(int index, Point corner) const {
    Patch<Results> patch(args, work, coefficients, corner);
    with_constant<Results::kPatches>(index, [&](int known) {
#pragma unroll
      for (int i = 0; i < Results::kValues; ++i) patch.take(i, accumulators.as_float(known * Layout::kValues + i));
    });
    patch.scale_and_add_bias();
    patch.accumulate_and_activate();
    patch.scale_output();
    return patch;
  }
};

}  // namespace bimetal
