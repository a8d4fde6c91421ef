// The K loop for matrix instructions that take their operands from registers: mma.sync, MFMA and WMMA.
// A block takes one tile, and every warp both loads and multiplies.
//
// An architecture supplies a Copier, which moves 16-byte chunks from global to shared memory, and an Atom, its
// matrix instruction seen as a 16x16 product:
//   kK, kReads                 the bytes of K that it takes, and the 16-byte reads per lane and operand
//   token_source(lane), weight_source(lane)
//                              the row and chunk that a lane reads first. Both operands permute K alike, if at all
//   read(address)              that read
//   multiply(sums, tokens, weights)
//   kValues, kRun, kRows, lane_offset(), offset(i)
//                              where the sums land, as in Layout
//   kSumFactor                 what turns its sums into true ones
#pragma once

#include "hip/gemm/epilogue.h"
#include "hip/gemm/split_k.h"

#if !defined(__HIP__)
#include "cuda/sm80.cuh"
#elif defined(__GFX9__)
#include "hip/arch/cdna.h"
#else
#include "hip/arch/rdna.h"
#endif

namespace bimetal {

constexpr int kWarpM = kTileM / kWarpsM;
constexpr int kChunksPerRow = kTileK / 16;

struct Layout {
  static constexpr int kAtoms = kWarpN / 16;
  static constexpr int kPatches = kWarpM / 16, kPatchCols = kWarpN, kValues = kAtoms * Atom::kValues, kRun = Atom::kRun,
                       kRows = Atom::kRows;

  static BIMETAL_INLINE Point corner(u32 warp, int patch) {
    return {int(warp / kWarpsN * kWarpM) + 16 * patch, int(warp % kWarpsN * kWarpN)};
  }
  static BIMETAL_INLINE Point lane_offset() { return Atom::lane_offset(); }
  static BIMETAL_INLINE constexpr Point offset(int i) {
    return Atom::offset(i % Atom::kValues) + Point{0, i / Atom::kValues * 16};
  }
};

// Where a chunk lies in a stage. The XOR puts the same chunk of 8 adjacent rows in 8 different sets of banks.
BIMETAL_INLINE u32 swizzled(u32 row, u32 chunk) {
  const u32 key = kChunksPerRow >= 8 ? row % 8 : row * kChunksPerRow / 8 % kChunksPerRow;
  return row * kTileK + (chunk ^ key) * 16;
}

// One thread's part in loading kRows rows of an operand. Rows past the edge repeat the last one and are never stored.
template <int kRows, int kShuffle>
class OperandLoader {
 public:
  BIMETAL_INLINE OperandLoader(const Matrix& matrix, int batch, int first_row, int rows) {
    // A shuffled tile starts at a multiple of kShuffle rows, where both layouts agree.
    base_ = static_cast<const u8*>(matrix.data) + batch * matrix.batch_stride + first_row * matrix.stride;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const u32 row = lesser(own_row(i), rows - 1), in_group = row % kInterleave;
      offsets_[i] = (row - in_group) * u32(matrix.stride) + (own_chunk() * kInterleave + in_group) * 16;
    }
  }

  BIMETAL_INLINE void start(u8* stage, int k, int k_end) {
    const u8* from = base_ + i64(k) * kInterleave;
    if (k + kTileK <= k_end) {
      for_each_copy([&](int i, u32 to) { copiers_[i].start(stage + to, from + offsets_[i]); });
    } else {
      const int bytes = lesser(greater(k_end - k - own_chunk() * 16, 0), 16);
      for_each_copy(
          [&](int i, u32 to) { copiers_[i].start_partial(stage + to, bytes ? from + offsets_[i] : base_, bytes); });
    }
  }

  BIMETAL_INLINE void finish(u8* stage) {
    for_each_copy([&](int i, u32 to) { copiers_[i].finish(stage + to); });
  }

 private:
  static constexpr int kRowsPerCopy = kTileThreads / kChunksPerRow, kCopies = ceil_div(kRows, kRowsPerCopy);
  static constexpr int kInterleave = greater(kShuffle, 1);

  static BIMETAL_INLINE int own_row(int i) { return threadIdx.x / kChunksPerRow + i * kRowsPerCopy; }
  static BIMETAL_INLINE int own_chunk() { return threadIdx.x % kChunksPerRow; }

  template <class Copy>
  static BIMETAL_INLINE void for_each_copy(Copy copy) {
    static_assert(kRowsPerCopy % 8 == 0, "a thread's rows must share their swizzle");
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      if ((i + 1) * kRowsPerCopy <= kRows || own_row(i) < kRows)
        copy(i, swizzled(own_row(0), own_chunk()) + i * kRowsPerCopy * kTileK);
  }

  const u8* base_;
  u32 offsets_[kCopies];
  Copier copiers_[kCopies];
};

class Pipeline {
  using Window = Accumulators<Layout>::Window;
  struct alignas(128) Stage {
    u8 tokens[kTileM * kTileK], weights[kTileN * kTileK];
  };

 public:
  static constexpr int kThreads = kTileThreads;
  static constexpr bool kCanSplitK = true;
  using Exchange = WorkspaceExchange;

  struct Shared {
    Stage stages[kStages];
    TileCoefficients coefficients;
    Window window;
    u32 arrivals;
  };

  BIMETAL_INLINE Pipeline(const GemmArgs& args, Shared& shared) : args_(args), shared_(shared) {}

