// What a Schedule gives a block to do. hip/gemm/contract.h says what a Schedule is.
#pragma once

#include "hip/gemm/config.h"

namespace bimetal {

struct Work {
  int batch;            // or group. Each operand that has only one matrix has a batch stride of 0
  Point corner;         // of the tile, in the output
  Point size;           // of the part of the tile that exists; a cluster's last tile may have none
  bool shares_weights;  // with tiles above or below
  int tile;             // unique within the launch
  int slice;            // of K
  int first_step;       // of the slice
  int steps;

  BIMETAL_INLINE void take_slice(u32 index, Divisor slices, u32 all_steps) {
    slice = index;
    first_step = index * all_steps / slices;
    steps = (index + 1) * all_steps / slices - first_step;
  }
};

// The row of `a` for a row of a gathered tile.
BIMETAL_INLINE int source_row(const GemmArgs& args, const Work& work, int row) {
  return load_or_zero(args.sources + work.corner.row + row, args.sources != nullptr);
}

}  // namespace bimetal
