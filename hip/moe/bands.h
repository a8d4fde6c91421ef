// Cuts groups of rows into the bands that hip/gemm/schedule/grouped.h reads. A block goes through the groups in turns,
// with one for each thread.
#pragma once

#include "hip/core/numbers.h"
#include "hip/moe/args.h"

namespace bimetal {

constexpr int kMaxThreads = 1024;

// The sum, or else the greatest, of what the threads of a block have given so far.
template <bool kAdds>
class Scan {
 public:
  u32 total = 0;

  // Every thread calls this. It returns the total of the earlier turns, and of the threads before this one.
  BIMETAL_INLINE u32 give(u32 value) {
    __shared__ u32 of_warp[kMaxThreads / kWarpSize];
    const u32 warp = warp_index(), lane = lane_index();
    const u32 in_warp = before_lane(value);
    __syncthreads();  // the last turn's have been read
    if (lane == 0) of_warp[warp] = value;
    __syncthreads();
    u32 of_block = load_or_zero(of_warp + lane, lane < blockDim.x / kWarpSize), of_earlier = lane < warp ? of_block : 0;
    before_lane(of_block), before_lane(of_earlier);
    const u32 before = join(join(total, of_earlier), in_warp);
    total = join(total, of_block);
    return before;
  }

 private:
  static BIMETAL_INLINE u32 join(u32 a, u32 b) { return kAdds ? a + b : greater(a, b); }

  // Also turns `value` into the warp's total.
  static BIMETAL_INLINE u32 before_lane(u32& value) {
    u32 before = 0;
#pragma unroll
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      const u32 other = exchange_lanes(value, mask);
      if (lane_index() & mask) before = join(before, other);
      value = join(value, other);
    }
    return before;
  }
};

class BandWriter {
 public:
  BIMETAL_INLINE explicit BandWriter(const BandTable& table) : table_(table) {}

  // Every thread calls this. One that has no group gives no rows.
  BIMETAL_INLINE void add(int group, u32 first_row, u32 rows) {
    const u32 height = table_.tile_rows.value, tiles = (rows + height - 1) / table_.tile_rows;
    const u32 first_tile = tiles_.give(tiles);
#pragma unroll 1
    for (u32 tile = 0; tile < tiles; ++tile) {
      const u32 top = tile - tile % table_.band_tiles, bottom = top + table_.band_tiles.value;
      table_.data[1 + first_tile + tile] = {group, int(first_row + top * height),
                                            int(first_row + lesser(bottom * height, rows)), int(first_tile + top)};
    }
    if (threadIdx.x == 0) table_.data[0] = {0, 0, 0, int(tiles_.total)};
  }

 private:
  const BandTable& table_;
  Scan<true> tiles_;
};

}  // namespace bimetal
