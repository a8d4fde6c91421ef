// Copies the rows of decoding sequences from one attention output to another.
//
// Sequences are taken in groups of one per thread. A running sum of a group's lengths numbers the rows that it copies,
// and the group's blocks take turns at those. So the work is even whether sequences are long or short, and nothing
// is assumed of the lengths: cu_seq_q need not even ascend.
#include "hip/attention/args.h"

using namespace bimetal;

namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kLoadsInFlight = 4;  // per thread, which makes one turn
constexpr i32 kNoRow = -1;

// Copied word by word, which still makes one access. Copied whole, an array of these stays in scratch memory on AMD.
struct alignas(16) FourWords {
  u32 x, y, z, w;
  BIMETAL_INLINE void operator=(const FourWords& from) { x = from.x, y = from.y, z = from.z, w = from.w; }
};

using Unit = Either<BIMETAL_UNIT_BYTES == 16, FourWords, Either<BIMETAL_UNIT_BYTES == 4, u32, u16>>;

struct RowRange {
  i32 first, end;
};

// Whatever the lengths say, the range lies inside the tensor.
BIMETAL_INLINE RowRange rows_to_copy(const MergeArgs& args, i32 sequence) {
  if (sequence >= args.sequences) return {0, 0};
  const auto read = [&](const Integers& values) { return values.data[sequence * values.stride]; };
  const auto clamped = [&](i64 row) { return i32(lesser<i64>(greater<i64>(row, 0), args.rows)); };
  const i64 first = read(args.cu_seq_q), length = greater(read(args.seq_lens_this_time), 0);
  const bool is_decoding = (read(args.seq_lens_encoder) <= 0) & (read(args.seq_lens_decoder) != 0);
  return {clamped(first), clamped(first + is_decoding * length)};
}

// The sum over this thread and those before it. Overlapping sequences can take it past 32 bits.
BIMETAL_INLINE u64 running_sum(u32 value) {
  __shared__ u64 warp_sums[kWarps];
  u64 sum = value, warp_sum = value;
#pragma unroll
  for (int mask = 1; mask < kWarpSize; mask *= 2) {
    const u64 other = u64(exchange_lanes(u32(warp_sum >> 32), mask)) << 32 | exchange_lanes(u32(warp_sum), mask);
    if (lane_index() & mask) sum += other;
    warp_sum += other;
  }
  const int own_warp = threadIdx.x / kWarpSize;
  if (lane_index() == 0) warp_sums[own_warp] = warp_sum;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < kWarps - 1; ++warp)
    if (warp < own_warp) sum += warp_sums[warp];
  return sum;
}

// From the numbers of a group's copied rows to rows of the tensor.
struct Numbering {
  u64 end_numbers[kThreads];
  i32 end_rows[kThreads];

  BIMETAL_INLINE u64 count() const { return end_numbers[kThreads - 1]; }
  BIMETAL_INLINE i32 row(u64 number) const {
    int sequence = 0;
#pragma unroll
    for (int step = kThreads / 2; step > 0; step /= 2)
      if (end_numbers[sequence + step - 1] <= number) sequence += step;
    return end_rows[sequence] - i32(end_numbers[sequence] - number);
  }
};

BIMETAL_INLINE Unit* column_of(const AttentionOutput& output, u32 column, u32 head_units) {
  const u32 head = column / head_units, unit = column % head_units;
  return static_cast<Unit*>(output.data) + head * output.head_stride + unit * output.unit_stride;
}

// Copies this thread's column of its part of the listed rows. The list ends at the first kNoRow.
BIMETAL_INLINE void copy_rows(const MergeArgs& args, const i32 (&listed)[kThreads], u32 column) {
  const Unit* from = column_of(args.decoder_res, column, args.head_units);
  Unit* to = column_of(args.encoder_res, column, args.head_units);
  const u32 rows_per_load = kThreads >> args.width_shift;
  const auto row_at = [&](u32 index) { return index < kThreads ? listed[index] : kNoRow; };
  for (u32 first = threadIdx.x >> args.width_shift; row_at(first) != kNoRow; first += kLoadsInFlight * rows_per_load) {
    i32 rows[kLoadsInFlight];
    Unit units[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      rows[i] = row_at(first + i * rows_per_load);
      // Past the end the first row is loaded again, so that no branch comes between the loads.
      units[i] = from[(rows[i] == kNoRow ? rows[0] : rows[i]) * args.decoder_res.row_stride];
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      if (rows[i] != kNoRow) to[rows[i] * args.encoder_res.row_stride] = units[i];
  }
}

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kThreads, 4) merge_rows(const MergeArgs args) {
  __shared__ Numbering numbering;
  __shared__ i32 listed[kThreads];
  allow_next_kernel();
  const u32 strip = blockIdx.x % args.strips, share = blockIdx.x / args.strips % args.shares;
  const u32 group = blockIdx.x / args.strips / args.shares;
  const u32 column = (strip << args.width_shift) + (threadIdx.x & ((1 << args.width_shift) - 1));
  await_previous_kernel();

  const RowRange own = rows_to_copy(args, group * kThreads + threadIdx.x);
  numbering.end_numbers[threadIdx.x] = running_sum(own.end - own.first);
  numbering.end_rows[threadIdx.x] = own.end;
  __syncthreads();

  // The number of this block's index-th row.
  const auto number_of = [&](u64 index) {
    const u64 turn = (index >> args.turn_shift) * args.shares + share;
    return (turn << args.turn_shift) + (index & ((1 << args.turn_shift) - 1));
  };
  // Each row is looked up once and listed: a search for every access would cost as much time as the access.
  const u64 count = numbering.count();
  for (u64 first = 0; number_of(first) < count; first += kThreads) {
    if (first > 0) __syncthreads();
    const u64 number = number_of(first + threadIdx.x);
    listed[threadIdx.x] = number < count ? numbering.row(number) : kNoRow;
    __syncthreads();
    if (column < args.row_units) copy_rows(args, listed, column);
  }
}
