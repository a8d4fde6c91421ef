// Every quantizer: q = round(x / scale), where a segment of x shares a scale. A segment is a token, a group of 128,
// a 128x128 block, or any piece of a tensor that has one scale.
#include "hip/core/numbers.h"
#include "hip/quantize/args.h"

using namespace bimetal;

namespace {

constexpr DType kInputType = DType::BIMETAL_INPUT_TYPE;
constexpr int kWidth = BIMETAL_WIDTH;  // adjacent elements per access; 1 allows any strides and alignment
constexpr int kMaxThreads = 512;

// What a model runs before each layer is a segment's own scale. A build for that and one output type is straight code,
// and a few tokens take only as long as their instructions take to fetch.
constexpr DType kOnlyType = DType::BIMETAL_ONLY_TYPE;
constexpr bool kIsGeneral = kOnlyType == DType::kFloat32;

// A thread has so little of a group that finding its share would take longer than rounding it. So a build for whole
// groups knows their shape, and that a team is the 8 threads that read a cache line between them.
constexpr bool kOnlyGroups = BIMETAL_ONLY_GROUPS;
constexpr int kGroupCols = 128, kGroupTeamShift = 3;

// Per thread, kept in registers between measuring and rounding.
constexpr int kHeldRuns = kOnlyGroups ? kGroupCols / kWidth >> kGroupTeamShift : 4;

using Input = FloatType<kInputType>;
constexpr bool kInPairs = sizeof(Input) == 2 && kWidth > 1;  // two elements to a word
using Run =
    Either<kWidth == 1, Pack<Either<sizeof(Input) == 2, u16, u32>, 1>, Pack<u32, (kWidth * sizeof(Input) + 3) / 4>>;

// Occupancy hides each block's wait between loading and storing. The other builds need more registers.
constexpr int kBlocksPerSm = !kConvertsToE4m3fn || sizeof(Run) > 16 ? 1 : kIsGeneral ? 2 : 3;

// Replaces the arguments that this build knows by constants, for the compiler to fold.
BIMETAL_INLINE QuantizeArgs specialised(QuantizeArgs args) {
  if (!kIsGeneral) args.source = ScaleSource::kSegment, args.q_dtype = kOnlyType;
  if (kOnlyGroups) {
    args.segment_rows = 1, args.segment_cols = kGroupCols;
    args.team_shift = args.team_width_shift = kGroupTeamShift;
  }
  return args;
}

BIMETAL_INLINE float element(const Run& run, int i) {
  // Left to itself, the compiler shifts an upper half down and up again.
  if (kInPairs && kInputType == DType::kBfloat16 && i % 2) return bit_cast<float>(run.at[i / 2] & 0xffff0000);
  return to_float(bit_cast<Pack<Input, kWidth>>(run).at[i]);
}

// One thread's runs. They lie along the row of a segment that has one, and otherwise down its rows.
struct Share {
  const Input* x;
  u8* q;
  i64 x_step, q_step;
  int runs;

  BIMETAL_INLINE Share(const QuantizeArgs& args, Point segment, u32 thread) {
    const Point corner = {segment.row * args.segment_rows, segment.col * args.segment_cols};
    const int rows = lesser(args.segment_rows, args.rows - corner.row);
    const int runs_across = lesser<u32>(args.segment_cols, args.cols - corner.col) / kWidth;
    const int row = thread >> args.team_width_shift, run = thread - (row << args.team_width_shift);
    const int height_shift = args.team_shift - args.team_width_shift;
    const i64 col_stride = kWidth == 1 ? args.col_stride : 1;
    const Point first = corner + Point{row, run * kWidth};
    x = static_cast<const Input*>(args.x) + (first.row * args.row_stride + first.col * col_stride);
    q = args.q + (i64(first.row) * args.cols + first.col);
    if (args.segment_rows == 1) {
      q_step = kWidth << args.team_shift, x_step = q_step * col_stride;
      runs = kOnlyGroups ? kHeldRuns : ((runs_across - 1 - run) >> args.team_shift) + 1;
    } else {
      q_step = i64(args.cols) << height_shift, x_step = args.row_stride << height_shift;
      runs = run < runs_across ? ((rows - 1 - row) >> height_shift) + 1 : 0;
    }
  }

  BIMETAL_INLINE Run load(int index) const { return *reinterpret_cast<const Run*>(x + index * x_step); }

  BIMETAL_INLINE void load(int first, Run (&batch)[kHeldRuns]) const {
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) {
      batch[i] = {};
      if (first + i < runs) batch[i] = load(first + i);
    }
  }
};

