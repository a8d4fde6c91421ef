// Quantizes values that a kernel computes in fp32, without their going through memory. A Source gives them:
//   Source(args, row)          may come before the previous kernel has ended
//   compute(batch, is_repeat)  fills a Batch. A row that is too long to hold is computed twice
//   kNormalizes                if so, every value is still to be multiplied by
//   factor(total)              where `total` is the sum over the row of each thread's `squares`
#pragma once

#include "hip/core/run.h"
#include "hip/quantize/args.h"

namespace bimetal {

using Input = FloatType<DType::BIMETAL_INPUT_TYPE>;
constexpr int kHeldRuns = BIMETAL_HELD_RUNS, kMaxThreads = BIMETAL_MAX_THREADS, kGroupCols = 128;

// What a thread holds at once. Each run of it lies beside the next thread's.
struct Batch {
  int first_col;
  float values[kHeldRuns][kRunLength];
  u32 peaks[kHeldRuns];  // as bits, since NaN then beats every number, and so reaches the scale

  BIMETAL_INLINE int col(int run) const { return first_col + run * blockDim.x * kRunLength; }
  BIMETAL_INLINE void move(int batches) { first_col = col(batches * kHeldRuns); }

  template <class Source>
  BIMETAL_INLINE void fill(Source& source, bool is_repeat) {
    source.compute(*this, is_repeat);
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      peaks[run] = 0;
#pragma unroll
      for (float value : values[run]) peaks[run] = greater(peaks[run], magnitude_bits(value));
    }
  }
};

struct RowTotals {
  u32 peak = 0;
  float squares = 0;

  // The order of the additions depends on the block's size alone.
  template <bool kHasSquares>
  BIMETAL_INLINE void combine_in_block() {
    __shared__ Pack<u32, 2> of_warp[kMaxThreads / kWarpSize];
    combine_in_warp<kHasSquares>();
    if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = {peak, bit_cast<u32>(squares)};
    __syncthreads();
    const auto own = load_or_zero(of_warp + lane_index(), u32(lane_index()) < blockDim.x / kWarpSize);
    peak = own.at[0], squares = bit_cast<float>(own.at[1]);
    combine_in_warp<kHasSquares>();
  }

 private:
  template <bool kHasSquares>
  BIMETAL_INLINE void combine_in_warp() {
    peak = largest_in_warp(peak);
#pragma unroll
    for (int mask = 1; kHasSquares && mask < kWarpSize; mask *= 2)
      squares += bit_cast<float>(exchange_lanes(bit_cast<u32>(squares), mask));
  }
};

// Finds the scale of each run, and writes both.
class RowWriter {
 public:
  BIMETAL_INLINE RowWriter(const FusedArgs& args, i64 row, float factor, u32 row_peak)
      : args_(args),
        row_(row),
        factor_(factor),
        row_peak_(row_peak),
        limit_(rarely(args.peak_limit) ? *args.peak_limit : bit_cast<float>(0x7f800000)) {}

