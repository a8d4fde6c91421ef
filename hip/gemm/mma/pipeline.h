// The K loop for matrix instructions that take their operands from registers: mma.sync, MFMA and WMMA.
// A block takes one tile, and every warp both loads and multiplies.
//
// A step is multiplied in pieces, each of them one patch of the warp's share by one pass along K. An architecture
// supplies a Feed, which keeps the stages full:
//   Feed(args, work, stages), fill_first_stage()
//                              the start, around other work that can overlap the first loads. It awaits the previous
//                              kernel
//   for_each_step(visit)       the loop itself. After it, every warp may read the tile's coefficients
//   await(step)                returns when every warp may read the step's stage
//   reads_before(piece)        how many pieces must be in registers before this one is multiplied. Those past a step's
//                              end are the next step's
//   beside<piece>(step, multiply)
//                              calls multiply(), with whatever copying should overlap it
// a ScaleFeed{args, work}, whose refill(window, step) writes block scales for await(step) to publish;
// a Promoter, which moves partial sums to the accumulators:
//   add(patch, multiply, read_scales, accumulators)
//                              a piece, whose atoms multiply(sums, first, count) adds to a patch of sums
//   finish(accumulators)       after the last
// and an Atom, its matrix instruction seen as a 16x16 product:
//   kK, kReads                 the bytes of K that it takes, and the 16-byte reads per lane and operand
//   token_source(lane), weight_source(lane)
//                              the row and chunk that a lane reads first. Both operands permute K alike, if at all
//   read(address)              that read
//   column_of(row)             the tile's column that a stage's row of weights holds. It permutes within 32
//   multiply(sums, tokens, weights)
//   kValues, kRun, kRows, kAlongRow, lane_offset(), offset(i)
//                              where the sums land, as in Layout
//   kSumFactor                 what turns its sums into true ones
#pragma once

#include "hip/gemm/epilogue/chosen.h"
#include "hip/gemm/schedule/chosen.h"
#include "hip/gemm/split_k.h"

#if !defined(__HIP__)
#include "cuda/sm80/mma.cuh"
#elif defined(__GFX9__)
#include "hip/gemm/mma/amd/cdna.h"
#else
#include "hip/gemm/mma/amd/rdna.h"
#endif

#if !defined(__HIP__)
#include "hip/gemm/mma/async_feed.h"
#include "hip/gemm/mma/promoter.h"
#include "hip/gemm/mma/scale_feed.h"
#else
#include "hip/gemm/mma/amd/feed.h"
#include "hip/gemm/mma/amd/promoter.h"
#include "hip/gemm/mma/amd/scale_feed.h"
#endif

namespace bimetal {

constexpr int kWarpM = kTileM / kWarpsM;

struct Layout {
  static constexpr int kAtoms = kWarpN / 16;
  static constexpr int kPatches = kWarpM / 16, kPatchCols = kWarpN, kValues = kAtoms * Atom::kValues, kRun = Atom::kRun,
                       kRows = Atom::kRows, kAlongRow = Atom::kAlongRow;

  static BIMETAL_INLINE Point corner(u32 warp, int patch) {
    return {int(warp / kWarpsN * kWarpM) + 16 * patch, int(warp % kWarpsN * kWarpN)};
  }
  static BIMETAL_INLINE Point lane_offset() { return Atom::lane_offset(); }
  static BIMETAL_INLINE constexpr Point offset(int i) {
    constexpr int kPeriod = greater(Atom::kValues, kRun);  // a run may span atoms
    return Atom::offset(i % kPeriod) + Point{0, i / kPeriod * (kPeriod / Atom::kValues * 16)};
  }
};

class Pipeline {
  using Window = ScaleWindow<Layout>;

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
    if (Schedule::kReadsMemory) await_previous_kernel();
    const int count = Schedule::count(args_);
    if (Schedule::kReadsMemory && blockIdx.x >= u32(count)) return;  // the host launched for the most there could be
    const int index = block_in_cache_order(count);
    const Work work = Schedule::find(args_, index, Schedule::look_up(args_, index));
    Accumulators<Layout> accumulators;
    accumulators.warp = warp_index();
    compute(work, accumulators);
  }

  BIMETAL_INLINE const TileCoefficients& multiply(const Work& work, Accumulators<Layout>& accumulators) {
    ScaleFeed<Window> scale_feed{args_, work};  // first, so that its loads are older than the operands'
    Feed<kPieces> feed(args_, work, shared_.stages);
    shared_.coefficients.load<kTileWarps>(args_, work, accumulators.warp);
    feed.fill_first_stage();
    accumulators.clear();
    WeightSums<kThreads> weight_sums;
    Promoter<Layout> promoter;

    Fragments fragments;
    if constexpr (kEarlyPieces > 0) {
      feed.await(0);
#pragma unroll
      for (int piece = 0; piece < kEarlyPieces; ++piece)
        read_piece(piece, shared_.stages[0], accumulators.warp, fragments);
    }
    feed.for_each_step([&](u32 step) {
      const int first_group = refresh_scales(scale_feed, step);
      if constexpr (kEarlyPieces == 0) feed.await(step);
      if constexpr (kHasZeroPoint) weight_sums.add<kTileK>(shared_.stages[step % kStages].weights, threadIdx.x);
      multiply_from<0>(step, first_group, feed, fragments, promoter, accumulators);
    });
    if constexpr (kPromotes) promoter.finish(accumulators);

    if constexpr (Atom::kSumFactor != 1) {
#pragma unroll
      for (Sum& sum : accumulators.sums) sum *= Atom::kSumFactor;
    }
    if constexpr (kHasZeroPoint) {
      weight_sums.store(shared_.coefficients, Atom::column_of(threadIdx.x));
      __syncthreads();
    }
    return shared_.coefficients;
  }

