// The GEMM's arguments. hip/core/args.h has the rules for this file.
#pragma once

#include "hip/core/args.h"

namespace bimetal {

// What the K loop does besides multiplying.
enum class Summation : i32 {
  kPlain,      // nothing: the matrix units hold the whole sum
  kZeroPoint,  // also sums each weight row, to subtract a's zero points with
  kPromoted,   // moves the sum to fp32 every 128 of K
  kBlock,      // the same, times that block's scales
};

// Which rows meet which matrix of the weight.
enum class Grouping : i32 {
  kDense,     // all of a batch's
  kGrouped,   // runs of rows, whose lengths only the device knows, take a matrix each
  kGathered,  // the same, and each row of the output names its row of `a`
};

// Adjacent rows of tiles in one group. A launch's table has a copy for each of those rows, after a first entry whose
// `first_tile` is how many follow.
struct alignas(16) Band {
  i32 group;
  i32 first_row;
  i32 end_row;
  i32 first_tile;  // the rows of tiles above it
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

// Fields that are read at the same moment stand together, since each cache line of them is a miss.
struct GemmArgs {
  OperandMaps a_maps;
  OperandMaps b_maps;
  TensorMap a_scale_map;
  TensorMap b_scale_map;
  TensorMap out_map;
  i32 m;
  i32 n;  // of the output, so half of a gated weight's
  i32 k;
  i32 work_count;  // batches x clusters of tiles x slices of K; if grouped, that of one row of clusters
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
  u32 window_pitch;    // of a_scale's rows in shared memory: see cuda/sm90/scales.cuh
  u32 window_swizzle;  // the bits of a group that are swizzled there; none where the rows are short
  Matrix out;
  Matrix a;
  Matrix b;
  Coefficients a_scale;
  Coefficients b_scale;
  Coefficients bias;
  Coefficients a_zero_point;
  Coefficients out_scale;
  void* partial_sums;   // split-K without clusters
  u32* arrivals;        // one counter per tile, zero between launches
  float* group_scales;  // of an output that is quantized, [batch, m, n / 128]
  const Band* bands;    // if grouped
  const i32* sources;   // if gathered. If null, `a` has one row
  Indices choices;      // in place of `bands`: each row is a group, and names its matrix
  i32 groups;
};

}  // namespace bimetal
