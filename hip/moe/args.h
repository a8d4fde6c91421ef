// The arguments of the kernels around a grouped GEMM. hip/core/args.h has the rules for this file.
//
// A slot is one of a token's `top` choices, numbered token * top + choice. Sorted by expert, it has a place.
#pragma once

#include "hip/gemm/args.h"

namespace bimetal {

// What one grouped GEMM will read, and how it wants its groups cut.
struct BandTable {
  Band* data;
  Divisor tile_rows;  // of a cluster of tiles
  Divisor band_tiles;
};

struct CutGroupsArgs {
  Indices offsets;
  BandTable bands;
  i32 groups;
  i32 rows;
};

struct RouteArgs {
  Indices ids;
  Indices expert_map;
  const float* scales;  // [tokens, scale_count]
  BandTable up_bands;
  BandTable down_bands;
  i32* places;           // of each slot, or -1
  i32* sources;          // the row of the input for each place
  float* sorted_scales;  // [places, scale_count]
  Divisor top;
  Divisor slots_per_row;  // of the input
  Divisor scale_count;
  i32 tokens;
  i32 turn_tokens;  // that a block counts at once
  i32 slots;
  i32 block_slots;
  i32 experts;
  i32 map_length;
  bool has_map;  // an empty one has no address either
};

// A row of `out` is the sum of `terms` slots in a row.
struct CombineArgs {
  const void* rows;
  const i32* places;  // if null, a slot has its own row, given `choices`, and otherwise its token's
  Indices choices;    // of one token
  Coefficients weights;
  void* out;
  i64 row_stride;
  i64 col_stride;
  i64 out_row_stride;
  i64 out_col_stride;
  Divisor top;
  Divisor pieces;  // of a row
  i32 terms;
  i32 experts;
  i32 cols;
  bool discards_rows;  // they are scratch, in whole cache lines
};

}  // namespace bimetal
