// The attention helpers' arguments. hip/core/args.h has the rules for this file.
#pragma once

#include "hip/core/basics.h"

namespace bimetal {

struct Integers {
  const i32* data;
  i64 stride;
};

// [tokens, heads, units], where a unit is what one access moves. Strides count units.
struct AttentionOutput {
  void* data;
  i64 row_stride;
  i64 head_stride;
  i64 unit_stride;
};

struct MergeArgs {
  AttentionOutput encoder_res;
  AttentionOutput decoder_res;
  Integers seq_lens_encoder;
  Integers seq_lens_decoder;
  Integers seq_lens_this_time;
  Integers cu_seq_q;
  i32 sequences;
  i32 rows;
  u32 row_units;
  u32 head_units;
  u32 width_shift;  // log2 of the threads that lie side by side in a row
  u32 turn_shift;   // log2 of the rows that a block takes in one turn
  u32 strips;       // of the threads' width, across a row
  u32 shares;       // how many blocks divide one strip of one group's rows
};

struct RngStateArgs {
  i64* rng_state;
  const i64* seed;
  u64* device_offset;  // if there is one, it is used instead of `offset`, and advanced
  i64 rng_state_stride;
  u64 offset;
  u64 increment;
};

struct SegmentCountArgs {
  Integers cu_seqlens;
  i32* count;
  u32 length;
};

}  // namespace bimetal
