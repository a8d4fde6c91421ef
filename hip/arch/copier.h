// Global-to-LDS copies for hip/gemm/register_pipeline.h. They pass through registers, which allows 16 bytes a lane
// on every chip and lets gfx942 recode FP8 on the way.
#pragma once

#include "hip/gemm/config.h"

namespace bimetal {

// gfx942 reads a byte as e4m3fnuz: half the value that e4m3fn gives it, apart from -0 and NaN.
constexpr bool kRecodesToFnuz = kComputesInFnuz && kOperandType == DType::kFloat8E4m3fn;

class Copier {
 public:
  using Chunk = Vector<u32, 4>;
  static constexpr int kStepsAhead = 1;

  BIMETAL_INLINE void start(u8* /*to*/, const u8* from) { chunk_ = *reinterpret_cast<const Chunk*>(from); }

  // Reads only `bytes`, and fills the rest with zeros.
  BIMETAL_INLINE void start_partial(u8* to, const u8* from, int bytes) {
    if (bytes == 16) return start(to, from);
    chunk_ = 0;
#pragma unroll 1
    for (int i = bytes - 1; i >= 0; --i)
      chunk_ = chunk_ << 8 | Chunk{from[i], chunk_.x >> 24, chunk_.y >> 24, chunk_.z >> 24};
  }

  BIMETAL_INLINE void finish(u8* to) { *reinterpret_cast<Chunk*>(to) = kRecodesToFnuz ? recode(chunk_) : chunk_; }

  // The compiler places the wait before finish() uses the registers.
  static BIMETAL_INLINE void end_step() {}
  static BIMETAL_INLINE void await_oldest_step() {}

 private:
  // Turns -0 (0x80) into 0, and NaN (0x7f, 0xff) into 0x80. Adding to a byte's magnitude carries into its top bit.
  static BIMETAL_INLINE Chunk recode(Chunk bytes) {
    constexpr u32 kSigns = 0x80808080;
    const Chunk magnitudes = bytes & ~kSigns;
    bytes = (bytes & (magnitudes + ~kSigns)) | magnitudes;
    const Chunk carries = magnitudes + 0x01010101;
    if (rarely((carries.x | carries.y | carries.z | carries.w) & kSigns)) {
      Chunk nans = carries & kSigns;
      pin(nans);  // or the compiler would run this branch every time
      bytes = (bytes & ~(nans - (nans >> 7))) | nans;
    }
    return bytes;
  }

  Chunk chunk_;
};

}  // namespace bimetal
