// A tile's scales, bias and zero points, as fp32 in shared memory whatever their type and strides were.
#pragma once

#include "hip/gemm/schedule/work.h"

namespace bimetal {

// Coefficients are loaded as words of their width, and converted only when they are needed, so that loads overlap.
template <class Visit>
BIMETAL_INLINE void visit_word_type(const Coefficients& from, const Visit& visit) {
  from.dtype == DType::kBfloat16 || from.dtype == DType::kFloat16 ? visit(u16{}) : visit(u32{});
}

BIMETAL_INLINE float coefficient_of(u32 bits, const Coefficients& from) {
  float value = bit_cast<float>(from.dtype == DType::kBfloat16 ? bits << 16 : bits);
  if (from.dtype == DType::kFloat16) value = float16_to_float(bits);
  if (kHasZeroPoint && from.dtype == DType::kInt32) value = i32(bits);
  return value;
}

// One thread's part in bringing coefficients in: `count` of them, `step` apart, to every kToStep-th float.
template <int kToStep, int kInFlight>
BIMETAL_INLINE void gather(const Coefficients& from, i64 offset, i64 step, int count, float* to) {
#pragma unroll 1
  for (; count > 0; count -= kInFlight, offset += kInFlight * step, to += kInFlight * kToStep) {
    u32 bits[kInFlight];
    const auto load_as = [&](auto word) {
      const auto* source = static_cast<const decltype(word)*>(from.data) + offset;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) bits[i] = source[lesser(i, count - 1) * step];
    };
    visit_word_type(from, load_as);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float value = coefficient_of(bits[i], from);
      if (i < count) to[i * kToStep] = value;
    }
  }
}

// The same, but on NVIDIA fp32 ones are still on their way when this returns: see await_copies_to_shared().
template <int kToStep, int kInFlight>
BIMETAL_INLINE void start_gather(const Coefficients& from, i64 offset, i64 step, int count, float* to) {
#ifndef __HIP__
  if (from.dtype == DType::kFloat32) {
    const float* source = static_cast<const float*>(from.data) + offset;
#pragma unroll kInFlight
    for (int i = 0; i < count; ++i, source += step) start_copy_to_shared(to + i * kToStep, source);
    return;
  }
#endif
  gather<kToStep, kInFlight>(from, offset, step, count, to);
}

// How many of first, first + kStep, ... lie below `end`, given that first < kStep.
template <int kStep>
BIMETAL_INLINE int count_below(int first, int end) {
  return ceil_div(greater(end, 0) - first, kStep);
}

// Groups past the end of K repeat the last one's scale; their sums are zero.
BIMETAL_INLINE i64 block_scale_offset(const GemmArgs& args, const Coefficients& from, const Work& work, int row,
                                      int group) {
  return work.batch * from.batch_stride + row * from.stride +
         lesser(group, (args.k - 1) / kScaleGroup) * from.group_stride;
}

// The row of b_scale that has the weight row of this result, in this half. A gated weight's halves are whole blocks.
BIMETAL_INLINE int scale_block(const GemmArgs& args, int half, u32 col) { return (half * args.n + col) / kScaleGroup; }

// What the epilogue needs. Entries past the output's edge hold anything, and so do the values made from them.
struct alignas(16) TileCoefficients {
  // A quantizing tile has block scales, which the K loop applies, and needs this room for its peaks.
  float a_scale[kQuantizes ? 4 : kComputedM], b_scale[kHalves][kQuantizes ? 4 : kTileOutN], bias[kHalves][kTileOutN];
  float a_zero_point[kHasZeroPoint ? kComputedM : 4];
  i32 weight_sums[kHasZeroPoint ? kTileN : 2];
  // The quantizing epilogue's own. Here, no warp can write the next tile's while another still reads these.
  mutable u32 peaks[kQuantizes ? kComputedM : 1][kQuantizes ? kWarpsN : 1];
  float out_scale;

  // The vectors are dealt to kWarps warps, so that their latencies overlap.
  template <int kWarps>
  BIMETAL_INLINE void load(const GemmArgs& args, const Work& work, int warp) {
#pragma unroll 1
    for (int index = warp; index < 3 + 2 * kHalves; index += kWarps) {
      const Source source = describe(index, args, work);
      const Coefficients& from = source.from;
      const int lane = lane_index(), count = count_below<kWarpSize>(lane, source.count);
      if (from.data) {
        const i64 offset = work.batch * from.batch_stride + (source.first + lane) * from.stride;
        start_gather<kWarpSize, 4>(from, offset, kWarpSize * from.stride, count, source.to + lane);
      } else {
#pragma unroll 1
        for (int i = 0; i < count; ++i) source.to[lane + i * kWarpSize] = from.value;
      }
    }
  }

 private:
  struct Source {
    Coefficients from;
    float* to;
    int first, count;
  };

  BIMETAL_INLINE Source describe(int index, const GemmArgs& args, const Work& work) {
    const Point at = work.corner, size = work.size;
    const int half = kIsGated && index >= 5, row = half * args.n + at.col;  // the last two repeat the weight's
    index -= 4 * half;
    Source source = {args.a_scale, a_scale, at.row, kHasBlockScales ? 0 : size.row};
    if (index == 1) source = {args.b_scale, b_scale[half], row, kHasBlockScales ? 0 : size.col}, keep_apart<1>();
    if (index == 2) source = {args.bias, bias[half], row, args.has_bias ? size.col : 0}, keep_apart<2>();
    if (index == 3) source = {args.out_scale, &out_scale, 0, args.has_out_scale}, keep_apart<3>();
    if (index == 4) source = {args.a_zero_point, a_zero_point, at.row, kHasZeroPoint ? size.row : 0}, keep_apart<4>();
    return source;
  }
};

// Sums each weight row from the tiles that the K loop has loaded anyway, so zero points cost no pass of their own.
template <int kThreads>
class WeightSums {
 public:
  // `rows` holds kRowBytes of each of the tile's weight rows, in any order within a row.
  template <int kRowBytes>
  BIMETAL_INLINE void add(const u8* rows, int thread) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = lesser(thread + i * kThreads, kTileN - 1);
#pragma unroll 4
      for (int chunk = 0; chunk < kRowBytes / 16; ++chunk) {
        const int rotated = (chunk + thread) % (kRowBytes / 16);  // spreads a warp over the banks
        const auto words = reinterpret_cast<const Pack<i32, 4>*>(rows + row * kRowBytes)[rotated];
#pragma unroll
        for (i32 word : words.at) sums_[i] = add_bytes(sums_[i], word);
      }
    }
  }

  BIMETAL_INLINE void store(TileCoefficients& coefficients, int thread) const {
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      if (thread + i * kThreads < kTileN) coefficients.weight_sums[thread + i * kThreads] = sums_[i];
  }

 private:
  static constexpr int kRounds = ceil_div(kTileN, kThreads);
  i32 sums_[kRounds] = {};
};

}  // namespace bimetal
