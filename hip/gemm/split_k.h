// Split-K: the blocks that share a tile each sum a slice of K, then add the slices in order, so results repeat.
#pragma once

#include "hip/gemm/accumulators.h"

namespace bimetal {

using SumPack = Pack<Sum, 4>;
constexpr int kPacksPerSlice = kTileM * kTileN / 4;

// An Exchange is where the slices meet:
//   outbox()                  room for this block's kPacksPerSlice packs
//   meet()                    called by all the tile's threads once that is full; false if this block is done
//   owns(warp, patch)         whether this block is the one to finish a patch
//   read(slice, index)        one pack of any slice
template <class Layout, class Exchange>
class SplitK {
 public:
  BIMETAL_INLINE SplitK(Exchange exchange, int slices, int warp) : exchange_(exchange), slices_(slices), warp_(warp) {}

  BIMETAL_INLINE bool publish(const Accumulators<Layout>& accumulators, const Work& work) {
    SumPack* outbox = exchange_.outbox();
#pragma unroll
    for (int patch = 0; patch < Layout::kPatches; ++patch) {
      if (Layout::corner(warp_, patch).row >= work.size.row) continue;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const Sum* sums = &accumulators.sums[patch * Layout::kValues + 4 * pack];
        outbox[index(patch) + pack * kWarpSize] = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
    return exchange_.meet();
  }

  BIMETAL_INLINE bool owns(int patch) const { return exchange_.owns(warp_, patch); }

  BIMETAL_INLINE void read(int patch, Patch<Layout>& to) const {
    Sum total[Layout::kValues] = {};
    constexpr int kSlicesInFlight = greater(1, 8 / kPacks);
#pragma unroll 1
    for (int first = 0; first < slices_; first += kSlicesInFlight) {
      SumPack packs[kSlicesInFlight][kPacks] = {};
#pragma unroll
      for (int i = 0; i < kSlicesInFlight * kPacks; ++i) {
        const int slice = first + i / kPacks, pack = i % kPacks;
        if (slice < slices_) packs[i / kPacks][pack] = exchange_.read(slice, index(patch) + pack * kWarpSize);
      }
#pragma unroll
      for (int i = 0; i < kSlicesInFlight * Layout::kValues; ++i) {
        const int value = i % Layout::kValues;
        total[value] += packs[i / Layout::kValues][value / 4].at[value % 4];
      }
    }
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) to.take(i, float(total[i]));
  }

 private:
  static constexpr int kPacks = Layout::kValues / 4;

  // Sums stay in register order, since the same lane of the same warp reads them back.
  BIMETAL_INLINE int index(int patch) const {
    const Point corner = Layout::corner(warp_, patch);
    return (corner.row * kTileN + corner.col * 16) / 4 + lane_index();
  }

  Exchange exchange_;
  int slices_, warp_;
};

// The Exchange for chips without clusters. Slices meet in global memory and the last block to arrive finishes the
// whole tile, so no block ever waits for another.
class WorkspaceExchange {
 public:
  BIMETAL_INLINE WorkspaceExchange(const GemmArgs& args, const Work& work, u32& shared_word)
      : slices_(static_cast<SumPack*>(args.partial_sums) + i64(work.tile) * args.split_k * kPacksPerSlice),
        arrivals_(args.arrivals + work.tile),
        earlier_arrivals_(shared_word),
        slice_(work.slice),
        slice_count_(args.split_k) {}

  BIMETAL_INLINE SumPack* outbox() const { return slices_ + slice_ * kPacksPerSlice; }

  BIMETAL_INLINE bool meet() const {
    release_to_device();
    __syncthreads();
    if (threadIdx.x == 0) {
      release_to_device();
      earlier_arrivals_ = increment_on_device(arrivals_);
      acquire_from_device();
    }
    __syncthreads();
    if (earlier_arrivals_ + 1 != slice_count_) return false;
    acquire_from_device();
    if (threadIdx.x == 0) *arrivals_ = 0;  // for the next launch
    return true;
  }

  BIMETAL_INLINE bool owns(int /*warp*/, int /*patch*/) const { return true; }
  BIMETAL_INLINE SumPack read(int slice, int index) const { return slices_[slice * kPacksPerSlice + index]; }

 private:
  SumPack* slices_;
  u32* arrivals_;
  u32& earlier_arrivals_;
  u32 slice_, slice_count_;
};

}  // namespace bimetal
