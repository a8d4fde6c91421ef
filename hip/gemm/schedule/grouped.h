// The Schedule of groups of rows, each with a matrix of its own. An earlier kernel has cut them into bands (see
// hip/moe/bands.h), so finding a tile is one load, however many groups there are, and needs no checks.
//
// One token's choices of experts need no such kernel: each is a band of one row.
#pragma once

#include "hip/gemm/schedule/work.h"

namespace bimetal {

struct GroupedSchedule {
  static constexpr bool kReadsMemory = true;

  static BIMETAL_INLINE int count(const GemmArgs& args) {
    return (args.bands ? args.bands[0].first_tile : args.m) * args.work_count;
  }

  static BIMETAL_INLINE Band look_up(const GemmArgs& args, u32 index) {
    return args.bands ? args.bands[1 + index / args.split_k / args.batch_clusters] : chosen<i32>(args, index);
  }

  static BIMETAL_INLINE bool can_guess(const GemmArgs& args) { return !args.bands; }
  // Volatile, or L1 would keep what may be a stale choice.
  static BIMETAL_INLINE Band guess(const GemmArgs& args, u32 index) { return chosen<volatile i32>(args, index); }

  // In the dense order: slices of K, then down a band, then across it.
  static BIMETAL_INLINE Work find(const GemmArgs& args, u32 index, Band band, u32 member = 0) {
    const u32 tile = index / args.split_k;
    const u32 in_band = tile - band.first_tile * args.batch_clusters.value;
    const u32 rows = ceil_div(band.end_row - band.first_row, kTileM * kClusterM);
    // Hopper's blocks are persistent. With tiles of one height they keep in step, and find shared weights in the cache.
    constexpr bool kEvensOut = BIMETAL_WGMMA && kTileM > 16;
    const int height = kEvensOut ? 16 * ceil_div(band.end_row - band.first_row, 16 * kClusterM * rows) : kTileM;

    Work work;
    work.batch = band.group;
    work.corner.row = band.first_row + (in_band % rows * kClusterM + member) * height;
    work.corner.col = in_band / rows * kTileOutN;
    work.size = {lesser(band.end_row - work.corner.row, height), lesser(args.n - work.corner.col, kTileOutN)};
    work.shares_weights = band.end_row - band.first_row > kTileM;
    work.tile = tile;
    work.take_slice(index % args.split_k, args.split_k, ceil_div(args.k, kTileK));
    return work;
  }

 private:
  // A row that names no matrix gets the first, and its reader drops it.
  template <class Word>
  static BIMETAL_INLINE Band chosen(const GemmArgs& args, u32 index) {
    const int row = lesser<int>(index / args.split_k / args.batch_clusters, args.m - 1);
    const i64 group = element_of<Word>(args.choices, 0, row);
    return {is_below(group, args.groups) ? int(group) : 0, row, row + 1, row};
  }
};

}  // namespace bimetal
