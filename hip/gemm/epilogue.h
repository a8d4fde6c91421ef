// From a patch's sums to its output:
//   out = round(activation(((sum * a_scale) * b_scale) * alpha + bias + beta * out) * out_scale)
// Each step rounds once (the build forbids contraction), which is what makes int8 results the same everywhere.
#pragma once

#include "hip/gemm/coefficients.h"

namespace bimetal {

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
    pin(values[i]);
  }

  BIMETAL_INLINE void finish() {
    if (!kHasBlockScales) update([&](float y, int col) { return y * tile_.b_scale[col]; });
    if (rarely(args_.alpha != 1)) update([&](float y, int) { return y * args_.alpha; });
    if (args_.has_bias) update([&](float y, int col) { return y + tile_.bias[col]; });
    if (rarely(args_.beta != 0)) add_previous_output();
    if (rarely(args_.activation != Activation::kNone)) activate(args_.activation);
    if (rarely(args_.has_out_scale)) update([&](float y, int) { return y * tile_.out_scale; });
  }

  // Straight from registers, for any alignment and at any edge.
  BIMETAL_INLINE void store() const {
    rarely(!args_.out_is_aligned || corner.col + Layout::kPatchCols > work_.size.col) ? store_elements() : store_runs();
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

  BIMETAL_INLINE void store_runs() const {
#pragma unroll
    for (int start = 0; start < kPeriod; start += kRun) {
      const Point at = first_ + Layout::offset(start);
      const i64 offset = out_offset(at);
      if (at.row >= work_.size.row) continue;
      visit_type(args_.out_dtype, [&](auto type) {
        auto* out = static_cast<decltype(type)*>(args_.out.data) + offset;
#pragma unroll
        for (int i = 0; i < Layout::kValues; i += kPeriod)
          store_run<kRun>(out + Layout::offset(i).col, &values[start + i]);
      });
    }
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
    // Both are y * sigmoid(z): z = y for silu, and z = sqrt(8 / pi) (y + 0.044715 y^3) for gelu's tanh form.
    constexpr float kMinusLog2E = -1.44269504f, kGeluSlope = 1.59576912f;
    const float linear = activation == Activation::kGelu ? kMinusLog2E * kGeluSlope : kMinusLog2E;
    const float cubic = activation == Activation::kGelu ? kMinusLog2E * kGeluSlope * 0.044715f : 0;
    update([&](float y, int) {
      return y * approximate_reciprocal(1 + approximate_exp2(y * multiply_add(cubic * y, y, linear)));
    });
  }

  const GemmArgs& args_;
  const Work& work_;
  const TileCoefficients& tile_;
  const Point first_;  // this thread's first value
  float a_scales_[kRows];
};

}  // namespace bimetal
