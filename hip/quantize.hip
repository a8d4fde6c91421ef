// Every quantizer: q = round(x / scale), where a segment of x shares a scale. A segment is a token, a group of 128,
// a 128x128 block, or any piece of a tensor that has one scale.
#include "hip/numbers.h"

using namespace bimetal;

namespace {

constexpr DType kInputType = DType::BIMETAL_INPUT_TYPE;
constexpr int kWidth = BIMETAL_WIDTH;  // adjacent elements per access; 1 allows any strides and alignment
constexpr int kHeldRuns = 4;           // per thread, kept in registers between measuring and rounding
constexpr int kMaxThreads = 1024;

using Input = Either<kInputType == DType::kFloat32, float, Either<kInputType == DType::kBfloat16, Bfloat16, Float16>>;
using Run = Pack<Either<kWidth == 1, Input, u32>, kWidth == 1 ? 1 : kWidth * sizeof(Input) / 4>;

BIMETAL_INLINE float element(const Run& run, int i) { return to_float(bit_cast<Pack<Input, kWidth>>(run).at[i]); }

// Walks one thread's runs of a segment, row by row.
struct Cursor {
  int row, col, first_col, end_row, end_col, team_rows, team_cols;

  BIMETAL_INLINE Cursor(const QuantizeArgs& args, Point segment, u32 thread) {
    team_rows = 1 << (args.team_shift - args.team_width_shift);
    team_cols = kWidth << args.team_width_shift;
    const Point corner = {segment.row * args.segment_rows, segment.col * args.segment_cols};
    row = corner.row + (thread >> args.team_width_shift);
    col = first_col = corner.col + (thread * kWidth & (team_cols - 1));
    end_col = corner.col + lesser(args.segment_cols, args.cols - corner.col);
    end_row = col < end_col ? corner.row + lesser(args.segment_rows, args.rows - corner.row) : row;
  }

  BIMETAL_INLINE bool is_inside() const { return row < end_row; }
  BIMETAL_INLINE void advance() {
    if ((col += team_cols) >= end_col) col = first_col, row += team_rows;
  }
  BIMETAL_INLINE Run load(const QuantizeArgs& args) const {
    const i64 offset = row * args.row_stride + (kWidth == 1 ? col * args.col_stride : col);
    return *reinterpret_cast<const Run*>(static_cast<const Input*>(args.x) + offset);
  }
};

// Magnitudes are compared as integers, where NaN is the largest, so that a NaN reaches the scale.
struct Extent {
  u32 magnitude = 0;    // of any value; with zero points, of the positive ones
  u32 lowest_bits = 0;  // with zero points: the largest bit pattern, which is the lowest value's if any is negative

  BIMETAL_INLINE void include(const Run& run, bool is_asymmetric) {
    if (is_asymmetric) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const u32 bits = bit_cast<u32>(element(run, i));
        magnitude = greater<i32>(magnitude, bits);
        lowest_bits = greater(lowest_bits, bits);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) magnitude = greater(magnitude, magnitude_bits(element(run, i)));
    }
  }
};

// A team is a power-of-two part of a warp, or the whole block.
BIMETAL_INLINE u32 largest_in_team(u32 value, int team_threads, u32* warp_values) {
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2)
    if (mask < team_threads) value = greater(value, exchange_lanes(value, mask));
  if (team_threads <= kWarpSize) return value;
  if (lane_index() == 0) warp_values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const int warps = team_threads / kWarpSize;
  value = warp_values[lane_index() & (warps - 1)];
  for (int mask = 1; mask < warps; mask *= 2) value = greater(value, exchange_lanes(value, mask));
  return value;
}

BIMETAL_INLINE float scale_for(float range, float steps) {
  const float scale = range / steps;
  return scale < 0x1p-126f ? 1 : scale;
}

// x / scale, correctly rounded, from a reciprocal and one correction (Markstein's method). That needs a scale far from
// the ends of fp32, and is wrong only for quotients that round to zero or saturate anyway.
class Divider {
 public:
  BIMETAL_INLINE explicit Divider(float scale)
      : scale_(scale), reciprocal_(1 / scale), is_ordinary_(scale > 0x1p-60f && scale < 0x1p60f) {}

