// WMMA for hip/gemm/mma/pipeline.h: gfx11 and gfx12, with 32-lane waves.
#pragma once

#include "hip/gemm/mma/amd/chunks.h"

namespace bimetal {

// Weights are the instruction's first operand, so that a lane's sums lie in one row of the output.
struct Atom {
  static constexpr int kReads = 1, kValues = 8, kRun = 8, kRows = 1, kAlongRow = 16, kSumFactor = 1;
  using Chunk = Vector<i32, 4>;

#ifdef __GFX11__
  // Both halves of a wave hold the same operands, and they get alternate rows of the product. Permuting the weight
  // rows turns that into runs of eight.
  static constexpr int kK = 16;
  static BIMETAL_INLINE Point token_source(int lane) { return {lane % 16, 0}; }
  static BIMETAL_INLINE int column_of(u32 row) { return row / 16 * 16 + row % 2 * 8 + row % 16 / 2; }
#else
  static constexpr int kK = 32;
  static BIMETAL_INLINE Point token_source(int lane) { return {lane % 16, lane / 16}; }
  static BIMETAL_INLINE int column_of(u32 row) { return row; }
#endif
  static BIMETAL_INLINE Point weight_source(int lane) { return token_source(lane); }

  static BIMETAL_INLINE Point lane_offset() { return {lane_index() % 16, lane_index() / 16 * kRun}; }
  static BIMETAL_INLINE constexpr Point offset(int i) { return {0, i}; }

  static BIMETAL_INLINE Chunk read(const u8* address) { return *reinterpret_cast<const Chunk*>(address); }

  static BIMETAL_INLINE void multiply(Sum* sums, const Chunk* tokens, const Chunk* weights) {
    Vector<Sum, kValues> result;
#pragma unroll
    for (int i = 0; i < kValues; ++i) result[i] = sums[i];
    result = wmma(*weights, *tokens, result);
    compute_by_now(result);
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = result[i];
  }

 private:
  using Ints = Vector<i32, kValues>;
  using Floats = Vector<float, kValues>;

#ifdef __GFX11__
  static BIMETAL_INLINE Ints wmma(Chunk a, Chunk b, Ints c) {
    return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, a, true, b, c, false);
  }
#else
  static BIMETAL_INLINE Ints wmma(Chunk a, Chunk b, Ints c) {
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, a.lo, true, b.lo, c, false);
    return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, a.hi, true, b.hi, c, false);
  }
  static BIMETAL_INLINE Floats wmma(Chunk a, Chunk b, Floats c) {
    c = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a.lo, b.lo, c);
    return __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a.hi, b.hi, c);
  }
#endif
};

}  // namespace bimetal
