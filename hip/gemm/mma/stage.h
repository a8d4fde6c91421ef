// One K step's operands in shared memory, for hip/gemm/mma/pipeline.h, and which of them a thread copies there.
// It needs the Atom, so include that first.
#pragma once

#include "hip/gemm/schedule/work.h"

namespace bimetal {

constexpr int kChunksPerRow = kTileK / 16, kRowsPerCopy = kTileThreads / kChunksPerRow;
constexpr int kSwizzleRows = kChunksPerRow >= 16 && kRowsPerCopy % 16 == 0 ? 16 : 8;
static_assert(kRowsPerCopy % kSwizzleRows == 0, "a thread's rows must share their swizzle");

// Where a warp's chunks can only land side by side, the swizzle decides which chunk a thread loads.
constexpr bool kCopiesInLaneOrder = BIMETAL_DIRECT_TO_LDS;

struct alignas(128) Stage {
  u8 tokens[kTileM * kTileK], weights[kTileN * kTileK];
};

// Where a 16-byte chunk lies in a stage. The XOR puts the same chunk of adjacent rows in different banks: 8 rows
// span 32 banks, and 16 span the 64 that gfx950 has.
BIMETAL_INLINE u32 swizzled(u32 row, u32 chunk) {
  const u32 key = kChunksPerRow >= 8 ? row % kSwizzleRows : row * kChunksPerRow / 8 % kChunksPerRow;
  return row * kTileK + (chunk ^ key) * 16;
}

// One thread's chunks of kRows rows of an operand.
template <int kRows, int kShuffle>
class OwnChunks {
  static constexpr int kInterleave = greater(kShuffle, 1);

 public:
  static constexpr int kCount = ceil_div(kRows, kRowsPerCopy);

  // Row i of the tile is row first_row + source_of(i) of the matrix.
  template <class SourceOf>
  BIMETAL_INLINE OwnChunks(const Matrix& matrix, int batch, int first_row, SourceOf source_of) {
    // A shuffled tile starts at a multiple of kShuffle rows, where both layouts agree.
    base_ = static_cast<const u8*>(matrix.data) + batch * matrix.batch_stride + first_row * matrix.stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u32 row = source_of(own_row(i));
      const u32 in_group = row % kInterleave;
      offsets_[i] = (row - in_group) * u32(matrix.stride) + (own_chunk() * kInterleave + in_group) * 16;
      pin(offsets_[i]);  // or the compiler may work it out again at every step
    }
  }

  // In the step that starts at `k`, chunk i comes from origin(k) + source(i) and goes to destination(i).
  BIMETAL_INLINE const u8* origin(int k) const { return base_ + i64(k) * kInterleave; }
  BIMETAL_INLINE u32 source(int i) const { return offsets_[i]; }
  static BIMETAL_INLINE u32 destination(int i) { return swizzled(own_row(0), own_chunk()) + i * kRowsPerCopy * kTileK; }

  // Not every thread has a last chunk.
  static BIMETAL_INLINE bool has(int i) { return (i + 1) * kRowsPerCopy <= kRows || own_row(i) < kRows; }

  // How much of each chunk lies before the end of K.
  static BIMETAL_INLINE int bytes(int k, int k_end) { return lesser(greater(k_end - k - own_chunk() * 16, 0), 16); }

  static BIMETAL_INLINE int own_row(int i) { return threadIdx.x / kChunksPerRow + i * kRowsPerCopy; }

 private:
  static BIMETAL_INLINE int own_chunk() {
    const u32 place = threadIdx.x % kChunksPerRow;
    return kCopiesInLaneOrder ? swizzled(own_row(0), place) % kTileK / 16 : place;
  }

  const u8* base_;
  i32 offsets_[kCount];
};

// In both operands, rows past the edge repeat the last one, and their results are never stored.
struct TokenChunks : OwnChunks<kTileM, 0> {
  BIMETAL_INLINE TokenChunks(const GemmArgs& args, const Work& work)
      : OwnChunks(args.a, work.batch, kGathers ? 0 : work.corner.row, [&](int row) {
          row = lesser(row, work.size.row - 1);
          return kGathers ? source_row(args, work, row) : row;
        }) {}
};

struct WeightChunks : OwnChunks<kTileN, kShuffleRows> {
  BIMETAL_INLINE WeightChunks(const GemmArgs& args, const Work& work)
      : OwnChunks(args.b, work.batch, work.corner.col, [&](int row) {
          const int col = Atom::column_of(row);
          return half_of(col) * args.n + lesser(out_col(col), work.size.col - 1);
        }) {}
};

}  // namespace bimetal
