// The quantizers' arguments. hip/core/args.h has the rules for this file.
#pragma once

#include "hip/core/args.h"

namespace bimetal {

enum class ScaleSource : i32 {
  kSegment,     // the segment's own largest magnitude
  kAsymmetric,  // its least and greatest values, and 0
  kRange,       // its least and greatest values alone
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
  float largest_code;  // the general build also saturates e4m3fnuz here
};

enum class RowScale : i32 { kToken, kGroup, kGiven };

// For the quantizers that compute their input. A block takes a piece of a row, and the general build
// goes through it in `batches`.
struct FusedArgs {
  const void* x;
  void* residual;
  const void* weight;
  u8* q;
  float* scale;
  const float* peak_limit;  // if not null, a measured scale covers no more than this
  Coefficients given_scale;
  i64 x_row_stride;
  i64 x_col_stride;
  i64 residual_row_stride;
  i64 residual_col_stride;
  i64 weight_stride;
  i32 cols;  // of q
  i32 batches;
  Divisor pieces;  // of a row
  RowScale row_scale;
  DType q_dtype;
  DType weight_dtype;
  Activation activation;
  float largest_code;
  float eps;
  float weight_offset;
};

}  // namespace bimetal
