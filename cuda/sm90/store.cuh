// Hopper's tile store. Results go through the copy engine where they can, so a warp moves on while they drain.
#pragma once

#include "cuda/sm90/block.cuh"

namespace bimetal {

class TileStore {
 public:
  BIMETAL_INLINE void store(const GemmArgs& args, u8* own_buffers, const Work& work, const Patch<Results>& patch) {
    if (kStoreBuffers == 0 || (kHasEveryOption && !args.has_out_map)) return patch.store();
    constexpr int kBuffers = greater(kStoreBuffers, 1);
    u8* box = own_buffers + stores_++ % kBuffers * kStoreBufferBytes;
    await_stores<kBuffers - 1>();
    __syncwarp();
    patch.visit_out_type([&](auto type) {
      if constexpr (sizeof(type) <= 2) write_box<decltype(type)>(box, patch.values);
    });
    order_before_copy_engine();
    __syncwarp();
    const BoxCorner corner = place(work, patch.corner);
    if (elect_one()) store_box(args.out_map, corner, box);
  }

  // Shared memory must outlive the copy engine's reads.
  BIMETAL_INLINE void drain() const {
    if (kStoreBuffers > 0) await_stores<0>();
  }

 private:
  // A box must stop at the end of its group. So a grouped output's map has, for each row z, a matrix of the 16 rows
  // before z. A box that starts y rows into that matrix loses its last y.
  static BIMETAL_INLINE BoxCorner place(const Work& work, Point in_tile) {
    const Point at = work.corner + in_tile;
    const int rows = lesser(work.size.row - in_tile.row, 16);
    return kIsGrouped ? BoxCorner{at.col, 16 - rows, at.row + rows} : BoxCorner{at.col, at.row, work.batch};
  }

  // Lays a patch out as the copy engine's swizzle for rows of this length does.
  template <class T>
  static BIMETAL_INLINE void write_box(u8* box, const float* values) {
    constexpr u32 kRowBytes = Results::kPatchCols * sizeof(T);
    const auto address = [&](Point at) {
      const u32 key = at.row * kRowBytes / 128 % greater(kRowBytes / 16, 1u) * 16;
      return shared_address(box) + at.row * kRowBytes + (at.col * sizeof(T) ^ key);
    };
    // Boxes are aligned to their rows' length, so moving along a row is one XOR.
    const u32 first =
        address(sizeof(T) == 2 ? Point{lane_index() % 16, lane_index() / 16 * 8} : Results::lane_offset());
#pragma unroll
    for (int i = 0; i < Results::kValues; i += sizeof(T) == 2 ? 8 : 2) {
      const u32 place = (first ^ Results::offset(i).col * sizeof(T)) + Results::offset(i).row * kRowBytes;
      if constexpr (sizeof(T) == 2) {
        const auto pairs = round_run<T, 8>(values + i);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(place), "r"(pairs.at[0]),
                     "r"(pairs.at[1]), "r"(pairs.at[2]), "r"(pairs.at[3])
                     : "memory");
      } else {
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(place), "h"(round_run<T, 2>(values + i).at[0]) : "memory");
      }
    }
  }

  u32 stores_ = 0;
};

}  // namespace bimetal