  BIMETAL_INLINE void divide(const Run& run, float (&quotients)[kWidth]) const {
    if (is_ordinary_) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float x = element(run, i), estimate = x * reciprocal_;
        const float corrected = multiply_add(-multiply_add(estimate, scale_, -x), reciprocal_, estimate);
        quotients[i] = absolute(estimate) < 1024 ? corrected : estimate;  // an infinity would correct to NaN
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) quotients[i] = element(run, i) / scale_;
    }
  }

 private:
  float scale_, reciprocal_;
  bool is_ordinary_;
};

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kMaxThreads, 1) quantize(const QuantizeArgs args) {
  __shared__ u32 warp_values[2][kMaxThreads / kWarpSize];
  allow_next_kernel();
  const int team_threads = 1 << args.team_shift;
  const u32 thread = threadIdx.x & (team_threads - 1);
  // Teams beyond the last segment still take part in the exchanges between lanes, so they repeat it unseen.
  const u32 team = blockIdx.x * (blockDim.x >> args.team_shift) + (threadIdx.x >> args.team_shift);
  const u32 index = lesser<u32>(team, args.segment_count - 1);
  const Point segment = {int(index / args.segments_across), int(index % args.segments_across)};
  const bool is_asymmetric = args.source == ScaleSource::kAsymmetric;
  const bool is_leader = thread == 0 && team == index;
  const Cursor start(args, segment, thread);
  await_previous_kernel();

  Run held[kHeldRuns] = {};
  Cursor rest = start;
#pragma unroll
  for (Run& run : held) {
    if (rest.is_inside()) run = rest.load(args);
    rest.advance();
  }

  float scale = args.given_scale.value, zero_point = 0;
  if (args.source != ScaleSource::kGiven) {
    Extent extent;
    if (args.source == ScaleSource::kPeaks) {
      for (int i = thread; i < args.peak_count; i += team_threads)
        extent.magnitude = greater(extent.magnitude, magnitude_bits(args.peaks[i]));
    } else {
#pragma unroll
      for (const Run& run : held) extent.include(run, is_asymmetric);
      for (Cursor at = rest; at.is_inside(); at.advance()) extent.include(at.load(args), is_asymmetric);
    }
    const float peak = bit_cast<float>(largest_in_team(extent.magnitude, team_threads, warp_values[0]));
    if (args.source == ScaleSource::kNone) {
      if (is_leader) args.peaks[index] = peak;
      return;
    }
    if (is_asymmetric) {
      const u32 lowest_bits = largest_in_team(extent.lowest_bits, team_threads, warp_values[1]);
      const float lowest = lowest_bits >> 31 ? bit_cast<float>(lowest_bits) : 0;
      scale = scale_for(peak - lowest, 255);
      zero_point = round_to_integer(-128 - lowest / scale);
      if (zero_point != zero_point) zero_point = 0;
      if (is_leader) args.zero_point[index] = i32(zero_point);
    } else {
      scale = scale_for(peak, args.q_dtype == DType::kInt8           ? 127
                              : args.q_dtype == DType::kFloat8E4m3fn ? E4m3fn::kMax
                                                                     : E4m3fnuz::kMax);
    }
    if (is_leader && (args.source != ScaleSource::kPeaks || index == 0)) args.scale[index] = scale;
  } else if (!args.given_scale.data) {
    if (is_leader && index == 0) *args.scale = scale;
  } else {
    const i64 offset = segment.row * args.given_scale.stride + segment.col * args.given_scale.group_stride;
    visit_float_type(args.given_scale.dtype, [&](auto type) {
      scale = to_float(static_cast<const decltype(type)*>(args.given_scale.data)[offset]);
    });
  }
  if (team != index) return;

  const Divider divider(scale);
  const auto write = [&](const Cursor& at, const Run& run) {
    float values[kWidth];
    divider.divide(run, values);
    if (is_asymmetric) {
#pragma unroll
      for (float& value : values) value = round_to_integer(value) + zero_point;
    }
    u8* q = args.q + i64(at.row) * args.cols + at.col;
    visit_byte_type(args.q_dtype, [&](auto type) { store_run<kWidth>(reinterpret_cast<decltype(type)*>(q), values); });
  };
  Cursor at = start;
#pragma unroll
  for (const Run& run : held) {
    if (at.is_inside()) write(at, run);
    at.advance();
  }
  for (; at.is_inside(); at.advance()) write(at, at.load(args));
}
