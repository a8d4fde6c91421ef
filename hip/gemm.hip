// The GEMM: out = epilogue(a b^T), for int8 and FP8, on every architecture.
//
// An architecture supplies a Pipeline, which is its thread roles, K loop and tile store, with the Layout of its
// accumulators and its split-K Exchange. There are two: cuda/sm90/pipeline.cuh and hip/gemm/register_pipeline.h.
#include "hip/gemm/epilogue.h"
#include "hip/gemm/split_k.h"

#if BIMETAL_WGMMA
#include "cuda/sm90/pipeline.cuh"
#else
#include "hip/gemm/register_pipeline.h"
#endif

using namespace bimetal;

static_assert(sizeof(Pipeline::Shared) <= BIMETAL_SHARED_BYTES, "the host reserves too little shared memory");

// The general epilogue is a loop, so that its many options are compiled once. The others are straight code.
template <Epilogue kEpilogue, class Owns>
BIMETAL_INLINE void finish_patches(const GemmArgs& args, const Work& work, const TileCoefficients& coefficients,
                                   Accumulators<Layout>& accumulators, Pipeline& pipeline, Owns owns) {
  if (kEpilogue == Epilogue::kGeneral) accumulators.convert_to_float();
#pragma unroll(kEpilogue == Epilogue::kGeneral ? 1 : Layout::kPatches)
  for (int index = 0; index < Layout::kPatches; ++index) {
    const Point corner = Layout::corner(accumulators.warp, index);
    if (corner.row >= work.size.row || corner.col >= work.size.col || !owns(corner)) continue;
    Patch<Layout, kEpilogue> patch(args, work, coefficients, corner);
    if constexpr (kEpilogue == Epilogue::kGeneral) {
      accumulators.read_converted(index, patch);
    } else {
      accumulators.read(index, patch);
    }
    patch.finish();
    pipeline.store(work, patch);
  }
}

template <class... Arguments>
BIMETAL_INLINE void finish_tile(const GemmArgs& args, Arguments&... rest) {
  const Epilogue epilogue = simplest_epilogue(args);
  if constexpr (Pipeline::kStraightPlain) {
    if (epilogue == Epilogue::kPlain) return finish_patches<Epilogue::kPlain>(args, rest...);
  }
  if constexpr (Pipeline::kStraightActivated) {
    if (epilogue == Epilogue::kActivated) return finish_patches<Epilogue::kActivated>(args, rest...);
  }
  finish_patches<Epilogue::kGeneral>(args, rest...);
}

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

    const auto owns = [&](Point corner) { return !is_split || slices.owns(corner); };
    finish_tile(args, work, coefficients, accumulators, pipeline, owns);
  });
}
