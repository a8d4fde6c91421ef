// The gated Epilogue, with its results quantized as the next GEMM takes them. A row of a tile is one group.
#pragma once

#include "hip/gemm/epilogue/gated.h"

namespace bimetal {

template <class Layout>
struct QuantizedEpilogue {
  using Results = GatedLayout<Layout>;
  static_assert(!kQuantizes || (kTileOutN == kScaleGroup && kAreSame<Sum, float>));

  const GemmArgs& args;
  const Work& work;
  const TileCoefficients& coefficients;
  Accumulators<Layout>& accumulators;

  // Leaves each result in its gate's place, and each warp's largest magnitudes in shared memory.
  template <class Pipeline>
  BIMETAL_INLINE void reduce_rows(Pipeline& pipeline) {
    const GatedEpilogue<Layout> gated{args, work, coefficients, accumulators};
    u32 peaks[Results::kRows];  // as bits, since NaN then beats every number, and so reaches the scale
#pragma unroll
    for (int index = 0; index < Results::kPatches; ++index) {
      const Point corner = Results::corner(accumulators.warp, index);
      const Patch<Results> patch = gated.finish(index, corner);
#pragma unroll
      for (u32& peak : peaks) peak = index % Results::kPatchesAcross == 0 ? 0 : peak;
#pragma unroll
      for (int i = 0; i < Results::kValues; ++i) {
        result(index, i) = patch.values[i];
        peaks[row_of(i)] = greater(peaks[row_of(i)], magnitude_bits(patch.values[i]));
      }
      if ((index + 1) % Results::kPatchesAcross == 0) publish(peaks, corner);
    }
    pipeline.sync_row(accumulators.warp);
  }

  BIMETAL_INLINE Patch<Results> finish(int index, Point corner) const {
    float reciprocals[Results::kRows];
#pragma unroll
    for (int i = 0; i < Results::kRows; ++i) {
      const int row = own_row(corner, i);
      u32 peak = 0;
#pragma unroll
      for (u32 of_warp : coefficients.peaks[row]) peak = greater(peak, of_warp);
      const float scale = usable_scale(bit_cast<float>(peak) * (1 / OperandFloat8::kMax));
      if (corner.col + Results::lane_offset().col == 0 && row < work.size.row) {
        const i64 token = i64(kIsGrouped ? 0 : work.batch) * args.m + work.corner.row + row;
        args.group_scales[token * (u32(args.n) / kScaleGroup) + u32(work.corner.col) / kScaleGroup] = scale;
      }
      reciprocals[i] = approximate_reciprocal(scale);
    }
    Patch<Results> patch(args, work, coefficients, corner);
#pragma unroll
    for (int i = 0; i < Results::kValues; ++i) patch.values[i] = result(index, i) * reciprocals[row_of(i)];
    return patch;
  }

 private:
  static BIMETAL_INLINE constexpr int row_of(int i) { return i / Results::kRun % Results::kRows; }
  static BIMETAL_INLINE int own_row(Point corner, int i) {
    return corner.row + Results::lane_offset().row + Results::offset(i * Results::kRun).row;
  }
  BIMETAL_INLINE Sum& result(int index, int i) const {
    return accumulators.sums[Results::gate_of(index * Results::kValues + i)];
  }

  BIMETAL_INLINE void publish(const u32 (&peaks)[Results::kRows], Point corner) const {
#pragma unroll
    for (int i = 0; i < Results::kRows; ++i) {
      u32 peak = peaks[i];
#pragma unroll
      for (int mask = 1; mask < kWarpSize; mask *= 2)
        if (mask & Results::kAlongRow) peak = greater(peak, exchange_lanes(peak, mask));
      if (Results::lane_offset().col == 0) coefficients.peaks[own_row(corner, i)][corner.col / kWarpOutN] = peak;
    }
  }
};

}  // namespace bimetal