  template <class Compute>
  BIMETAL_INLINE void for_each_tile(Compute compute) {
    allow_next_kernel();
    const Work work = find_work(args_, block_in_cache_order(args_.work_count));
    await_previous_kernel();
    Accumulators<Layout> accumulators;
    accumulators.warp = warp_index();
    compute(work, accumulators);
  }

  BIMETAL_INLINE const TileCoefficients& multiply(const Work& work, Accumulators<Layout>& accumulators) {
    OperandLoader<kTileM, 0> tokens(args_.a, work.batch, work.corner.row, work.size.row);
    OperandLoader<kTileN, kShuffleRows> weights(args_.b, work.batch, work.corner.col, work.size.col);
    const auto start_loading = [&](u32 step) {
      if (step < u32(work.steps)) {
        Stage& stage = shared_.stages[step % kStages];
        tokens.start(stage.tokens, (work.first_step + step) * kTileK, args_.k);
        weights.start(stage.weights, (work.first_step + step) * kTileK, args_.k);
      }
      Copier::end_step();
    };

#pragma unroll
    for (int step = 0; step < Copier::kStepsAhead; ++step) start_loading(step);
    shared_.coefficients.load<kTileWarps>(args_, work, accumulators.warp);
    accumulators.clear();
    WeightSums<kThreads> weight_sums;

    u32 step = 0;
    do {
      Stage& stage = shared_.stages[step % kStages];
      if (kStages == 1) __syncthreads();  // with more, the last step's barrier has freed this stage
      const int first_group = refresh_scales(shared_.window, work, step);
      tokens.finish(stage.tokens);
      weights.finish(stage.weights);
      Copier::await_oldest_step();
      __syncthreads();
      start_loading(step + Copier::kStepsAhead);
      if constexpr (kHasZeroPoint) weight_sums.add<kTileK>(stage.weights, threadIdx.x);
#pragma unroll
      for (int k = 0; k < kTileK; k += kPassK) multiply_pass(stage, k, first_group + k / kGroupK, accumulators);
    } while (++step < u32(work.steps));

    if constexpr (Atom::kSumFactor != 1) {
#pragma unroll
      for (Sum& sum : accumulators.sums) sum *= Atom::kSumFactor;
    }
    if constexpr (kHasZeroPoint) {
      weight_sums.store(shared_.coefficients, threadIdx.x);
      __syncthreads();
    }
    return shared_.coefficients;
  }

  BIMETAL_INLINE Exchange exchange(const Work& work) { return {args_, work, shared_.arrivals}; }
  BIMETAL_INLINE void store(const Work&, const Patch<Layout>& patch) { patch.store(); }

 private:
  // A pass holds its weights in registers and walks down the tokens, so promotion needs only one patch of partial sums.
  static constexpr int kPassK = kPromotes ? lesser(kTileK, kGroupK) : Atom::kK, kPassAtoms = kPassK / Atom::kK;

  // Returns the place in the window of the step's first group.
  template <class Scales>
  BIMETAL_INLINE int refresh_scales(Scales& window, const Work& work, u32 step) {
    if constexpr (kHasBlockScales) {
      if (step % Scales::kSteps == 0) {
        __syncthreads();
        window.template load<kThreads>(args_, work, step, threadIdx.x);
      }
      return step % Scales::kSteps * (kTileK / kGroupK);
    }
    return 0;
  }

  static BIMETAL_INLINE void read_fragment(Atom::Chunk (&fragment)[Atom::kReads], const u8* rows, Point source, int k) {
#pragma unroll
    for (int i = 0; i < Atom::kReads; ++i)
      fragment[i] = Atom::read(rows + swizzled(source.row, source.col + (k + i * Atom::kK / Atom::kReads) / 16));
  }

  BIMETAL_INLINE void multiply_pass(const Stage& stage, int k, int group, Accumulators<Layout>& accumulators) {
    const Point corner = Layout::corner(accumulators.warp, 0);
    Atom::Chunk weights[kPassAtoms][Layout::kAtoms][Atom::kReads];
#pragma unroll
    for (int i = 0; i < kPassAtoms * Layout::kAtoms; ++i) {
      const int along_k = i / Layout::kAtoms, atom = i % Layout::kAtoms;
      read_fragment(weights[along_k][atom], stage.weights + (corner.col + 16 * atom) * kTileK,
                    Atom::weight_source(lane_index()), k + along_k * Atom::kK);
    }
#pragma unroll
    for (int patch = 0; patch < Layout::kPatches; ++patch) {
      Sum partial[Layout::kValues] = {};
      Sum* sums = kPromotes ? partial : accumulators.sums + patch * Layout::kValues;
#pragma unroll
      for (int along_k = 0; along_k < kPassAtoms; ++along_k) {
        Atom::Chunk tokens[Atom::kReads];
        read_fragment(tokens, stage.tokens + (corner.row + 16 * patch) * kTileK, Atom::token_source(lane_index()),
                      k + along_k * Atom::kK);
#pragma unroll
        for (int atom = 0; atom < Layout::kAtoms; ++atom)
          Atom::multiply(sums + atom * Atom::kValues, tokens, weights[along_k][atom]);
      }
      if constexpr (kPromotes) accumulators.promote(patch, partial, accumulators.factors(patch, shared_.window, group));
    }
  }

  const GemmArgs& args_;
  Shared& shared_;
};

}  // namespace bimetal
