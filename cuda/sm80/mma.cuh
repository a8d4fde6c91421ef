// mma.sync and cp.async for hip/gemm/mma/pipeline.h: Ampere, Ada and everything since.
#pragma once

#include "hip/gemm/config.h"

namespace bimetal {

// Copies run in the background and land in shared memory by themselves.
struct Copier {
  static_assert(kStages >= 2, "one stage is read while the others fill");
  static constexpr int kStepsAhead = kStages - 1;

  static BIMETAL_INLINE void start(u8* to, const u8* from, bool is_wanted) {
    start_chunk_to_shared(shared_address(to), from, is_wanted);
  }
  static BIMETAL_INLINE void start_partial(u8* to, const u8* from, int bytes) {
    start_partial_chunk_to_shared(shared_address(to), from, bytes);
  }

  static BIMETAL_INLINE void end_step() { asm volatile("cp.async.commit_group;" ::: "memory"); }
  static BIMETAL_INLINE void await_oldest_step() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStepsAhead - 1) : "memory");
  }
};

// Two m16n8k32 instructions side by side.
struct Atom {
  static constexpr int kK = 32, kReads = 1, kValues = 8, kRun = 2, kRows = 2, kAlongRow = 3, kSumFactor = 1;
  using Chunk = Pack<u32, 4>;

  // Each 8 lanes address one 8x16-byte matrix for ldmatrix, in the order in which mma takes its registers.
  static BIMETAL_INLINE Point token_source(int lane) { return {lane % 16, lane / 16}; }
  static BIMETAL_INLINE Point weight_source(int lane) { return {lane / 16 * 8 + lane % 8, lane / 8 % 2}; }
  static BIMETAL_INLINE int column_of(int row) { return row; }

  static BIMETAL_INLINE Point lane_offset() { return {lane_index() / 4, lane_index() % 4 * 2}; }
  static BIMETAL_INLINE constexpr Point offset(int i) { return {i / 2 % 2 * 8, i / 4 * 8 + i % 2}; }

  static BIMETAL_INLINE Chunk read(const u8* address) {
    Chunk chunk;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.at[0]), "=r"(chunk.at[1]), "=r"(chunk.at[2]), "=r"(chunk.at[3])
                 : "r"(shared_address(address))
                 : "memory");
    return chunk;
  }

  static BIMETAL_INLINE void multiply(Sum* sums, const Chunk* tokens, const Chunk* weights) {
    mma(sums, tokens->at, weights->at);
    mma(sums + 4, tokens->at, weights->at + 2);
  }

 private:
#define BIMETAL_MMA(types, constraint)                                                                              \
  asm("mma.sync.aligned.m16n8k32.row.col." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  static BIMETAL_INLINE void mma(i32* d, const u32* a, const u32* b) { BIMETAL_MMA("s32.s8.s8.s32", "+r"); }
  static BIMETAL_INLINE void mma(float* d, const u32* a, const u32* b) { BIMETAL_MMA("f32.e4m3.e4m3.f32", "+f"); }
#undef BIMETAL_MMA
};

}  // namespace bimetal
