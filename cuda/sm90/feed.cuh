// The warps that feed a Hopper block: one thread drives the copy engine, and three warps bring what it cannot.
#pragma once

#include "cuda/sm90/gather.cuh"

namespace bimetal {

// One block's loads of one operand for one tile. Under multicast, kSharers blocks each load a part for all. Rows past
// the matrix's end are slow to load, so a last part has a map of its own with a shorter box.
template <int kRows, int kSharers, int kShuffle>
struct Boxes {
  static constexpr int kPartRows = kRows / kSharers;
  const int rows, part, first_row, batch;  // `rows` arrive, from all sharers; a cluster's spare tile gets none
  const TensorMap& map;

  BIMETAL_INLINE Boxes(const OperandMaps& maps, const Matrix& matrix, int batch, int first_row, int real_rows)
      : rows(kShuffle ? kRows : greater(real_rows, 0)),
        part(kSharers > 1 ? cluster_member() * kPartRows : 0),
        first_row(first_row),
        batch(matrix.batch_stride ? batch : 0),
        map(rows >= part + kPartRows ? maps.whole : maps.last) {}

  BIMETAL_INLINE bool is_empty() const { return kMulticast > 1 && rows <= part; }

  // A shuffled weight's box is [8 chunks of K][the tile's rows][16 bytes], so sharers divide the chunks instead.
  BIMETAL_INLINE BoxCorner corner(int k) const {
    if (kShuffle) return {0, first_row / greater(kShuffle, 1), k / 16 + part * 8 / kRows};
    return {k, first_row + part, batch};
  }

  BIMETAL_INLINE void load(u8* tile, int k, Barrier& filled, bool read_once = false) const {
    if (!is_empty()) load_box<kSharers>(tile + part * kSwizzleBytes, map, corner(k), filled, read_once);
  }
  BIMETAL_INLINE void prefetch(int k) const { prefetch_box(map, corner(k)); }
};

// The same for a gated weight, which has a box for each strip. Under multicast, each of two blocks loads one half.
struct StripBoxes {
  const int cols, rows, first_row, half_rows, batch;
  const OperandMaps& maps;
  const TensorMap& map = cols >= kStrip ? maps.whole : maps.last;  // of the first strip

  BIMETAL_INLINE StripBoxes(const GemmArgs& args, const Work& work)
      : cols(greater(work.size.col, 0)),
        rows(2 * cols),
        first_row(work.corner.col),
        half_rows(args.n),
        batch(args.b.batch_stride ? work.batch : 0),
        maps(args.b_maps) {}

  BIMETAL_INLINE bool is_empty() const { return kMulticast > 1 && cols == 0; }

  BIMETAL_INLINE void load(u8* tile, int k, Barrier& filled, bool read_once) const {
    for_each(k, [&](const TensorMap& own_map, BoxCorner corner, int row) {
      load_box<kClusterM>(tile + row * kSwizzleBytes, own_map, corner, filled, read_once);
    });
  }
  BIMETAL_INLINE void prefetch(int k) const {
    for_each(k, [](const TensorMap& own_map, BoxCorner corner, int) { prefetch_box(own_map, corner); });
  }

