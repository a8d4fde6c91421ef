// The Epilogue that makes activation(gate) * up of each pair of sums. hip/gemm/config.h says where those lie.
#pragma once

#include "hip/gemm/accumulators.h"
#include "hip/gemm/epilogue/patch.h"

namespace bimetal {

// Where the results lie, given the Layout of the sums. That must hold each 16 rows' sums together, from left to right.
template <class Sums>
struct GatedLayout {
  static constexpr int kPatchCols = lesser(Sums::kPatchCols, kWarpOutN), kPatchesAcross = kWarpOutN / kPatchCols;
  static constexpr int kValues = 16 * kPatchCols / kWarpSize, kPatches = Sums::kPatches * Sums::kValues / kValues / 2;
  static constexpr int kRun = lesser(Sums::kRun, kStrip), kRows = Sums::kRows, kAlongRow = Sums::kAlongRow;

  // Among a thread's sums, those of its result number `i`. A strip that is narrower than a run cuts it into pieces.
  static constexpr int kStripValues = kStrip < Sums::kRun ? kStrip : 16 * kStrip / kWarpSize;
  static __host__ BIMETAL_INLINE constexpr int gate_of(int i) {
    return i / kStripValues * 2 * kStripValues + i % kStripValues;
  }
  static __host__ BIMETAL_INLINE constexpr int up_of(int i) { return gate_of(i) + kStripValues; }

  static BIMETAL_INLINE Point corner(u32 warp, u32 patch) {
    const Point first = Sums::corner(warp, patch / kPatchesAcross * (kWarpN / Sums::kPatchCols));
    return {first.row, int(first.col / 2u + patch % kPatchesAcross * kPatchCols)};
  }
  static BIMETAL_INLINE Point lane_offset() { return of_result(Sums::lane_offset()); }
  static BIMETAL_INLINE constexpr Point offset(int i) { return of_result(Sums::offset(gate_of(i))); }

 private:
  static BIMETAL_INLINE constexpr Point of_result(Point gate) { return {gate.row, out_col(gate.col)}; }
};

template <class Layout>
struct GatedEpilogue {
  using Results = GatedLayout<Layout>;

  const GemmArgs& args;
  const Work& work;
  const TileCoefficients& coefficients;
  Accumulators<Layout>& accumulators;

  template <class Pipeline>
  BIMETAL_INLINE void reduce_rows(Pipeline&) {}

  BIMETAL_INLINE Patch<Results> finish(int index, Point corner) const {
    Patch<Results> gates(args, work, coefficients, corner), ups(args, work, coefficients, corner);
    with_constant<Results::kPatches>(index, [&](int known) {
#pragma unroll
      for (int i = 0; i < Results::kValues; ++i) {
        gates.take(i, accumulators.as_float(Results::gate_of(known * Results::kValues + i)));
        ups.take(i, accumulators.as_float(Results::up_of(known * Results::kValues + i)));
      }
    });
    gates.scale_and_add_bias(0);
    ups.scale_and_add_bias(1);
    apply_gates(args.activation, gates.values, ups.values);
    gates.scale_output();
    return gates;
  }
};

}  // namespace bimetal
