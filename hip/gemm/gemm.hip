// The GEMM: out = epilogue(a b^T), for int8 and FP8, on every architecture.
#include "hip/gemm/contract.h"

#if BIMETAL_WGMMA
#include "cuda/sm90/pipeline.cuh"
#else
#include "hip/gemm/mma/pipeline.h"
#endif

using namespace bimetal;

static_assert(Contract<Pipeline, Layout>::kHolds);

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(Pipeline::kThreads, BIMETAL_BLOCKS_PER_SM)
    gemm(const BIMETAL_GRID_CONSTANT GemmArgs args) {
  extern __shared__ __attribute__((aligned(1024))) u8 shared_memory[];
  Pipeline pipeline(args, *reinterpret_cast<Pipeline::Shared*>(shared_memory));

  pipeline.for_each_tile([&](const Work& work, Accumulators<Layout>& accumulators) {
    const TileCoefficients& coefficients = pipeline.multiply(work, accumulators);
    if constexpr (kHasZeroPoint) accumulators.subtract_zero_points(coefficients);

    const bool is_split = Pipeline::kCanSplitK && args.split_k.value > 1;
    SplitK<Layout, Pipeline::Exchange> slices(pipeline.exchange(work), work, args.split_k.value, accumulators.warp);
    if (is_split && !slices.combine(accumulators)) return;

    if (kHasEveryOption) accumulators.convert_to_float();
    Epilogue<Layout> epilogue{args, work, coefficients, accumulators};
    epilogue.reduce_rows(pipeline);

    using Results = ResultsOf<Layout>;
    constexpr int kUnrolled = kHasEveryOption ? 1 : Results::kPatches;
#pragma unroll kUnrolled
    for (int index = 0; index < Results::kPatches; ++index) {
      const Point corner = Results::corner(accumulators.warp, index);
      if (corner.row >= work.size.row || corner.col >= work.size.col || (is_split && !slices.owns(corner))) continue;
      pipeline.store(work, epilogue.finish(index, corner));
    }
  });
}