 private:
  template <class Visit>
  BIMETAL_INLINE void for_each(int k, Visit visit) const {
#pragma unroll
    for (int strip = 0; strip < kTileN / kStrip; strip += kClusterM) {
      const int col = strip / 2 * kStrip, half = kClusterM > 1 ? cluster_member() : strip % 2;
      if (col < cols)
        visit(col + kStrip <= cols ? maps.whole : maps.last, {k, half * half_rows + first_row + col, batch},
              2 * col + half * kStrip);
    }
  }
};

// No map knows where a group ends, so its last tile loads the next group's first rows too, and drops their results.
BIMETAL_INLINE Boxes<kTileM, kClusterN, 0> token_boxes(const GemmArgs& args, const Work& work) {
  const int rows = kGathers ? 0 : kIsGrouped ? lesser(args.m, kTileM) : work.size.row;
  return {args.a_maps, args.a, work.batch, work.corner.row, rows};
}
BIMETAL_INLINE auto weight_boxes(const GemmArgs& args, const Work& work) {
  if constexpr (kIsGated) {
    return StripBoxes(args, work);
  } else {
    return Boxes<kTileN, kClusterM, kShuffleRows>(args.b_maps, args.b, work.batch, work.corner.col, work.size.col);
  }
}

BIMETAL_INLINE void prefetch_maps(const GemmArgs& args, const TensorMap& tokens, const TensorMap& weights) {
  prefetch_tensor_map(weights);
  if (!kGathers) prefetch_tensor_map(tokens);
  if (kHasBlockScales && args.has_scale_maps) {
    if (args.window_swizzle) prefetch_tensor_map(args.a_scale_map);
    prefetch_tensor_map(args.b_scale_map);
  }
  if (kStoreBuffers > 0 && args.has_out_map) prefetch_tensor_map(args.out_map);
}

// Keeps memory busy between the previous kernel's last load and this one's first. That kernel may still be writing
// the weight, but asking L2 for it is safe even so, since L2 is coherent.
BIMETAL_INLINE void prefetch_operands(const GemmArgs& args) {
  if (!Schedule::can_guess(args)) return prefetch_maps(args, args.a_maps.whole, args.b_maps.whole);
  const u32 index = blockIdx.x / kMulticast;
  const Work work = Schedule::find(args, index, Schedule::guess(args, index), cluster_member());
  const auto tokens = token_boxes(args, work);
  const auto weights = weight_boxes(args, work);
  if (tokens.is_empty() || weights.is_empty()) return;
  prefetch_maps(args, tokens.map, weights.map);
  if (!kIsGrouped && work.corner.row >= kTileM * kClusterM) return;
  const int first = work.first_step * kTileK;
  const int end = lesser(first + lesser(work.steps, args.prefetch_steps) * kTileK, args.k);
#pragma unroll 1
  for (int k = first; k < end; k += kSwizzleBytes) weights.prefetch(k);
}

BIMETAL_INLINE void feed_operands(const GemmArgs& args, BlockMemory& shared) {
  // A window is requested this many groups early: as soon as the stages prove that its slot is free.
  constexpr int kWindowLead = greater(kWindowGroups - (kStages + 1) * kGroupsPerStep, 0);
  Ring<kStages>::Cursor stage;
  Ring<kWindows>::Cursor window;
  for_own_work</*kLooksAhead=*/true>(args, 0, 1, [&](const Work& work) {
    const int last_group = (work.first_step + work.steps) * kGroupsPerStep - 1;
    int next_window = work.first_step * kGroupsPerStep - groups_before(work);
    const auto tokens = token_boxes(args, work);
    const auto weights = weight_boxes(args, work);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, stage.advance()) {
      if (step == 0) await_previous_kernel();  // only here, so that all the arithmetic above overlaps it
      shared.stage_ring.await_emptied(stage);
      Barrier& filled = shared.stage_ring.filled[stage.slot];
      filled.arrive_expecting((tokens.rows + weights.rows) * kTileK);
#pragma unroll
      for (int group = 0; group < kGroupsPerStep; ++group) {
        const int k = (work.first_step + step) * kTileK + group * kSwizzleBytes;
        weights.load(shared.weights[stage.slot][group], k, filled, /*read_once=*/!work.shares_weights);
        if (!kGathers) tokens.load(shared.tokens[stage.slot][group], k, filled);
      }
      const int wanted_group = lesser((work.first_step + step) * kGroupsPerStep + kWindowLead, last_group);
      if (kHasBlockScales && args.has_scale_maps && wanted_group >= next_window) {
        shared.window_ring.await_emptied(window);
        shared.windows[window.slot].load_boxes(args, work, next_window, shared.window_ring.filled[window.slot]);
        window.advance();
        next_window += kWindowGroups;
      }
    }
  });
  allow_next_kernel();  // any earlier, its prefetch would only queue ahead of these loads
}

// Short tiles and gathered tokens cannot wait for a scale's copy. There a thread arrives twice: for those, and for
// stores.
constexpr int kScaleArrivals = kScaleThreads * (kIsGrouped ? 2 : 1);

BIMETAL_INLINE void feed_scales(const GemmArgs& args, BlockMemory& shared, int warp) {
  int thread = warp * kWarpSize + lane_index();
  const auto publish = [](Barrier& filled) {
    kIsGrouped ? filled.arrive_with_own_copies() : await_copies_to_shared();
    filled.arrive();
  };
  Ring<kStages>::Cursor stage;
  Ring<kWindows>::Cursor window;
  Ring<kCoefficientSlots>::Cursor slot;

  for_own_work(args, 0, 1, [&](const Work& work) {
    await_previous_kernel();
    const int first = work.first_step * kGroupsPerStep, end = first + work.steps * kGroupsPerStep;
    if (kHasBlockScales && !args.has_scale_maps) {
      for (int group = first - groups_before(work); group < end; group += kWindowGroups, window.advance()) {
        shared.window_ring.await_emptied(window);
        shared.windows[window.slot].load_elements(args, work, group, end - group, thread);
        publish(shared.window_ring.filled[window.slot]);
        if constexpr (kGathers)  // in turns, since no window is emptied until its tokens have come
          gather_tokens(args, shared, work, greater(group, first), lesser(group + kWindowGroups, end), thread, stage);
      }
    } else if constexpr (kGathers) {
      gather_tokens(args, shared, work, first, end, thread, stage);
    }
    WeightSums<kScaleThreads> weight_sums;
    if constexpr (kHasZeroPoint) {
      for (int step = 0; step < work.steps; ++step, stage.advance()) {
        shared.stage_ring.await_filled(stage);
        for (const auto& rows : shared.weights[stage.slot]) weight_sums.add<kSwizzleBytes>(rows, thread);
        order_before_copy_engine();  // or the next load could overtake these reads
        __syncwarp();
        release_stage(shared, stage.slot);
      }
    }
    shared.coefficient_ring.await_emptied(slot);
    shared.coefficients[slot.slot].load<kScaleWarps>(args, work, warp);
    if constexpr (kHasZeroPoint) weight_sums.store(shared.coefficients[slot.slot], thread);
    publish(shared.coefficient_ring.filled[slot.slot]);
    slot.advance();
  });
  if (kIsGrouped) await_copies_to_shared();  // they may not outlive their thread
}

}  // namespace bimetal
