// A thread's share of a tile's sums, and the arithmetic on them that precedes the epilogue.
#pragma once

#include "hip/gemm/coefficients.h"

namespace bimetal {

// hip/gemm/contract.h says what a Layout is.
template <class Layout>
struct Accumulators {
  static constexpr int kPatches = Layout::kPatches, kValues = Layout::kValues;
  static constexpr int kScaleSpan = gcd(kWarpOutN, kScaleGroup);  // adjacent results that always share a block scale

  Sum sums[kPatches * kValues];
  int warp;  // among those that share the tile

  BIMETAL_INLINE void clear() {
#pragma unroll
    for (int i = 0; i < kPatches * kValues; ++i) sums[i] = 0;  // a range-for of 128 moves the sums to the stack
  }

  // This thread's block scales for one group of K. Equal entries here and in Factors share a register.
  struct Scales {
    float a[kPatches][Layout::kRows], b[kHalves][kWarpOutN / kScaleSpan];
  };

  // What promote() multiplies each sum of a patch by.
  struct Factors {
    float at[kValues];
  };

  static BIMETAL_INLINE Factors factors(int patch, const Scales& scales) {
    Factors factors;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int col = Layout::corner(0, patch).col + Layout::offset(i).col;
      factors.at[i] =
          scales.a[patch][i / Layout::kRun % Layout::kRows] * scales.b[half_of(col)][out_col(col) / kScaleSpan];
    }
    return factors;
  }

  // FP8 matrix units keep too few bits of a long sum, so each group's is added here in fp32.
  BIMETAL_INLINE void promote(int patch, const Sum* partial, const Factors& factors) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      Sum& sum = sums[patch * kValues + i];
      sum = kHasBlockScales ? multiply_add(partial[i], factors.at[i], sum) : sum + partial[i];
    }
  }

  // sum (a - z) b = sum a b - z sum b. Unsigned, because the terms may wrap even though the result fits.
  BIMETAL_INLINE void subtract_zero_points(const TileCoefficients& coefficients) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const Point at = Layout::corner(warp, patch) + Layout::lane_offset() + Layout::offset(i);
        Sum& sum = sums[patch * kValues + i];
        sum = sum - u32(i32(coefficients.a_zero_point[at.row])) * coefficients.weight_sums[at.col];
      }
    }
  }

  // For the general ending's loop over patches. The compiler would hoist the conversions out of it anyway, but into new
  // registers.
  BIMETAL_INLINE void convert_to_float() {
#pragma unroll
    for (int i = 0; i < kPatches * kValues; ++i) sums[i] = bit_cast<Sum>(float(sums[i]));
  }

  BIMETAL_INLINE float as_float(int i) const { return kHasEveryOption ? bit_cast<float>(sums[i]) : float(sums[i]); }
};

}  // namespace bimetal