  BIMETAL_INLINE void write(const Batch& batch) const {
    float reciprocals[kHeldRuns];
    const auto find = [&](auto scale_of) {
#pragma unroll
      for (int run = 0; run < kHeldRuns; ++run) reciprocals[run] = approximate_reciprocal(scale_of(run));
    };
    if (args_.row_scale == RowScale::kToken) {
      find([scale = measured(row_peak_, row_, batch.first_col == 0)](int) { return scale; });
    } else if (args_.row_scale == RowScale::kGroup && kHeldRuns == 2) {
      // Even lanes find the first run's scale and odd ones the second's, which halves the work.
      const bool is_odd = threadIdx.x % 2;
      const u32 first = batch.peaks[0], second = batch.peaks[kHeldRuns - 1];
      const u32 peak = greater(is_odd ? second : first, exchange_lanes(is_odd ? first : second, 1));
      const float own = approximate_reciprocal(of_group<2>(peak, batch.col(is_odd) - is_odd * kRunLength));
      const float other = bit_cast<float>(exchange_lanes(bit_cast<u32>(own), 1));
      reciprocals[0] = is_odd ? other : own, reciprocals[kHeldRuns - 1] = is_odd ? own : other;
    } else if (args_.row_scale == RowScale::kGroup && kHeldRuns == 1) {  // more are held only for a token's scale
      find([&](int run) { return of_group<1>(batch.peaks[run], batch.col(run)); });
    } else {
      find([&](int run) { return given(batch.col(run)); });
    }
    visit_byte_type(args_.q_dtype, [&](auto type) {
      using Q = Row<decltype(type)>;
      const Q q = row_of<decltype(type)>(args_.q, row_ * args_.cols, 1, args_.cols);
#pragma unroll
      for (int run = 0; run < kHeldRuns; ++run) {
        float codes[kRunLength];
#pragma unroll
        for (int i = 0; i < kRunLength; ++i) {
          codes[i] = batch.values[run][i] * factor_ * reciprocals[run];  // the last two alone could overflow
          if constexpr (kAreSame<decltype(type), E4m3fnuz>) codes[i] = clamped(codes[i], args_.largest_code);
        }
        q.store(batch.col(run), Q::Run::rounding(codes));
      }
    });
  }

 private:
  BIMETAL_INLINE float measured(u32 peak_bits, i64 index, bool is_leader) const {
    const float peak = bit_cast<float>(peak_bits) * factor_;
    const float scale = usable_scale((peak > limit_ ? limit_ : peak) * approximate_reciprocal(args_.largest_code));
    if (is_leader) args_.scale[index] = scale;
    return scale;
  }

  // Each kLanes of a group have agreed on a peak, and on the first of their columns.
  template <int kLanes>
  BIMETAL_INLINE float of_group(u32 peak, u32 col) const {
#pragma unroll
    for (int mask = kLanes; mask < kGroupCols / kRunLength; mask *= 2) peak = greater(peak, exchange_lanes(peak, mask));
    const i64 index = row_ * ceil_div(args_.cols, kGroupCols) + col / kGroupCols;
    return measured(peak, index, col % kGroupCols == 0 && col < u32(args_.cols));
  }

  BIMETAL_INLINE float given(int col) const {
    const Coefficients& from = args_.given_scale;
    if (!from.data && row_ == 0 && col == 0) *args_.scale = from.value;
    return element_of(from, row_, lesser<u32>(col, args_.cols - 1) / kGroupCols);
  }

  const FusedArgs& args_;
  const i64 row_;
  const float factor_;
  const u32 row_peak_;
  const float limit_;
};

template <class Source>
BIMETAL_INLINE void quantize_from(const FusedArgs& args) {
  allow_next_kernel();
  // Last rows first: the cache still holds the end of what was just written, and keeps the start for the next reader.
  const u32 block = gridDim.x - 1 - blockIdx.x, row = block / args.pieces;
  Batch batch;
  batch.first_col = threadIdx.x * kRunLength;
  // The aligned builds hold their whole piece, and so are straight code.
  const int batches = kIsAligned ? 1 : args.batches;
  batch.move(block % args.pieces * batches);
  Source source(args, row);
  await_previous_kernel();

  RowTotals totals;
  const bool is_by_token = args.row_scale == RowScale::kToken;
#pragma unroll 1
  for (int done = 1;; ++done, batch.move(1)) {
    batch.fill(source, false);
#pragma unroll
    for (u32 peak : batch.peaks) totals.peak = greater(totals.peak, peak);
    if (done == batches) break;
  }
  float factor = 1;
  if constexpr (Source::kNormalizes) {
    totals.squares = source.squares;
    totals.combine_in_block<true>();
    factor = source.factor(totals.squares);
  } else if (is_by_token) {
    totals.combine_in_block<false>();
  }

  // Backwards, from the batch that is still in registers.
  const RowWriter writer(args, row, factor, totals.peak);
#pragma unroll 1
  for (int left = batches;;) {
    writer.write(batch);
    if (!rarely(--left > 0)) break;
    batch.move(-1);
    batch.fill(source, true);
  }
}

}  // namespace bimetal
