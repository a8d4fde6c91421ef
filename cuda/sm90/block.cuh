// What the warps of a Hopper block agree on: their number, the layout of the sums, shared memory, and whose work is
// whose.
#pragma once

#include "cuda/sm90/scales.cuh"
#include "hip/gemm/epilogue/chosen.h"
#include "hip/gemm/schedule/chosen.h"

namespace bimetal {

constexpr int kTeams = BIMETAL_TEAMS;
constexpr int kCoefficientSlots = BIMETAL_COEFFICIENT_SLOTS;  // as many for each team
constexpr int kStoreBuffers = BIMETAL_STORE_BUFFERS;  // per warp; with none, results leave straight from registers
constexpr int kMulticast = kClusterM * kClusterN;
// A slab is the 64 tokens that one wgmma multiplies, 16 for each warp of a warpgroup. A warpgroup has this many.
constexpr int kSlabs = kComputedM / (16 * kWarpsM);
// A stage is cut along K into groups, each one box of the copy engine, whose swizzle sets their width.
constexpr int kSwizzleBytes = 128, kGroupsPerStep = kTileK / kSwizzleBytes;
static_assert(!kPromotes || kPromotionK == kSwizzleBytes,
              "a batch of wgmma multiplies one group, and is then promoted");
constexpr int kConsumerWarps = kTeams * kTileWarps, kScaleWarps = 3, kScaleThreads = kScaleWarps * kWarpSize;

struct Layout {
  static constexpr int kPatchCols = BIMETAL_PATCH_COLS, kPatchesPerSlab = kWarpN / kPatchCols;
  static constexpr int kPatches = kSlabs * kPatchesPerSlab, kValues = kPatchCols / 2, kRun = 2, kRows = 2,
                       kAlongRow = 3;

  static BIMETAL_INLINE Point corner(u32 warp, u32 patch) {
    const u32 slab = warp % kWarpsM / 4 * kSlabs + patch / kPatchesPerSlab;
    return {int(slab * 64 + warp % 4 * 16), int(warp / kWarpsM * kWarpN + patch % kPatchesPerSlab * kPatchCols)};
  }
  static BIMETAL_INLINE Point lane_offset() { return {lane_index() / 4, lane_index() % 4 * 2}; }
  static BIMETAL_INLINE constexpr Point offset(int i) { return {i / 2 % 2 * 8, i / 4 * 8 + i % 2}; }
};

using Results = ResultsOf<Layout>;
constexpr int kWindows = greater(kCoefficientSlots, 2), kStoreBufferBytes = 16 * Results::kPatchCols * 2;

struct BlockMemory {
  // wgmma always reads 64 tokens. In a shorter tile it reads on into whatever follows, and those rows are dropped.
  u8 tokens[kStages][kGroupsPerStep][kTileM * kSwizzleBytes];
  u8 weights[kStages][kGroupsPerStep][kTileN * kSwizzleBytes];
  u8 store_buffers[greater(kConsumerWarps * kStoreBuffers * kStoreBufferBytes, 16)];
  ScaleWindow<Layout> windows[kWindows];
  TileCoefficients coefficients[kCoefficientSlots];
  Ring<kStages> stage_ring;
  Ring<kCoefficientSlots> coefficient_ring;
  Ring<kWindows> window_ring;
  Barrier turns[kTeams], slices_arrived[kTileWarps];
};
static_assert(sizeof(BlockMemory::weights) >= (kComputedM - kTileM) * kSwizzleBytes);

BIMETAL_INLINE u32 cluster_member() { return kMulticast > 1 ? rank_in_cluster() : 0; }

// Visits the `first` of this block's tiles and `every` so many after it. A split launch has one tile for each block.
//
// A load waits behind all the stages already requested, so the copy warp looks its next tile up a tile early, or memory
// would fall idle between the two. The other warps then find that entry in L1.
template <bool kLooksAhead = false, class Visit>
BIMETAL_INLINE void for_own_work(const GemmArgs& args, int first, int every, Visit visit) {
  if (Schedule::kReadsMemory) await_previous_kernel();
  const int clusters = gridDim.x / kMulticast;
  auto entry = Schedule::look_up(args, blockIdx.x / kMulticast);  // stale, and unused, in a block that has no work
#pragma unroll 1
  for (int index = blockIdx.x / kMulticast + first * clusters; index < Schedule::count(args);
       index += every * clusters) {
    const Work work =
        Schedule::find(args, index, kLooksAhead ? entry : Schedule::look_up(args, index), cluster_member());
    if (kLooksAhead) entry = Schedule::look_up(args, lesser(index + every * clusters, Schedule::count(args) - 1));
    visit(work);
  }
}

// Called by each warp that read a stage. Under multicast every block's copy warp writes into it, so all are told.
BIMETAL_INLINE void release_stage(BlockMemory& shared, u32 slot) {
  if (lane_index() >= kMulticast) return;
  Barrier& emptied = shared.stage_ring.emptied[slot];
  kMulticast > 1 ? emptied.arrive_in_block(lane_index()) : emptied.arrive();
}

}  // namespace bimetal
