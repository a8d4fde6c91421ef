// What the kernels' arguments are made of. backends/kernel_args.py reads layouts and enum values from every args.h,
// so keep to plain `Type name;` fields. The compiler then confirms each offset that the host uses.
#pragma once

#include "hip/core/basics.h"

namespace bimetal {

enum class DType : i32 { kFloat32, kBfloat16, kFloat16, kFloat8E4m3fn, kFloat8E4m3fnuz, kInt8, kInt32 };

enum class Activation : i32 { kNone, kRelu, kGelu, kSilu, kSwigluOai };

// Scales, a bias or zero points. A stride of 0 repeats an element; without data, every element is `value`.
struct Coefficients {
  const void* data;
  i64 batch_stride;
  i64 stride;
  i64 group_stride;
  DType dtype;
  float value;
};

// The caller's int32 or int64 values, which may be anything.
struct Indices {
  const void* data;
  i64 stride;
  i64 choice_stride;
  bool is_wide;
};

// For numbers below 2^31, x / value is x * multiplier >> shift. A real division takes a hundred cycles.
struct Divisor {
  u32 value;
  u32 multiplier;
  u32 shift;
};

}  // namespace bimetal
