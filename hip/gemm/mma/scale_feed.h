// Fills the ScaleWindow where the operands' copies do not wait for other loads.
#pragma once

#include "hip/gemm/mma/scale_window.h"

namespace bimetal {

template <class Window>
struct ScaleFeed {
  const GemmArgs& args;
  const Work& work;

  // For the window that starts at `step`.
  BIMETAL_INLINE void refill(Window& window, int step) {
    constexpr int kRowsAtOnce = Window::kRowsAtOnce, kSpan = Window::kSpan;
    __syncthreads();  // every warp has read the last one
    const int own_group = threadIdx.x % Window::kGroups, row = threadIdx.x / Window::kGroups;
    const int group = (work.first_step + step) * (kTileK / kScaleGroup) + own_group;
#pragma unroll 1
    for (int span = row; span * kSpan < work.size.col; span += kRowsAtOnce) {
      const int block = scale_block(args, 0, work.corner.col + span * kSpan);
      gather<Window::kSpans, kHalves>(args.b_scale, block_scale_offset(args, args.b_scale, work, block, group),
                                      scale_block(args, 1, 0) * args.b_scale.stride, kHalves,
                                      &window.b[own_group][span]);
    }
    gather<kRowsAtOnce, lesser(ceil_div(kTileM, kRowsAtOnce), 8)>(
        args.a_scale, block_scale_offset(args, args.a_scale, work, work.corner.row + row, group),
        kRowsAtOnce * args.a_scale.stride, count_below<kRowsAtOnce>(row, work.size.row), &window.a[own_group][row]);
  }
};

}  // namespace bimetal
