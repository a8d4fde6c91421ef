// The register pipeline's block scales, for a window of K.
#pragma once

#include "hip/gemm/accumulators.h"

namespace bimetal {

template <class Layout>
struct alignas(16) ScaleWindow {
  using Scales = typename Accumulators<Layout>::Scales;
  static constexpr int kGroups = BIMETAL_WINDOW_GROUPS, kSteps = kGroups * kScaleGroup / kTileK;
  static constexpr int kSpan = Accumulators<Layout>::kScaleSpan, kSpans = kTileOutN / kSpan;
  // Adjacent threads load a row's groups, so that row-major scales coalesce.
  static constexpr int kRowsAtOnce = kTileThreads / kGroups;

  BIMETAL_INLINE Scales read(int warp, int group) const {
    Scales scales{};
    if constexpr (kHasBlockScales) {
#pragma unroll
      for (int i = 0; i < Layout::kPatches * Layout::kRows; ++i) {
        const int patch = i / Layout::kRows, row = i % Layout::kRows;
        const float* first = &a[group][Layout::corner(warp, patch).row + Layout::lane_offset().row];
        scales.a[patch][row] = first[Layout::offset(row * Layout::kRun).row];
      }
#pragma unroll
      for (int i = 0; i < kWarpN / kSpan; ++i) {
        const int half = i / (kWarpOutN / kSpan), span = i % (kWarpOutN / kSpan);
        scales.b[half][span] = b[group][half * kSpans + u32(Layout::corner(warp, 0).col) / kHalves / kSpan + span];
      }
    }
    return scales;
  }

  // Without block scales they take next to no room. The rows of `a` are padded against bank conflicts.
  float b[kHasBlockScales ? kGroups : 1][kHasBlockScales ? ceil_div(kTileN / kSpan, 4) * 4 : 1];
  float a[kHasBlockScales ? kGroups : 1][kHasBlockScales ? kTileM + 32 / kGroups : 1];
};

}  // namespace bimetal
