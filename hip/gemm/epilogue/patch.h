// From a patch's sums to its output:
//   out = round(activation(((sum * a_scale) * b_scale) * alpha + bias + beta * out) * out_scale)
// Each step rounds once (the build forbids contraction), which is what makes int8 results the same everywhere.
#pragma once

#include "hip/core/activations.h"
#include "hip/gemm/coefficients.h"

namespace bimetal {

// `Layout` is that of the results.
template <class Layout>
class Patch {
 public:
  const Point corner;  // in the tile
  float values[Layout::kValues];

  BIMETAL_INLINE Patch(const GemmArgs& args, const Work& work, const TileCoefficients& tile, Point corner)
      : corner(corner), args_(args), work_(work), tile_(tile), first_(corner + Layout::lane_offset()) {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      a_scales_[row] = kHasBlockScales ? 1 : tile.a_scale[first_.row + Layout::offset(row * kRun).row];
  }

  // The first multiply also does the copy out of the accumulators.
  BIMETAL_INLINE void take(int i, float sum) {
    values[i] = sum * a_scales_[i / kRun % kRows];
    if (kHasEveryOption) pin(values[i]);
  }

  BIMETAL_INLINE void scale_and_add_bias(int half = 0) {
    if (!kHasBlockScales) update([&](float y, int col) { return y * tile_.b_scale[half][col]; });
    if (kHasEveryOption && !kIsGated && args_.alpha != 1) update([&](float y, int) { return y * args_.alpha; });
    if (args_.has_bias) update([&](float y, int col) { return y + tile_.bias[half][col]; });
  }

  BIMETAL_INLINE void accumulate_and_activate() {
    if (kHasEveryOption && args_.beta != 0) add_previous_output();
    if (kHasEveryOption ? args_.activation != Activation::kNone : kEnding == Ending::kActivated)
      activate(args_.activation);
  }

  BIMETAL_INLINE void scale_output() {
    if (kHasEveryOption && args_.has_out_scale) update([&](float y, int) { return y * tile_.out_scale; });
  }

  // Straight from registers, for any alignment and at any edge.
  BIMETAL_INLINE void store() const { !kHasEveryOption || args_.out_is_aligned ? store_runs() : store_elements(); }

  template <class Visit>
  BIMETAL_INLINE void visit_out_type(Visit visit) const {
    if constexpr (kQuantizes) {
      visit(OperandFloat8{});
    } else if constexpr (!kHasEveryOption) {
      args_.out_dtype == DType::kFloat16 ? visit(Float16{}) : visit(Bfloat16{});
    } else {
      visit_type(args_.out_dtype, visit);
    }
  }

 private:
  static constexpr int kRun = Layout::kRun, kRows = Layout::kRows, kPeriod = kRun * kRows,
                       kPeriods = Layout::kValues / kPeriod;

  // By value, so that it never branches.
  static BIMETAL_INLINE float choose(bool first, float a, float b) { return first ? a : b; }

  template <class Update>
  BIMETAL_INLINE void update(Update updated) {
#pragma unroll
    for (int i = 0; i < Layout::kValues; ++i) values[i] = updated(values[i], first_.col + Layout::offset(i).col);
  }

  BIMETAL_INLINE i64 out_offset(Point in_tile) const {
    const Point at = work_.corner + in_tile;
    return work_.batch * args_.out.batch_stride + at.row * args_.out.stride + at.col;
  }

  // A run has at most 16 bytes or is cut into such, so none straddles the end of an aligned row.
  BIMETAL_INLINE void store_runs() const {
    const int room = work_.size.col - first_.col;
    visit_out_type([&](auto type) {
      constexpr int kWidth = lesser<int>(kRun, 16 / sizeof(type));
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Point at = first_ + Layout::offset(row * kRun);
        auto* out = static_cast<decltype(type)*>(args_.out.data) + out_offset(at);
#pragma unroll
        for (int j = 0; j < kPeriods * kRun; j += kWidth) {
          const int i = j / kRun * kPeriod + j % kRun, col = Layout::offset(i).col;
          if (at.row < work_.size.row && col < room) store_run<kWidth>(out + col, &values[row * kRun + i]);
        }
      }
    });
  }

  // The layout repeats every kPeriod values, so the element-wise paths loop over the phases of that period. They are
  // rare, and unrolled they would double the compile time.
  // Calls visit(the place in `out`, which period, whether that place exists) for each value of one phase.
  template <class Visit>
  BIMETAL_INLINE void for_each_in_phase(int phase, Visit visit) const {
    const Point at = first_ + Layout::offset(phase);
    const i64 offset = out_offset(at);
    const int room = at.row < work_.size.row ? work_.size.col - at.col : 0;
    visit_type(args_.out_dtype, [&](auto type) {
      auto* out = static_cast<decltype(type)*>(args_.out.data) + offset;
#pragma unroll
      for (int period = 0; period < kPeriods; ++period) {
        const int col = Layout::offset(period * kPeriod).col;
        visit(out + col, period, col < room);
      }
    });
  }

  BIMETAL_INLINE void store_elements() const {
#pragma unroll 1
    for (int phase = 0; phase < kPeriod; ++phase) {
      float chosen[kPeriods] = {};
#pragma unroll
      for (int i = 0; i < Layout::kValues; ++i)
        chosen[i / kPeriod] = choose(i % kPeriod == phase, values[i], chosen[i / kPeriod]);
      for_each_in_phase(phase, [&](auto* out, int period, bool exists) {
        if (exists) store_run<1>(out, &chosen[period]);
      });
    }
  }

  BIMETAL_INLINE void add_previous_output() {
#pragma unroll 1
    for (int phase = 0; phase < kPeriod; ++phase) {
      float terms[kPeriods];
      for_each_in_phase(phase, [&](auto* out, int period, bool exists) {
        terms[period] = args_.beta * to_float(load_or_zero(out, exists));
      });
#pragma unroll
      for (int i = 0; i < Layout::kValues; ++i)
        values[i] = choose(i % kPeriod == phase, values[i] + terms[i / kPeriod], values[i]);
    }
  }

  BIMETAL_INLINE void activate(Activation activation) {
    if (activation == Activation::kRelu) return update([](float y, int) { return y < 0 ? 0 : y; });  // keeps NaN
    const Swish swish(1, activation == Activation::kGelu);
    update([&](float y, int) { return swish(y); });
  }

  const GemmArgs& args_;
  const Work& work_;
  const TileCoefficients& tile_;
  const Point first_;  // this thread's first value
  float a_scales_[kRows];
};

// Calls visit(index) for one of kCount patches, with an index that is a constant. Registers cannot be indexed at run
// time, so the general ending's loop branches to the right ones.
template <int kCount, int kCandidate = 0, class Visit>
BIMETAL_INLINE void with_constant(int index, Visit visit) {
  if constexpr (!kHasEveryOption) {
    visit(index);
  } else {
    if constexpr (kCandidate + 1 < kCount) {
      if (index != kCandidate) return with_constant<kCount, kCandidate + 1>(index, visit);
    }
    visit(kCandidate);
    keep_apart<kCandidate>();
  }
}

}  // namespace bimetal