// The largest of a batch's bit patterns after `mask`, as a float's. NaN beats every number, and so reaches the scale.
// As u32, any negative value beats the positive ones; as i32, it is the other way round.
template <class Bits>
BIMETAL_INLINE u32 largest_bits(const Run (&batch)[kHeldRuns], u32 mask = ~0u) {
  Bits largest = 0;
#pragma unroll
  for (const Run& run : batch) {
#pragma unroll
    for (int i = 0; i < kWidth; i += kInPairs ? 2 : 1) {
      if constexpr (kInPairs) {
        largest = greater_halves(largest, Bits(run.at[i / 2] & (mask >> 16) * 0x10001));
      } else {
        largest = greater(largest, Bits(bit_cast<u32>(element(run, i)) & mask));
      }
    }
  }
  if (!kInPairs) return largest;
  const u16 half = u32(greater(Bits(u32(largest) << 16), largest)) >> 16;
  const float value = kInputType == DType::kBfloat16 ? to_float(Bfloat16{half}) : to_float(Float16{half});
  return bit_cast<u32>(value) | u32(half & 0x8000) << 16;  // converting a NaN may drop its sign
}

BIMETAL_INLINE u32 largest_magnitude(const Run (&batch)[kHeldRuns]) { return largest_bits<u32>(batch, 0x7fffffff); }

// A team is a power-of-two part of a warp, or the whole block.
BIMETAL_INLINE float largest_in_team(u32 bits, int team_threads, u32* warp_bits) {
  if (team_threads <= kWarpSize) {
    constexpr int kUnrolled = kOnlyGroups ? kGroupTeamShift : 1;
#pragma unroll kUnrolled
    for (int mask = 1; mask < team_threads; mask *= 2) bits = greater(bits, exchange_lanes(bits, mask));
    return bit_cast<float>(bits);
  }
  bits = largest_in_warp(bits);
  if (lane_index() == 0) warp_bits[threadIdx.x / kWarpSize] = bits;
  __syncthreads();
  return bit_cast<float>(largest_in_warp(warp_bits[lane_index() & (team_threads / kWarpSize - 1)]));
}

// A float's bits as a u32 in the same order, and back.
BIMETAL_INLINE u32 in_order(u32 bits) { return bits ^ (i32(bits) >> 31 | 0x80000000); }
BIMETAL_INLINE float from_order(u32 key) { return bit_cast<float>(key ^ (i32(~key) >> 31 | 0x80000000)); }

struct Range {
  float lowest, highest;
};

// The batches are padded with zeros, which this must not count, so it reads the runs again.
BIMETAL_INLINE Range range_without_zero(const Share& share, int team_threads, u32* low_bits, u32* high_bits) {
  u32 high = 0, low = 0;
#pragma unroll 1
  for (int index = 0; index < share.runs; ++index) {
    const Run run = share.load(index);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const u32 key = in_order(bit_cast<u32>(element(run, i)));
      high = greater(high, key), low = greater(low, ~key);
    }
  }
  return {from_order(~bit_cast<u32>(largest_in_team(low, team_threads, low_bits))),
          from_order(bit_cast<u32>(largest_in_team(high, team_threads, high_bits)))};
}

// Calls visit(batch, index of its first run) for each of a thread's batches. Only the first is still in registers.
template <class Visit>
BIMETAL_INLINE void for_each_batch(const Share& share, Run (&batch)[kHeldRuns], Visit visit) {
#pragma unroll 1
  for (int first = 0;; share.load(first, batch)) {
    visit(batch, first);
    if ((first += kHeldRuns) >= share.runs) return;
  }
}

