// A MoE layer's weighted sum: in fp32, and in the order of a token's choices, so that it repeats.
#include "hip/core/run.h"
#include "hip/moe/args.h"

using namespace bimetal;

namespace {

using Input = FloatType<DType::BIMETAL_INPUT_TYPE>;
// A thread has kRuns of each of kTerms rows in flight.
constexpr int kThreads = 128, kTerms = BIMETAL_TERMS, kRuns = BIMETAL_RUNS, kRunStep = kThreads * kRunLength;

// Each kind of load has a loop to itself, with no branch in it.
BIMETAL_INLINE void add_terms(const CombineArgs& args, u32 token, int first, int end, int col,
                              float (&sums)[kRuns][kRunLength]) {
  const auto for_each_term = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kTerms; ++i) visit(i, lesser(first + i, end - 1));
  };
  int places[kTerms];
  for_each_term([&](int i, int choice) { places[i] = args.choices.data ? choice : token; });
  if (args.places) for_each_term([&](int i, int choice) { places[i] = args.places[token * args.top.value + choice]; });

  bool counts[kTerms];
  float weights[kTerms];
  Row<Input> rows[kTerms];
  Row<Input>::Run runs[kTerms][kRuns];
  for_each_term([&](int i, int) {
    counts[i] = first + i < end && places[i] >= 0, weights[i] = args.weights.value;
    rows[i] = row_of<Input>(args.rows, places[i] * args.row_stride, args.col_stride, counts[i] ? args.cols : 0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs[i][run] = rows[i].load(col + run * kRunStep);
  });
  if (args.weights.data) {
    visit_float_type(args.weights.dtype, [&](auto type) {
      const auto* own = static_cast<const decltype(type)*>(args.weights.data) + token * args.weights.stride;
      for_each_term([&](int i, int choice) { weights[i] = to_float(own[choice * args.weights.group_stride]); });
    });
  }
  if (args.choices.data)
    for_each_term([&](int i, int choice) { counts[i] &= is_below(element_of(args.choices, 0, choice), args.experts); });

  for_each_term([&](int i, int) {
    if (!counts[i]) return;
#pragma unroll
    for (int j = 0; j < kRuns * kRunLength; ++j)
      sums[j / kRunLength][j % kRunLength] += weights[i] * runs[i][j / kRunLength][j % kRunLength];
  });
  if (!kIsAligned || !args.discards_rows) return;
  sync_lanes();  // a line's other readers are in this warp
  if (col * sizeof(Input) % 128 == 0) {
    for_each_term([&](int i, int) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        if (col + run * kRunStep < rows[i].cols) discard_line(rows[i].data + col + run * kRunStep);
    });
  }
}

}  // namespace

extern "C" __global__ void BIMETAL_LAUNCH_BOUNDS(kThreads, 4) combine(const CombineArgs args) {
  allow_next_kernel();
  const u32 row = blockIdx.x / args.pieces, slot = row * args.terms, token = slot / args.top;
  const int first = slot % args.top, end = first + args.terms;
  const int col = blockIdx.x % args.pieces * kRuns * kRunStep + threadIdx.x * kRunLength;
  await_previous_kernel();
  float sums[kRuns][kRunLength] = {};
#pragma unroll 1
  for (int choice = first; choice < end; choice += kTerms) add_terms(args, token, choice, end, col, sums);
  const Row<Input> out = row_of<Input>(args.out, row * args.out_row_stride, args.out_col_stride, args.cols);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) out.store(col + run * kRunStep, Row<Input>::Run::rounding(sums[run]));
}
