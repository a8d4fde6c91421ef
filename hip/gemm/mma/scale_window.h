// The register pipeline's block scales, for a window of K.
#pragma once

#include "hip/gemm/accumulators.h"

namespace bimetal {

template <class Layout>
class alignas(16) ScaleWindow {
  using Scales = typename Accumulators<Layout>::Scales;

 public:
  static constexpr int kGroups = BIMETAL_WINDOW_GROUPS, kSteps = kGroups * kScaleGroup / kTileK;

  // Starts at `step` of the work's slice. Reading several groups of a row at once makes row-major scales coalesce.
  BIMETAL_INLINE void load(const GemmArgs& args, const Work& work, int step, u32 thread) {
    constexpr int kRowsAtOnce = kTileThreads / kGroups;
    const int own_group = thread % kGroups, row = thread / kGroups;
    const int group = (work.first_step + step) * (kTileK / kScaleGroup) + own_group;
#pragma unroll 1
    for (int span = row; span * kSpan < work.size.col; span += kRowsAtOnce) {
      const int block = scale_block(args, 0, work.corner.col + span * kSpan);
      gather<kSpans, kHalves>(args.b_scale, block_scale_offset(args, args.b_scale, work, block, group),
                              scale_block(args, 1, 0) * args.b_scale.stride, kHalves, &b_[own_group][span]);
    }
    gather<kRowsAtOnce, lesser(ceil_div(kTileM, kRowsAtOnce), 8)>(
        args.a_scale, block_scale_offset(args, args.a_scale, work, work.corner.row + row, group),
        kRowsAtOnce * args.a_scale.stride, count_below<kRowsAtOnce>(row, work.size.row), &a_[own_group][row]);
  }

  BIMETAL_INLINE Scales read(int warp, int group) const {
    Scales scales{};
    if constexpr (kHasBlockScales) {
#pragma unroll
      for (int i = 0; i < Layout::kPatches * Layout::kRows; ++i) {
        const int patch = i / Layout::kRows, row = i % Layout::kRows;
        const float* a = &a_[group][Layout::corner(warp, patch).row + Layout::lane_offset().row];
        scales.a[patch][row] = a[Layout::offset(row * Layout::kRun).row];
      }
#pragma unroll
      for (int i = 0; i < kWarpN / kSpan; ++i) {
        const int half = i / (kWarpOutN / kSpan), span = i % (kWarpOutN / kSpan);
        scales.b[half][span] = b_[group][half * kSpans + u32(Layout::corner(warp, 0).col) / kHalves / kSpan + span];
      }
    }
    return scales;
  }

 private:
  static constexpr int kSpan = Accumulators<Layout>::kScaleSpan, kSpans = kTileOutN / kSpan;

  // Without block scales they take next to no room. The rows of `a_` are padded against bank conflicts.
  float b_[kHasBlockScales ? kGroups : 1][kHasBlockScales ? ceil_div(kTileN / kSpan, 4) * 4 : 1];
  float a_[kHasBlockScales ? kGroups : 1][kHasBlockScales ? kTileM + 32 / kGroups : 1];
};

}  // namespace bimetal
