// Fills the ScaleWindow on AMD GPUs. Loads land in order, so waiting for scales just requested would drain the
// operands' loads too. Each window therefore waits in registers while the one before it is used.
#pragma once

#include "hip/gemm/mma/amd/chunks.h"
#include "hip/gemm/mma/scale_window.h"

namespace bimetal {

template <class Window>
class ScaleFeed {
  static constexpr int kRowsAtOnce = Window::kRowsAtOnce, kSpans = Window::kSpans;

 public:
  BIMETAL_INLINE ScaleFeed(const GemmArgs& args, const Work& work) : args_(args), work_(work) {
    if constexpr (kHasBlockScales) request(0, threadIdx.x);
  }

  // For the window that starts at `step`.
  BIMETAL_INLINE void refill(Window& window, u32 step) {
    u32 thread = threadIdx.x;
    pin(thread);  // or the compiler would keep every address in registers through the K loop
    sync_lds();   // every wave has read the last one
    store(a_, args_.a_scale, thread, window.a[thread % Window::kGroups]);
    store(b_, args_.b_scale, thread, window.b[thread % Window::kGroups]);
    request(step + Window::kSteps, thread);
  }

 private:
  // A thread has one group of every kRowsAtOnce-th row.
  template <int kRows>
  struct Bits {
    u32 at[ceil_div(kRows, kRowsAtOnce)];
  };

  // Rows past the edge repeat the last one.
  BIMETAL_INLINE void request(u32 step, u32 thread) {
    const int group = (work_.first_step + step) * (kTileK / kScaleGroup) + thread % Window::kGroups;
    load(a_, args_.a_scale, thread, group, [&](int row) { return work_.corner.row + lesser(row, work_.size.row - 1); });
    load(b_, args_.b_scale, thread, group, [&](u32 span) {
      const int col = lesser<int>(span % kSpans * Window::kSpan, work_.size.col - 1);
      return scale_block(args_, span / kSpans % kHalves, work_.corner.col + col);
    });
  }

  template <int kRows, class SourceOf>
  BIMETAL_INLINE void load(Bits<kRows>& bits, const Coefficients& from, u32 thread, int group, SourceOf source_of) {
    visit_word_type(from, [&](auto word) {
#pragma unroll
      for (int i = 0; i * kRowsAtOnce < kRows; ++i) {
        const i64 offset = block_scale_offset(args_, from, work_, source_of(own_row(thread, i)), group);
        bits.at[i] = static_cast<const decltype(word)*>(from.data)[offset];
      }
    });
  }

  template <int kRows>
  static BIMETAL_INLINE void store(const Bits<kRows>& bits, const Coefficients& from, u32 thread, float* to) {
#pragma unroll
    for (int i = 0; i * kRowsAtOnce < kRows; ++i)
      if (own_row(thread, i) < kRows) to[own_row(thread, i)] = coefficient_of(bits.at[i], from);
  }

  static BIMETAL_INLINE u32 own_row(u32 thread, int i) { return thread / Window::kGroups + i * kRowsAtOnce; }

  const GemmArgs& args_;
  const Work& work_;
  Bits<kTileM> a_;
  Bits<kHalves * kSpans> b_;
};

}  // namespace bimetal
