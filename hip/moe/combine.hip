// A MoE layer's weighted sum: in fp32, and in the order of a token's choices, so that it repeats.
#include "hip/core/run.h"
#include "hip/moe/args.h"

using namespace bimetal;

namespace {

constexpr int kThreads = 128, kInFlight = kIsAligned ? 8 : 1;

template <class T>
BIMETAL_INLINE void sum_rows(const CombineArgs& args, u32 row, int col) {
  using Run = typename Row<T>::Run;
  float sums[kRunLength] = {};
#pragma unroll 1
  for (int first = 0; first < args.terms; first += kInFlight) {
    int places[kInFlight];
    float weights[kInFlight];
    Run runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 slot = row * args.terms + lesser(first + i, args.terms - 1), token = slot / args.top;
      places[i] = args.places ? args.places[slot] : token;
      weights[i] = element_of(args.weights, token, slot % args.top);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool exists = first + i < args.terms && places[i] >= 0;
      runs[i] = row_of<T>(args.rows, places[i] * args.row_stride, args.col_stride, exists ? args.cols : 0).load(col);
      if (!exists) weights[i] = 0;  // it may be NaN
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kRunLength; ++i)
      sums[i % kRunLength] += weights[i / kRunLength] * runs[i / kRunLength][i % kRunLength];
  }
  row_of<T>(args.out, row * args.out_row_stride, args.out_col_stride, args.cols).store(col, Run::rounding(sums));
}

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kThreads, 1) combine(const CombineArgs args) {
  allow_next_kernel();
  const int col = (blockIdx.x % args.pieces * kThreads + threadIdx.x) * kRunLength;
  await_previous_kernel();
  visit_float_type(args.dtype, [&](auto type) { sum_rows<decltype(type)>(args, blockIdx.x / args.pieces, col); });
}
