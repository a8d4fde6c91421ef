// The Schedule of a batch of matrices whose sizes the host knows.
#pragma once

#include "hip/gemm/schedule/work.h"

namespace bimetal {

struct DenseSchedule {
  static constexpr bool kReadsMemory = false;

  static BIMETAL_INLINE int count(const GemmArgs& args) { return args.work_count; }

  struct Entry {};
  static BIMETAL_INLINE Entry look_up(const GemmArgs&, u32 /*index*/) { return {}; }
  static BIMETAL_INLINE bool can_guess(const GemmArgs&) { return true; }
  static BIMETAL_INLINE Entry guess(const GemmArgs&, u32 /*index*/) { return {}; }

  // Slices of K come first, then tiles down a band of rows, then across it. So the tiles that run together form a
  // compact patch, whose operands stay in the L2 cache.
  static BIMETAL_INLINE Work find(const GemmArgs& args, u32 index, Entry, u32 member = 0) {
    const u32 rows = ceil_div(args.m, kTileM * kClusterM), cols = ceil_div(args.n, kTileOutN * kClusterN);
    const u32 steps = ceil_div(args.k, kTileK);
    const u32 tile = index / args.split_k, slice = index % args.split_k;
    const u32 batch = tile / args.batch_clusters, in_batch = tile % args.batch_clusters;
    const u32 band = in_batch / args.band_clusters, in_band = in_batch % args.band_clusters;
    const u32 band_top = band * args.band_rows.value;
    const bool is_whole = band_top + args.band_rows.value <= rows;
    const u32 whole_across = in_band / args.band_rows, last_across = in_band / args.last_band_rows;
    const u32 across = is_whole ? whole_across : last_across;
    const u32 row = band_top + in_band - across * (is_whole ? args.band_rows.value : rows - band_top);
    // Odd bands run backwards, and so begin with the weights that are still cached.
    const u32 col = band % 2 ? cols - 1 - across : across;

    Work work;
    work.batch = batch;
    work.corner.row = (row * kClusterM + member % kClusterM) * kTileM;
    work.corner.col = (col * kClusterN + member / kClusterM) * kTileOutN;
    work.size = {lesser(args.m - work.corner.row, kTileM), lesser(args.n - work.corner.col, kTileOutN)};
    work.shares_weights = args.m > kTileM;
    work.tile = tile;
    work.take_slice(slice, args.split_k, steps);
    return work;
  }
};

}  // namespace bimetal
