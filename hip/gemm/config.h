// What one build of the GEMM is compiled for. Everything else, the shape included, is an argument.
#pragma once

#include "hip/core/numbers.h"
#include "hip/gemm/args.h"

namespace bimetal {

constexpr DType kOperandType = DType::BIMETAL_OPERAND_TYPE;
constexpr Summation kSummation = Summation::BIMETAL_SUMMATION;
// Nearly every layer asks for aligned 16-bit output and at most a bias, with or without an activation. Those two
// endings are straight code, and so is the one that quantizes. The general one is a loop, so that its many options are
// compiled once.
enum class Ending { kPlain, kActivated, kQuantized, kGeneral };
constexpr Ending kEnding = Ending::BIMETAL_EPILOGUE;
constexpr bool kHasEveryOption = kEnding == Ending::kGeneral, kQuantizes = kEnding == Ending::kQuantized;

constexpr bool kIsGrouped = Grouping::BIMETAL_GROUPING != Grouping::kDense,
               kGathers = Grouping::BIMETAL_GROUPING == Grouping::kGathered;

constexpr int kShuffleRows = BIMETAL_SHUFFLE_ROWS;  // R of a weight in shuffle_weight's (R, 16) layout, else 0

// A tile's rows are tokens and its columns are weight rows. One K step takes kTileK bytes of each.
constexpr int kTileM = BIMETAL_TILE_M, kTileN = BIMETAL_TILE_N, kTileK = BIMETAL_TILE_K;
constexpr int kWarpsM = BIMETAL_WARPS_M, kWarpsN = BIMETAL_WARPS_N;          // the warps that share a tile
constexpr int kStages = BIMETAL_STAGES;                                      // K steps held in shared memory
constexpr int kClusterM = BIMETAL_CLUSTER_M, kClusterN = BIMETAL_CLUSTER_N;  // tiles that share their loads

constexpr int kTileWarps = kWarpsM * kWarpsN, kTileThreads = kTileWarps * kWarpSize;
// Matrix instructions give a warp 16 rows at least, even where the tile ends sooner.
constexpr int kComputedM = greater(kTileM, 16 * kWarpsM);
constexpr int kWarpN = kTileN / kWarpsN;

// A gated weight has two halves, args.n rows of gates and then as many of ups. A tile takes strips of kStrip rows from
// each in turn, so that one thread holds both sums of a result, and the tile makes half as many results as it has
// columns. Any other weight is one half.
constexpr bool kIsGated = BIMETAL_STRIP > 0;
constexpr int kStrip = kIsGated ? BIMETAL_STRIP : kWarpN, kHalves = kIsGated ? 2 : 1;
constexpr int kTileOutN = kTileN / kHalves, kWarpOutN = kWarpN / kHalves;
static_assert(kWarpOutN % kStrip == 0, "a warp must have whole pairs of strips");

// Of a column of the tile: the half that it comes from, and its place in that half, which is its result's.
__host__ BIMETAL_INLINE constexpr int half_of(u32 col) { return col / kStrip % kHalves; }
__host__ BIMETAL_INLINE constexpr int out_col(u32 col) {
  return kIsGated ? col / (2 * kStrip) * kStrip + col % kStrip : col;
}

// The side of a block of weights that shares a scale, and the length of a token's group.
constexpr int kScaleGroup = 128;
constexpr int kPromotionK = 128;  // how far an FP8 sum runs in the matrix units before it is moved to fp32
constexpr bool kIsInt8 = kOperandType == DType::kInt8;
constexpr bool kHasZeroPoint = kSummation == Summation::kZeroPoint, kHasBlockScales = kSummation == Summation::kBlock;
constexpr bool kPromotes = kSummation == Summation::kPromoted || kHasBlockScales;

using Sum = Either<kIsInt8, i32, float>;
using OperandFloat8 = Float8<kOperandType == DType::kFloat8E4m3fnuz>;

static_assert(!kHasBlockScales || kTileK % kScaleGroup == 0, "a K step must hold whole scale groups");
static_assert(!kHasBlockScales || kPromotionK == kScaleGroup, "each promotion applies one group's scales");
static_assert(!(kIsGated || kIsGrouped) || (!kHasZeroPoint && kShuffleRows == 0));
static_assert(!kIsGrouped || kClusterN == 1);
static_assert(!kHasZeroPoint || kShuffleRows == 0, "weight rows are summed in their plain layout");

}  // namespace bimetal
