// Split-K: the blocks that share a tile each sum a slice of K, then add the slices in order, so results repeat.
#pragma once

#include "hip/gemm/accumulators.h"

namespace bimetal {

using SumPack = Pack<Sum, 4>;

// The slices exchange pieces of 16 rows, and one block finishes each. A gated epilogue combines sums along a row.
template <class Layout>
constexpr int kExchangedCols = kIsGated ? kTileN : Layout::kPatchCols;

// hip/gemm/contract.h says what an Exchange is.
template <class Layout, class Exchange>
class SplitK {
 public:
  BIMETAL_INLINE SplitK(Exchange exchange, const Work& work, int slices, int warp)
      : exchange_(exchange), rows_(work.size.row), slices_(slices), warp_(warp) {}

  // Replaces the sums of the patches that this block owns by their totals.
  BIMETAL_INLINE bool combine(Accumulators<Layout>& accumulators) {
    exchange_.open();
    for_each_pack(false, [&](int patch, int pack, int first) {
      const Sum* sums = accumulators.sums + first;
      exchange_.write(patch, pack, {sums[0], sums[1], sums[2], sums[3]});
    });
    if (!exchange_.meet()) return false;
    accumulators.clear();
    constexpr int kUnrolled = kAtOnce == 1 && Layout::kPatches * kPacks <= 4 ? 4 : 1;
#pragma unroll kUnrolled
    for (int slice = 0; slice < slices_; slice += kAtOnce) {
      for_each_pack(true, [&](int patch, int pack, int first) {
#pragma unroll
        for (int ahead = 0; ahead < kAtOnce; ++ahead) {
          const bool exists = ahead == 0 || slice + ahead < slices_;
          const SumPack sums = exchange_.read(exists ? slice + ahead : slice, patch, pack);
#pragma unroll
          for (int i = 0; i < 4; ++i) accumulators.sums[first + i] += exists ? sums.at[i] : 0;
        }
      });
    }
    return true;
  }

  BIMETAL_INLINE bool owns(Point corner) const { return exchange_.owns(number(corner)); }

 private:
  static constexpr int kPacks = Layout::kValues / 4, kCols = kExchangedCols<Layout>;
  // Slices that are read without a branch between them, so that their latencies overlap.
  static constexpr int kAtOnce = kLoadsPassBranches ? 1 : ceil_div(8, Layout::kPatches* kPacks);

  static BIMETAL_INLINE u32 number(Point corner) {
    return u32(corner.row) / 16 * (kTileN / kCols) + u32(corner.col) / kCols;
  }

  // Lanes below the output's last row take no part, which at one token is most of them. Where that would make the
  // reads wait for each other, they read sums that nobody wrote, and never store them.
  template <class Visit>
  BIMETAL_INLINE void for_each_pack(bool is_reading, Visit visit) const {
#pragma unroll
    for (int patch = 0; patch < Layout::kPatches; ++patch) {
      const Point corner = Layout::corner(warp_, patch);
      const bool skips_lanes = kLoadsPassBranches || !is_reading;
      if ((skips_lanes && corner.row + Layout::lane_offset().row >= rows_) || (is_reading && !owns(corner))) continue;
      const int earlier_packs = kIsGated ? corner.col * 16 / 4 : 0;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack)
        visit(number(corner), earlier_packs + pack * kWarpSize + lane_index(), patch * Layout::kValues + 4 * pack);
    }
  }

  Exchange exchange_;
  int rows_, slices_, warp_;
};

// The Exchange for chips without clusters. Slices meet in global memory and the last block to arrive finishes the
// whole tile, so no block ever waits for another.
class WorkspaceExchange {
 public:
  BIMETAL_INLINE WorkspaceExchange(const GemmArgs& args, const Work& work, u32& shared_word)
      : slices_(static_cast<SumPack*>(args.partial_sums) + i64(work.tile) * args.split_k.value * kSlicePacks),
        arrivals_(args.arrivals + work.tile),
        earlier_arrivals_(shared_word),
        slice_(work.slice),
        slice_count_(args.split_k.value) {}

  BIMETAL_INLINE void open() const {}
  BIMETAL_INLINE void write(int patch, int pack, SumPack sums) const { at(slice_, patch, pack) = sums; }

  BIMETAL_INLINE bool meet() const {
    finish_stores();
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

  BIMETAL_INLINE bool owns(int /*patch*/) const { return true; }
  BIMETAL_INLINE SumPack read(int slice, int patch, int pack) const { return at(slice, patch, pack); }

 private:
  static constexpr int kSlicePacks = kTileM * kTileN / 4, kPatchPacks = 16 * (kIsGated ? kTileN : kWarpN) / 4;

  BIMETAL_INLINE SumPack& at(int slice, int patch, int pack) const {
    return slices_[slice * kSlicePacks + patch * kPatchPacks + pack];
  }

  SumPack* slices_;
  u32* arrivals_;
  u32& earlier_arrivals_;
  u32 slice_, slice_count_;
};

}  // namespace bimetal
