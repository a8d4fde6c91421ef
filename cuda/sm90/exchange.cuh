// Hopper's split-K Exchange, which needs no workspace.
#pragma once

#include "cuda/sm90/block.cuh"
#include "hip/gemm/split_k.h"

namespace bimetal {

// Split-K slices meet in the shared memory of a cluster. The patches are dealt to its blocks in turn, and each warp
// sends its sums to the same warp of the block that owns them.
class ClusterExchange {
 public:
  static constexpr int kPatchPacks = 16 * kExchangedCols<Layout> / 4, kMostSlices = 8;
  static constexpr int kInboxBytes = (kTileM * kTileN / 4 + (kMostSlices - 1) * kPatchPacks) * sizeof(SumPack);

  BIMETAL_INLINE ClusterExchange(void* stages, Barrier& arrived, u32 slice, Divisor slices)
      : inbox_(static_cast<SumPack*>(stages)), arrived_(arrived), slice_(slice), slices_(slices) {}

  // The inboxes are the stages, so every block must have left its K loop.
  BIMETAL_INLINE void open() const { sync_cluster(); }

  BIMETAL_INLINE void write(u32 patch, int pack, SumPack sums) {
    if (owns(patch)) {
      at(slice_, patch, pack) = sums;
      ++own_packs_;
    } else {
      send_to_block(patch % slices_, &at(slice_, patch, pack), bit_cast<Pack<u32, 4>>(sums), arrived_);
    }
  }

  // No block exits before all that is sent to it has arrived.
  BIMETAL_INLINE bool meet() const {
    const u32 bytes = __reduce_add_sync(~0u, own_packs_) * (slices_.value - 1) * sizeof(SumPack);
    if (lane_index() == 0) arrived_.arrive_expecting(bytes);
    arrived_.await(0);
    return bytes > 0;
  }

  BIMETAL_INLINE bool owns(u32 patch) const { return patch % slices_ == slice_; }
  BIMETAL_INLINE SumPack read(int slice, u32 patch, int pack) const { return at(slice, patch, pack); }

 private:
  BIMETAL_INLINE SumPack& at(int slice, u32 patch, int pack) const {
    return inbox_[(patch - patch % slices_ + slice) * kPatchPacks + pack];
  }

  SumPack* inbox_;
  Barrier& arrived_;
  u32 slice_, own_packs_ = 0;
  Divisor slices_;
};

}  // namespace bimetal
