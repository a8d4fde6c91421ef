// Quantizes h * rsqrt(mean(h^2) + eps) * (weight + weight_offset), where h is x, or residual += x.
// The root is one positive factor for a whole row, so the squares and the largest magnitude are found in one pass.
#include "hip/quantize/fused.h"

using namespace bimetal;

namespace {

class RmsNorm {
  using Run = Row<Input>::Run;

 public:
  static constexpr bool kNormalizes = true;
  float squares = 0;

  BIMETAL_INLINE RmsNorm(const FusedArgs& args, i64 row)
      : args_(args),
        x_(row_of<Input>(args.x, row * args.x_row_stride, args.x_col_stride, args.cols)),
        residual_(row_of<Input>(args.residual, row * args.residual_row_stride, args.residual_col_stride, args.cols)) {
    // In a model, x was written a moment ago, but the weight has long left the cache.
    const u32 byte = threadIdx.x * 128, bytes = args.cols * (args.weight_dtype == DType::kFloat32 ? 4u : 2u);
    if (kIsAligned && blockIdx.x == 0 && byte < bytes) prefetch_line(static_cast<const u8*>(args.weight) + byte);
  }

  BIMETAL_INLINE void compute(Batch& batch, bool is_repeat) {
    const bool adds = args_.residual && !is_repeat;
    Run h[kHeldRuns], earlier[kHeldRuns];
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      h[run] = args_.residual && is_repeat ? residual_.load(batch.col(run)) : x_.load(batch.col(run));
      if (adds) earlier[run] = residual_.load(batch.col(run));
    }
    visit_float_type(args_.weight_dtype, [&](auto type) { load_weights<decltype(type)>(batch); });
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      if (adds) residual_.store(batch.col(run), h[run] = sum(h[run], earlier[run]));
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        squares = multiply_add(h[run][i], h[run][i], squares);
        batch.values[run][i] *= h[run][i];
      }
    }
  }

  // A row of zeros stays one, even where eps is 0.
  BIMETAL_INLINE float factor(float total) const {
    return approximate_rsqrt(greater(0x1p-126f, multiply_add(total, approximate_reciprocal(args_.cols), args_.eps)));
  }

 private:
  template <class T>
  BIMETAL_INLINE void load_weights(Batch& batch) const {
    const Row<T> weights = row_of<T>(args_.weight, 0, args_.weight_stride, args_.cols);
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      const auto loaded = weights.load(batch.col(run));
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) batch.values[run][i] = loaded[i] + args_.weight_offset;
    }
  }

  static BIMETAL_INLINE Run sum(Run a, Run b) {
    float sums[kRunLength];
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      sums[i] = a[i] + b[i];
      // Residual streams do come near float16's limit. Only an infinite term gives an infinite sum.
      if (kAreSame<Input, Float16> && magnitude_bits(sums[i]) < 0x7f800000) sums[i] = clamped(sums[i], 65504);
    }
    return Run::rounding(sums);
  }

  const FusedArgs& args_;
  const Row<Input> x_, residual_;
};

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kMaxThreads, BIMETAL_BLOCKS_PER_SM)
    rms_norm_quantize(const FusedArgs args) {
  quantize_from<RmsNorm>(args);
}
