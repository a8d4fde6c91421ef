// The quantizer's arguments. hip/core/args.h has the rules for this file.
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

}  // namespace bimetal