  BIMETAL_INLINE Exchange exchange(const Work& work) { return {args_, work, shared_.arrivals}; }
  BIMETAL_INLINE void store(const Work&, const Patch<ResultsOf<Layout>>& patch) { patch.store(); }
  BIMETAL_INLINE void sync_row(int /*warp*/) { __syncthreads(); }

 private:
  // A pass holds its weights in registers and walks down the tokens, so promotion needs only one patch of partial sums.
  static constexpr int kPassK = kPromotes ? lesser(kTileK, kPromotionK) : Atom::kK, kPassAtoms = kPassK / Atom::kK;
  static constexpr int kPasses = kTileK / kPassK, kPieces = kPasses * Layout::kPatches;
  static constexpr int kEarlyPieces = Feed<kPieces>::reads_before(kPieces - 1) - kPieces;  // read in the step before

  // A whole step's, but each has registers only from its read to its last use.
  struct Fragments {
    Atom::Chunk weights[kPasses][kPassAtoms][Layout::kAtoms][Atom::kReads], tokens[kPieces][kPassAtoms][Atom::kReads];
  };

  // Returns the place in the window of the step's first group.
  BIMETAL_INLINE int refresh_scales(ScaleFeed<Window>& scale_feed, u32 step) {
    if constexpr (kHasBlockScales) {
      if (step % Window::kSteps == 0) scale_feed.refill(shared_.window, step);
      return step % Window::kSteps * (kTileK / kScaleGroup);
    }
    return 0;
  }

  // Rows that are 16 apart share their swizzle, so `down` becomes a constant in the instruction.
  static BIMETAL_INLINE void read_fragment(Atom::Chunk (&fragment)[Atom::kReads], const u8* rows, Point source,
                                           int down, int k) {
#pragma unroll
    for (int i = 0; i < Atom::kReads; ++i) {
      const int chunk = (k + i * Atom::kK / Atom::kReads) / 16;
      fragment[i] = Atom::read(rows + swizzled(source.row, source.col + chunk) + down * kTileK);
    }
  }

  static BIMETAL_INLINE void read_piece(int piece, const Stage& stage, int warp, Fragments& fragments) {
    const int pass = piece / Layout::kPatches, patch = piece % Layout::kPatches;
    const Point corner = Layout::corner(warp, 0);
#pragma unroll
    for (int along_k = 0; along_k < kPassAtoms; ++along_k) {
      const int k = pass * kPassK + along_k * Atom::kK;
      read_fragment(fragments.tokens[piece][along_k], stage.tokens + corner.row * kTileK,
                    Atom::token_source(lane_index()), 16 * patch, k);
      if (patch > 0) continue;
#pragma unroll
      for (int atom = 0; atom < Layout::kAtoms; ++atom)
        read_fragment(fragments.weights[pass][along_k][atom], stage.weights + corner.col * kTileK,
                      Atom::weight_source(lane_index()), 16 * atom, k);
    }
  }

  BIMETAL_INLINE void multiply_piece(int piece, int first_group, const Fragments& fragments, Promoter<Layout>& promoter,
                                     Accumulators<Layout>& accumulators) {
    const int pass = piece / Layout::kPatches, patch = piece % Layout::kPatches;
    const auto multiply = [&](Sum* sums, int first_atom, int atoms) {
#pragma unroll
      for (int i = 0; i < kPassAtoms * atoms; ++i) {
        const int along_k = i / atoms, atom = first_atom + i % atoms;
        Atom::multiply(sums + atom * Atom::kValues, fragments.tokens[piece][along_k],
                       fragments.weights[pass][along_k][atom]);
      }
    };
    const auto read_scales = [&] { return shared_.window.read(accumulators.warp, first_group + pass); };
    if constexpr (kPromotes) {
      promoter.add(patch, multiply, read_scales, accumulators);
    } else {
      multiply(accumulators.sums + patch * Layout::kValues, 0, Layout::kAtoms);
    }
  }

  template <int kPiece>
  BIMETAL_INLINE void multiply_from(u32 step, int first_group, Feed<kPieces>& feed, Fragments& fragments,
                                    Promoter<Layout>& promoter, Accumulators<Layout>& accumulators) {
    constexpr int kRead = kPiece == 0 ? kEarlyPieces : Feed<kPieces>::reads_before(kPiece - 1);
    constexpr int kNeeded = Feed<kPieces>::reads_before(kPiece);
#pragma unroll
    for (int piece = kRead; piece < kNeeded; ++piece) {
      if (piece == kPieces) feed.await(step + 1);  // after the last step, what is read goes unused
      read_piece(piece % kPieces, shared_.stages[(step + piece / kPieces) % kStages], accumulators.warp, fragments);
    }
    feed.template beside<kPiece>(step, [&] { multiply_piece(kPiece, first_group, fragments, promoter, accumulators); });
    if constexpr (kPiece + 1 < kPieces)
      multiply_from<kPiece + 1>(step, first_group, feed, fragments, promoter, accumulators);
  }

  const GemmArgs& args_;
  Shared& shared_;
};

}  // namespace bimetal
