// MFMA for hip/gemm/mma/pipeline.h: gfx90a, gfx942 and gfx950.
#pragma once

#include "hip/gemm/mma/amd/chunks.h"

namespace bimetal {

// Weights are the instruction's first operand, so that a lane's four sums lie in one row of the output.
struct Atom {
#ifdef __gfx950__
  static constexpr int kReads = kIsInt8 ? 1 : 2;
#else
  static constexpr int kReads = 1;
#endif
  static constexpr int kK = 64 * kReads, kValues = 4, kRows = 1, kAlongRow = 48, kSumFactor = kRecodesToFnuz ? 4 : 1;
  // Where a warp's atoms pair up, they take turns at four columns, so that a lane has eight for one 16-byte store.
  static constexpr int kRun = kWarpN % 32 == 0 ? 8 : 4;
  using Chunk = Vector<i32, 4>;

  static BIMETAL_INLINE Point token_source(int lane) { return {lane % 16, lane / 16}; }
  static BIMETAL_INLINE Point weight_source(int lane) { return token_source(lane); }
  static BIMETAL_INLINE int column_of(u32 row) {
    return kRun == 4 ? row : row / 32 * 32 + row / 4 % 4 * 8 + row / 16 % 2 * 4 + row % 4;
  }

  static BIMETAL_INLINE Point lane_offset() { return {lane_index() % 16, lane_index() / 16 * kRun}; }
  static BIMETAL_INLINE constexpr Point offset(int i) { return {0, i}; }

  static BIMETAL_INLINE Chunk read(const u8* address) { return *reinterpret_cast<const Chunk*>(address); }

  static BIMETAL_INLINE void multiply(Sum* sums, const Chunk* tokens, const Chunk* weights) {
    const auto result = mfma(weights, tokens, Vector<Sum, 4>{sums[0], sums[1], sums[2], sums[3]});
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] = result[i];
  }

 private:
  using Ints = Vector<i32, 4>;
  using Floats = Vector<float, 4>;

#if defined(__gfx950__)
  static BIMETAL_INLINE Ints mfma(const Chunk* a, const Chunk* b, Ints c) {
    return __builtin_amdgcn_mfma_i32_16x16x64_i8(*a, *b, c, 0, 0, 0);
  }
  static BIMETAL_INLINE Floats mfma(const Chunk* a, const Chunk* b, Floats c) {
    const auto joined = [](const Chunk* x) { return __builtin_shufflevector(x[0], x[1], 0, 1, 2, 3, 4, 5, 6, 7); };
    // Format 0 is e4m3fn, and scales of 0 select the unscaled instruction.
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(joined(a), joined(b), c, 0, 0, 0, 0, 0, 0);
  }
#elif defined(__gfx942__)
  static BIMETAL_INLINE i64 half(const Chunk* chunk, int i) { return bit_cast<Vector<i64, 2> >(*chunk)[i]; }
  static BIMETAL_INLINE Ints mfma(const Chunk* a, const Chunk* b, Ints c) {
#pragma unroll
    for (int i = 0; i < 2; ++i) c = __builtin_amdgcn_mfma_i32_16x16x32_i8(half(a, i), half(b, i), c, 0, 0, 0);
    return c;
  }
  static BIMETAL_INLINE Floats mfma(const Chunk* a, const Chunk* b, Floats c) {
#pragma unroll
    for (int i = 0; i < 2; ++i) c = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(half(a, i), half(b, i), c, 0, 0, 0);
    return c;
  }
#else
  static BIMETAL_INLINE Ints mfma(const Chunk* a, const Chunk* b, Ints c) {
#pragma unroll
    for (int i = 0; i < 4; ++i) c = __builtin_amdgcn_mfma_i32_16x16x16i8((*a)[i], (*b)[i], c, 0, 0, 0);
    return c;
  }
#endif
};

}  // namespace bimetal
