// A tile's scales, bias and zero points, as fp32 in shared memory whatever their type and strides were.
#pragma once

#include "hip/gemm/schedule.h"

namespace bimetal {

// Has kThreads threads call put(i, the element at offset_of(i)) for each i below `count`, several loads at a time.
template <int kThreads, int kInFlight, class OffsetOf, class Put>
BIMETAL_INLINE void gather(const Coefficients& from, int count, int thread, OffsetOf offset_of, Put put) {
#pragma unroll 1
  for (int first = thread; first < count; first += kInFlight * kThreads) {
    u32 bits[kInFlight];
    const auto load_as = [&](auto word) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        bits[i] = static_cast<const decltype(word)*>(from.data)[offset_of(lesser(first + i * kThreads, count - 1))];
    };
    from.dtype == DType::kBfloat16 || from.dtype == DType::kFloat16 ? load_as(u16{}) : load_as(u32{});
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float value = bit_cast<float>(from.dtype == DType::kBfloat16 ? bits[i] << 16 : bits[i]);
      if (from.dtype == DType::kFloat16) value = float16_to_float(bits[i]);
      if (kHasZeroPoint && from.dtype == DType::kInt32) value = i32(bits[i]);
      if (first + i * kThreads < count) put(first + i * kThreads, value);
    }
  }
}

// What the epilogue needs. Entries past the output's edge repeat the last one inside.
struct alignas(16) TileCoefficients {
  float a_scale[kComputedM], b_scale[kTileN], bias[kTileN];
  float a_zero_point[kHasZeroPoint ? kComputedM : 4];
  i32 weight_sums[kHasZeroPoint ? kTileN : 3];
  float out_scale;

  // The vectors are dealt to kWarps warps, so that their latencies overlap.
  template <int kWarps>
  BIMETAL_INLINE void load(const GemmArgs& args, const Work& work, int warp) {
#pragma unroll 1
    for (int index = warp; index < 5; index += kWarps) {
      const Source source = describe(index, args, work);
      if (source.from.data) {
        const i64 start = work.batch * source.from.batch_stride;
        gather<kWarpSize, 4>(
            source.from, source.count, lane_index(),
            [&](int i) { return start + lesser(source.first + i, source.end - 1) * source.from.stride; },
            [&](int i, float value) { source.to[i] = value; });
      } else {
#pragma unroll 1
        for (int i = lane_index(); i < source.count; i += kWarpSize) source.to[i] = source.from.value;
      }
    }
  }

 private:
  struct Source {
    Coefficients from;
    float* to;
    int count, first, end;
  };

  BIMETAL_INLINE Source describe(int index, const GemmArgs& args, const Work& work) {
    const int row = work.corner.row, col = work.corner.col;
    Source source = {args.a_scale, a_scale, kHasBlockScales ? 0 : kTileM, row, args.m};
    if (index == 1) source = {args.b_scale, b_scale, kHasBlockScales ? 0 : kTileN, col, args.n}, keep_apart<1>();
    if (index == 2) source = {args.bias, bias, args.has_bias ? kTileN : 0, col, args.n}, keep_apart<2>();
    if (index == 3) source = {args.out_scale, &out_scale, args.has_out_scale, 0, 1}, keep_apart<3>();
    if (index == 4)
      source = {args.a_zero_point, a_zero_point, kHasZeroPoint ? kTileM : 0, row, args.m}, keep_apart<4>();
    return source;
  }
};

// Block scales for a window of K. Reading several groups of a row at once makes row-major scales coalesce.
// A weight scale is kept for every kSpan columns, which must divide both the tile and a 128-column block.
template <int kSpan>
struct ScaleWindow {
  static constexpr int kGroups = 8, kSteps = kGroups * kGroupK / kTileK, kSpans = kTileN / kSpan;
  // Without block scales they take next to no room. The rows of `a` are padded against bank conflicts.
  float a[kHasBlockScales ? kGroups : 1][kHasBlockScales ? kComputedM + 4 : 1];
  float b[kHasBlockScales ? kGroups : 1][kHasBlockScales ? kSpans : 1];

  // Starts at `step` of the work's slice. Groups past the end of K repeat the last; their sums are zero.
  template <int kThreads>
  BIMETAL_INLINE void load(const GemmArgs& args, const Work& work, int step, int thread) {
    const int first_group = (work.first_step + step) * (kTileK / kGroupK), last_group = (args.k - 1) / kGroupK;
    const auto offset = [&](const Coefficients& from, int row, u32 i) {
      return work.batch * from.batch_stride + row * from.stride +
             lesser<int>(first_group + i % kGroups, last_group) * from.group_stride;
    };
    const auto a_offset = [&](u32 i) {
      return offset(args.a_scale, lesser<int>(work.corner.row + i / kGroups, args.m - 1), i);
    };
    const auto b_offset = [&](u32 i) {
      return offset(args.b_scale, lesser<u32>(work.corner.col + i / kGroups * kSpan, args.n - 1) / kGroupK, i);
    };
    // The last warp takes the weight's few scales, so that their latency overlaps the others'.
    constexpr int kTokenThreads = greater(kThreads - kWarpSize, kWarpSize);
    constexpr int kTokenLoads = lesser(ceil_div(kTileM * kGroups, kTokenThreads), BIMETAL_WGMMA ? 16 : 8);
    if (thread < kTokenThreads)
      gather<kTokenThreads, kTokenLoads>(args.a_scale, kTileM * kGroups, thread, a_offset,
                                         [&](u32 i, float scale) { a[i % kGroups][i / kGroups] = scale; });
    if (thread >= kThreads - kWarpSize)
      gather<kWarpSize, lesser(ceil_div(kSpans * kGroups, kWarpSize), 4)>(
          args.b_scale, kSpans * kGroups, lane_index(), b_offset,
          [&](u32 i, float scale) { b[i % kGroups][i / kGroups] = scale; });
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