template <class T, bool kHasZeroPoint>
BIMETAL_INLINE void write(const Share& share, Run (&held)[kHeldRuns], float scale, float zero_point, bool is_bounded,
                          float limit = 0) {
  const auto store = [&](int index, auto quotient) {
    float values[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      constexpr float kRounder = 0x1.8p23f;  // adding it leaves no fraction
      values[i] = kHasZeroPoint ? (quotient(i) + kRounder) - (kRounder - zero_point) : quotient(i);
      if constexpr (kIsGeneral && kAreSame<T, E4m3fnuz>) values[i] = clamped(values[i], limit);
    }
    store_run<kWidth>(reinterpret_cast<T*>(share.q + index * share.q_step), values);
  };
  const float reciprocal = 1 / scale;
  for_each_batch(share, held, [&](const Run(&batch)[kHeldRuns], int first) {
    // A reciprocal and one correction give the correctly rounded quotient (Markstein), so long as nothing overflows,
    // and nothing underflows but what rounds to zero anyway.
    if (scale > 0x1p-60f && scale < 0x1p60f && (is_bounded || bit_cast<float>(largest_magnitude(batch)) < 0x1p60f)) {
#pragma unroll
      for (int run = 0; run < kHeldRuns; ++run) {
        if (first + run >= share.runs) break;
        store(first + run, [&](int i) {
          const float x = element(batch[run], i), estimate = x * reciprocal;
          return multiply_add(-multiply_add(estimate, scale, -x), reciprocal, estimate);
        });
      }
    } else {
#pragma unroll 1
      for (int index = first; index < lesser(first + kHeldRuns, share.runs); ++index) {
        const Run run = share.load(index);
        store(index, [&](int i) { return element(run, i) / scale; });
      }
    }
  });
}

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kMaxThreads, kBlocksPerSm) quantize(const QuantizeArgs passed) {
  __shared__ u32 warp_bits[4][kMaxThreads / kWarpSize];
  const QuantizeArgs args = specialised(passed);
  const ScaleSource source = args.source;
  allow_next_kernel();
  const int team_threads = 1 << args.team_shift;
  const u32 thread = threadIdx.x & (team_threads - 1);
  // Teams beyond the last segment still take part in the exchanges between lanes, so they repeat it unseen.
  const u32 team = blockIdx.x * (blockDim.x >> args.team_shift) + (threadIdx.x >> args.team_shift);
  const bool is_spare = team >= args.segment_count, is_leader = thread == 0 && !is_spare;
  // Last rows first: the cache still holds the end of what was just written, and keeps the start for the next reader.
  // So a first pass of two goes forwards.
  const u32 index = is_spare ? 0 : source == ScaleSource::kNone ? team : args.segment_count - 1 - team;
  const Point segment = {int(index / args.segments_across), int(index % args.segments_across)};
  const Share share(args, segment, thread);
  const bool is_asymmetric = source == ScaleSource::kAsymmetric || source == ScaleSource::kRange;
  const bool is_given = source == ScaleSource::kGiven;
  const bool has_zero_point = is_asymmetric || (is_given && args.zero_point);
  await_previous_kernel();

  Run held[kHeldRuns];
  share.load(0, held);
  float scale = args.given_scale.value, zero_point = 0;
  if (is_given) {
    if (has_zero_point) zero_point = *args.zero_point;
    const i64 offset = segment.row * args.given_scale.stride + segment.col * args.given_scale.group_stride;
    if (args.given_scale.data)
      visit_float_type(args.given_scale.dtype, [&](auto type) {
        scale = to_float(static_cast<const decltype(type)*>(args.given_scale.data)[offset]);
      });
    else if (is_leader && index == 0)
      *args.scale = scale;
  } else {
    u32 peak_bits = 0, lowest_bits = 0;
    if (source == ScaleSource::kPeaks) {
#pragma unroll 1
      for (int i = thread; i < args.peak_count; i += team_threads)
        peak_bits = greater(peak_bits, magnitude_bits(args.peaks[i]));
    } else {
      for_each_batch(share, held, [&](const Run(&batch)[kHeldRuns], int) {
        peak_bits = greater(peak_bits, is_asymmetric ? largest_bits<i32>(batch) : largest_magnitude(batch));
        if (is_asymmetric) lowest_bits = greater(lowest_bits, largest_bits<u32>(batch));
      });
      if (share.runs > kHeldRuns && source != ScaleSource::kNone) share.load(0, held);
    }
    const float peak = largest_in_team(peak_bits, team_threads, warp_bits[0]);
    if (source == ScaleSource::kNone) {
      if (is_leader) args.peaks[index] = peak;
      return;
    }
    if (is_asymmetric) {
      const float most_negative = largest_in_team(lowest_bits, team_threads, warp_bits[1]);
      Range range = {bit_cast<i32>(most_negative) < 0 ? most_negative : 0, peak};
      if (kIsGeneral && source == ScaleSource::kRange) {
        // A range that is tiny beside its distance from 0 keeps 0, or its zero point would outgrow a float's integers.
        const Range own = range_without_zero(share, team_threads, warp_bits[2], warp_bits[3]);
        if (own.highest - own.lowest > 0x1p-13f * (range.highest - range.lowest)) range = own;
      }
      scale = usable_scale((range.highest - range.lowest) / 255);
      zero_point = round_to_integer(-128 - range.lowest / scale);
      if (zero_point != zero_point) zero_point = 0;
      if (is_leader) args.zero_point[index] = i32(zero_point);
    } else {
      scale = usable_scale(peak / args.largest_code);
    }
    if (is_leader && (source != ScaleSource::kPeaks || index == 0)) args.scale[index] = scale;
  }

  if (is_spare) return;
  if (has_zero_point) return write<i8, true>(share, held, scale, zero_point, !is_given);
  visit_byte_type(args.q_dtype, [&](auto type) {
    write<decltype(type), false>(share, held, scale, 0, !is_given, args.largest_code);
  });
}
