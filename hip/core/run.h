// Eight adjacent elements of a row, as kernels that stream rows move them. Both builds give a thread the same elements,
// so strides and alignment change no result.
#pragma once

#include "hip/core/numbers.h"

namespace bimetal {

constexpr int kRunLength = 8;
constexpr bool kIsAligned = BIMETAL_IS_ALIGNED;  // every row is dense, and has whole runs that start on 16 bytes

// A row of `cols` elements, `stride` apart. Past its end it reads as zeros, and takes no writes.
template <class T>
struct Row {
  T* data;
  i64 stride;
  int cols;

  // Kept as it was loaded until an element is needed, so that several loads can be in flight.
  struct Run {
    Pack<u32, kRunLength * sizeof(T) / 4> words;

    static BIMETAL_INLINE Run rounding(const float* values) { return bit_cast<Run>(round_run<T, kRunLength>(values)); }

    BIMETAL_INLINE float operator[](int i) const {
      // Left to itself, the compiler shifts an upper half down and up again.
      if (kAreSame<T, Bfloat16> && i % 2) return bit_cast<float>(words.at[i / 2] & 0xffff0000);
      return to_float(bit_cast<Pack<T, kRunLength>>(words).at[i]);
    }
  };

  BIMETAL_INLINE Run load(int col) const {
    if constexpr (kIsAligned) {
      return load_or_zero(reinterpret_cast<const Run*>(data + col), col < cols);
    } else {
      Pack<T, kRunLength> elements;
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) elements.at[i] = load_or_zero(data + (col + i) * stride, col + i < cols);
      return bit_cast<Run>(elements);
    }
  }

  BIMETAL_INLINE void store(int col, Run run) const {
    if constexpr (kIsAligned) {
      if (col < cols) *reinterpret_cast<Run*>(data + col) = run;
    } else {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i)
        if (col + i < cols) data[(col + i) * stride] = bit_cast<Pack<T, kRunLength>>(run).at[i];
    }
  }
};

template <class T>
BIMETAL_INLINE Row<T> row_of(const void* data, i64 first, i64 stride, int cols) {
  return {static_cast<T*>(const_cast<void*>(data)) + first, kIsAligned ? 1 : stride, cols};
}

}  // namespace bimetal
