// What the GEMM asks of an architecture: a Pipeline, which is its thread roles, K loop and tile store, and the Layout
// of its sums. There are two: cuda/sm90/pipeline.cuh and hip/gemm/mma/pipeline.h.
#pragma once

#include "hip/gemm/epilogue/chosen.h"
#include "hip/gemm/schedule/chosen.h"
#include "hip/gemm/split_k.h"

namespace bimetal {

#define BIMETAL_GIVES(Type, ...) static_assert(kAreSame<decltype(__VA_ARGS__), Type>, #__VA_ARGS__ " must give " #Type)

template <class Pipeline, class Layout>
struct Contract {
  using Shared = typename Pipeline::Shared;
  using Exchange = typename Pipeline::Exchange;
  using Sums = Accumulators<Layout>;
  template <class T>
  static __device__ T& a();  // any value of that type

  // A Schedule numbers a launch's work. If kReadsMemory, the previous kernel must be awaited before it is asked.
  BIMETAL_GIVES(const bool, Schedule::kReadsMemory);
  BIMETAL_GIVES(int, Schedule::count(a<const GemmArgs>()));  // the grid may have more blocks, or fewer
  using Entry = decltype(Schedule::look_up(a<const GemmArgs>(), /*index=*/0));  // all that it reads for one
  BIMETAL_GIVES(Work, Schedule::find(a<const GemmArgs>(), /*index=*/0, a<Entry>(), /*member of the cluster=*/0));
  // Before that wait it may still be able to guess an entry, which is good for a prefetch.
  BIMETAL_GIVES(bool, Schedule::can_guess(a<const GemmArgs>()));
  BIMETAL_GIVES(Entry, Schedule::guess(a<const GemmArgs>(), /*index=*/0));

  // A Layout maps registers to the tile. It cuts a warp's share into kPatches of 16 rows by kPatchCols, and a thread
  // holds kValues of each. They come in runs of kRun that are adjacent in the output, taking turns among kRows rows.
  static_assert(Layout::kValues * kWarpSize == 16 * Layout::kPatchCols, "a warp must hold a whole patch");
  static_assert(Layout::kPatches * Layout::kValues * kTileThreads == kComputedM * kTileN, "patches must fill the tile");
  static_assert(Layout::kValues % (Layout::kRun * Layout::kRows) == 0, "each row must have whole runs");
  BIMETAL_GIVES(Point, Layout::corner(/*warp=*/0, /*patch=*/0));  // where a patch starts in the tile
  BIMETAL_GIVES(Point, Layout::lane_offset());                    // where this thread's first sum lies in a patch
  static_assert(Layout::offset(0).row == 0 && Layout::offset(0).col == 0);  // where its i-th lies from there

  static_assert(Layout::kAlongRow < kWarpSize);  // the bits of a lane's index that leave its rows the same

  // An Epilogue turns a tile's sums into results, which have a Layout of their own. Each thread that has sums makes
  // one.
  using Results = ResultsOf<Layout>;
  static_assert(Results::kPatches * Results::kValues * kTileThreads == kComputedM * kTileOutN);
  BIMETAL_GIVES(void, a<Epilogue<Layout>>().reduce_rows(a<Pipeline>()));  // first, if a result depends on others
  BIMETAL_GIVES(Patch<Results>, a<Epilogue<Layout>>().finish(/*patch=*/0, /*corner=*/Point{}));

  // Every one of a block's kThreads makes a Pipeline, on the block's Shared memory.
  static_assert(Pipeline::kThreads >= kTileThreads && Pipeline::kThreads % kWarpSize == 0);
  static_assert(sizeof(Shared) <= BIMETAL_SHARED_BYTES, "the host reserves too little shared memory");
  BIMETAL_GIVES(Pipeline, Pipeline(a<const GemmArgs>(), a<Shared>()));
  // Gives each thread its role. Those that multiply call compute(work, accumulators) for each of their tiles, and may
  // then touch global memory without awaiting the previous kernel.
  BIMETAL_GIVES(void, a<Pipeline>().for_each_tile(a<void (*)(const Work&, Sums&)>()));
  // The K loop, over the work's slice. The coefficients last until compute() returns.
  BIMETAL_GIVES(const TileCoefficients&, a<Pipeline>().multiply(a<const Work>(), a<Sums>()));
  // Called by a whole warp, for each of its patches that starts inside the output.
  BIMETAL_GIVES(void, a<Pipeline>().store(a<const Work>(), a<const Patch<Results>>()));
  // A barrier for the warps that have the same rows as this one.
  BIMETAL_GIVES(void, a<Pipeline>().sync_row(/*warp=*/0));

  // If kCanSplitK, an Exchange is where the slices meet. It numbers a tile's patches, and their packs in register
  // order.
  BIMETAL_GIVES(const bool, Pipeline::kCanSplitK);
  BIMETAL_GIVES(Exchange, a<Pipeline>().exchange(a<const Work>()));
  BIMETAL_GIVES(void, a<Exchange>().open());  // by all the tile's threads, before the writes
  BIMETAL_GIVES(void, a<Exchange>().write(/*patch=*/0, /*pack=*/0, SumPack{}));  // of this block's slice
  BIMETAL_GIVES(bool, a<Exchange>().meet());  // by all, after them; false if this block has nothing more to do
  BIMETAL_GIVES(bool, a<Exchange>().owns(/*patch=*/0));  // whether this block is the one to finish it
  BIMETAL_GIVES(SumPack, a<Exchange>().read(/*slice=*/0, /*patch=*/0, /*pack=*/0));  // of a patch that it owns

  static constexpr bool kHolds = true;
};

#undef BIMETAL_GIVES

}  // namespace bimetal
