// The arguments of the GEMM and the quantizer. backends/kernel_args.py reads its layouts and enum values from this
// file, so keep to plain `Type name;` fields. The compiler then confirms each offset that the host uses.
#pragma once

#include "hip/core/basics.h"

namespace bimetal {

enum class DType : i32 { kFloat32, kBfloat16, kFloat16, kFloat8E4m3fn, kFloat8E4m3fnuz, kInt8, kInt32 };

enum class Activation : i32 { kNone, kRelu, kGelu, kSilu };

// What the K loop does besides multiplying.
enum class Summation : i32 {
  kPlain,      // nothing: the matrix units hold the whole sum
  kZeroPoint,  // also sums each weight row, to subtract a's zero points with
  kPromoted,   // moves the sum to fp32 every 128 of K
  kBlock,      // the same, times that block's scales
};

// Scales, a bias or zero points. A stride of 0 repeats an element; without data, every element is `value`.
struct Coefficients {
  const void* data;
  i64 batch_stride;
  i64 stride;
  i64 group_stride;
  DType dtype;
  float value;
};

// Strides count elements, and the elements of a row are adjacent.
struct Matrix {
  void* data;
  i64 batch_stride;
  i64 stride;
};

// Hopper's opaque description of a matrix to its copy engine.
struct alignas(64) TensorMap {
  u64 words[16];
};

// The copy engine is slower at filling in a row that does not exist than at loading one, so the last tile has its own.
struct alignas(64) OperandMaps {
  TensorMap whole;
  TensorMap last;
};

// For numbers below 2^31, x / value is x * multiplier >> shift. A real division takes a hundred cycles.
struct Divisor {
  u32 value;
  u32 multiplier;
  u32 shift;
};

// Fields that are read at the same moment stand together, since each cache line of them is a miss.
struct GemmArgs {
  OperandMaps a_maps;
  OperandMaps b_maps;
  TensorMap a_scale_map;
  TensorMap b_scale_map;
  TensorMap out_map;
  i32 m;
  i32 n;
  i32 k;
  i32 work_count;  // batches x clusters of tiles x slices of K
  Divisor split_k;
  Divisor batch_clusters;
  Divisor band_clusters;
  Divisor band_rows;
  Divisor last_band_rows;
  i32 prefetch_steps;  // of the weight, requested while the previous kernel ends
  float alpha;
  float beta;
  Activation activation;
  DType out_dtype;
  bool has_bias;
  bool has_out_scale;
  bool out_is_aligned;  // every row starts and ends on 16 bytes
  bool has_out_map;
  bool has_scale_maps;
  Matrix out;
  Matrix a;
  Matrix b;
  Coefficients a_scale;
  Coefficients b_scale;
  Coefficients bias;
  Coefficients a_zero_point;
  Coefficients out_scale;
  void* partial_sums;  // split-K without clusters
  u32* arrivals;       // one counter per tile, zero between launches
};

enum class ScaleSource : i32 {
  kSegment,     // the segment's own largest magnitude
  kAsymmetric,  // its least and greatest values
  kGiven,       // `given_scale`, with the one `zero_point` if that is not null
  kNone,        // none: only record the segment's largest magnitude in `peaks`
  kPeaks,       // the largest of `peaks`
};

// The input is cut into segments that share a scale, and a team of threads takes each.
struct QuantizeArgs {
  const void* x;
  u8* q;
  float* scale;
  i32* zero_point;
  float* peaks;
  Coefficients given_scale;
  i64 row_stride;
  i64 col_stride;
  i32 rows;
  i32 cols;
  i32 segment_rows;
  i32 segment_cols;
  Divisor segments_across;
  u32 segment_count;
  i32 peak_count;
  i32 team_shift;        // log2 of a team's threads
  i32 team_width_shift;  // log2 of those that lie side by side in a row
  ScaleSource source;
  DType q_dtype;
  float largest_code;
};

}  // namespace bimetal
