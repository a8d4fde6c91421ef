// Hopper's Pipeline: TMA and wgmma, in persistent blocks whose warps have one job each.
//
//   one copy warp        has the copy engine fill the rings of stages and block scales, running ahead across tiles
//   three scale warps    bring each tile's coefficients to shared memory, and what the engine cannot: some block
//                        scales, and gathered tokens
//   one or two teams     multiply and run the epilogue. Two take turns at the matrix units, on separate tiles, so
//                        that one's epilogue hides behind the other's K loop
//
// A cluster either shares loads between neighbouring tiles (multicast) or splits one tile's K.
#pragma once

#include "cuda/sm90/exchange.cuh"
#include "cuda/sm90/feed.cuh"
#include "cuda/sm90/store.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace bimetal {

class Pipeline {
 public:
  static constexpr int kThreads = (kConsumerWarps + 1 + kScaleWarps) * kWarpSize;
  static constexpr bool kCanSplitK = BIMETAL_CAN_SPLIT_K;
  using Exchange = ClusterExchange;
  using Shared = BlockMemory;
  static_assert(!kCanSplitK || sizeof(Shared::tokens) + sizeof(Shared::weights) >= Exchange::kInboxBytes);

  BIMETAL_INLINE Pipeline(const GemmArgs& args, Shared& shared) : args_(args), shared_(shared), warp_(warp_index()) {
    if (warp_ == kConsumerWarps) {
      if (elect_one()) prefetch_operands(args);
    } else if (warp_ == 0 && elect_one()) {
      shared.stage_ring.init(1 + (kGathers ? kScaleThreads : 0),
                             (kTileWarps + (kHasZeroPoint ? kScaleWarps : 0)) * kMulticast);
      Barrier::publish_inits();
    } else if (warp_ == 1 && elect_one()) {
      shared.coefficient_ring.init(kScaleArrivals, kTileThreads);
      if (kHasBlockScales) shared.window_ring.init(args.has_scale_maps ? 1 : kScaleArrivals, kTileThreads);
      if (kTeams > 1)
        for (Barrier& turn : shared.turns) turn.init(kTileWarps);
      if (kCanSplitK)
        for (Barrier& arrived : shared.slices_arrived) arrived.init(1);
      Barrier::publish_inits();
    }
    __syncthreads();
    if (kMulticast > 1) sync_cluster();
  }

  template <class Compute>
  BIMETAL_INLINE void for_each_tile(Compute compute) {
    // 12 warps start with 168 registers each, too few for the widest sums. The feeding warps give theirs up.
    constexpr bool kMovesRegisters = kConsumerWarps == 8 && BIMETAL_BLOCKS_PER_SM == 1 && kSumRegisters > 64;
    constexpr int kFeedRegisters = kPromotes ? 40 : 56;  // zero points need more, and promotion can use every spare one
    if (warp_ >= kConsumerWarps) {
      if (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFeedRegisters));
      if (warp_ > kConsumerWarps) {
        feed_scales(args_, shared_, warp_ - kConsumerWarps - 1);
      } else if (elect_one()) {
        feed_operands(args_, shared_);
      }
    } else {
      if (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"((3 * 168 - kFeedRegisters) / 2));
      consume(compute);
    }
  }

  BIMETAL_INLINE const TileCoefficients& multiply(const Work& work, Accumulators<Layout>& accumulators) {
    // The turn also keeps a team from waiting on a stage two laps early, when the parity would mislead it.
    if (kTeams > 1) shared_.turns[team()].await(own_tiles_parity() ^ (team() == 0));
    if constexpr (!kPromotes) {
      multiply_in_place(work, accumulators);
    } else if constexpr (kReadsScalesAhead) {
      multiply_reading_ahead(work, accumulators);
    } else {
      multiply_starting_ahead(work, accumulators);
    }
    shared_.coefficient_ring.await_filled(coefficient_);
    return shared_.coefficients[coefficient_slot()];
  }

  BIMETAL_INLINE Exchange exchange(const Work& work) {
    return {shared_.tokens, shared_.slices_arrived[warp_ % kTileWarps], u32(work.slice), args_.split_k};
  }

  BIMETAL_INLINE void store(const Work& work, const Patch<Results>& patch) {
    tile_store_.store(args_, shared_.store_buffers + warp_ * kStoreBuffers * kStoreBufferBytes, work, patch);
  }

  BIMETAL_INLINE void sync_row(int warp) {
    if (kWarpsN == 1) return __syncwarp();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team() * kWarpsM + warp % kWarpsM), "n"(kWarpsN * kWarpSize) : "memory");
  }

 private:
  static constexpr int kSlabValues = kWarpN / 2;
  // A second set of partial sums, where registers allow, keeps the matrix units busy during promotion.
  static constexpr int kSets = greater(BIMETAL_PARTIAL_SETS, 1);
  static constexpr int kSumRegisters = (kSlabs + (kPromotes ? kSets : 0)) * kSlabValues;
  // Block scales are read a step early, unless a second slab's sums leave no registers to keep them in.
  static constexpr bool kReadsScalesAhead = kSlabs == 1;

  BIMETAL_INLINE int team() const { return kTeams > 1 ? warp_ / kTileWarps : 0; }

  // With one slot of coefficients for each team, it is always the same, and each tile is a lap.
  static constexpr bool kLoadsAhead = kCoefficientSlots > kTeams;
  BIMETAL_INLINE int coefficient_slot() const { return kLoadsAhead ? coefficient_.slot : team(); }
  BIMETAL_INLINE u32 own_tiles_parity() const { return kLoadsAhead ? coefficient_.slot / kTeams : coefficient_.lap; }

  template <class Compute>
  BIMETAL_INLINE void consume(Compute compute) {
    static_assert(kTeams == 1 || !kPromotes, "promotion needs two warpgroups at the matrix units at once");
    // These warps need not await the previous kernel: all that they read or write follows loads that did.
    // Teams never split K, so all their tiles have this many steps.
    const int other_teams_steps = ceil_div(args_.k, kTileK);
    if (team() == 1) stage_.skip(other_teams_steps);
    coefficient_.slot = team();

    Accumulators<Layout> accumulators;
    accumulators.warp = warp_ % kTileWarps;
    for_own_work(args_, team(), kTeams, [&](const Work& work) {
      compute(work, accumulators);
      shared_.coefficient_ring.emptied[coefficient_slot()].arrive();
      kLoadsAhead ? coefficient_.skip(kTeams) : void(coefficient_.lap ^= 1);
      if (kTeams > 1) stage_.skip(other_teams_steps);
    });

    tile_store_.drain();
    if (kMulticast > 1) sync_cluster();  // the other block still signals this one's barriers
  }

  // This warpgroup's part of a stage.
  struct Operands {
    Descriptor<true> tokens;
    Descriptor<!kShuffleRows, kShuffleRows ? kTileN * 16 : 16> weights;

    // One group of K for one slab, two 16-byte chunks at a time.
    BIMETAL_INLINE void issue(Sum* sums, int group, int slab, bool accumulate) const {
      const auto rows = tokens.advanced(group * kTileM + slab * 64, kSwizzleBytes);
      const auto cols = weights.advanced(group * kTileN, kSwizzleBytes);
#pragma unroll
      for (int chunk = 0; chunk < kSwizzleBytes / 16; chunk += 2)
        wgmma(sums, rows.at_chunk(chunk), cols.at_chunk(chunk), accumulate || chunk > 0);
    }
  };

  BIMETAL_INLINE Operands current_operands() const {
    const Point corner = Layout::corner(warp_ % kTileWarps / 4 * 4, 0);
    Operands operands;
    operands.tokens =
        operands.tokens.of(shared_.tokens[0][0] + corner.row * kSwizzleBytes).advanced(stage_.slot, kTileM * kTileK);
    operands.weights = operands.weights.of(shared_.weights[0][0] + corner.col * (kShuffleRows ? 16 : kSwizzleBytes))
                           .advanced(stage_.slot, kTileN * kTileK);
    pin(operands.tokens.low);  // so that they are computed here, and not where they are needed
    pin(operands.weights.low);
    return operands;
  }

  BIMETAL_INLINE void multiply_in_place(const Work& work, Accumulators<Layout>& accumulators) {
    const auto sums = [&](int slab) { return accumulators.sums + slab * kSlabValues; };
    accumulators.clear();  // the first wgmma ignores them, but NVRTC 12.8 serialises one with undefined inputs
    u32 previous_slot = 0;
    bool is_first = true;
    int steps_left = work.steps;  // were they counted up, ptxas would work their total out again in each, at 3%
#pragma unroll 1
    do {
      const Operands operands = current_operands();
      shared_.stage_ring.await_filled(stage_);
      begin_wgmma_batch();
#pragma unroll
      for (int i = 0; i < kGroupsPerStep * kSlabs; ++i)
        operands.issue(sums(i % kSlabs), i / kSlabs, i % kSlabs, !is_first || i >= kSlabs);
      end_wgmma_batch();
      // This batch keeps the matrix units busy while the one before gives its stage back.
      await_wgmma_batches<1>();
      if (!is_first) release_stage(shared_, previous_slot);
      previous_slot = stage_.slot, is_first = false;
      stage_.advance();
    } while (--steps_left > 0);
    if (kTeams > 1 && lane_index() == 0) shared_.turns[team() ^ 1].arrive();
    await_wgmma_batches<0>();
    release_stage(shared_, previous_slot);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin_sums(sums(slab));
  }

  struct StepScales {
    Accumulators<Layout>::Scales of_group[kGroupsPerStep];
  };

  BIMETAL_INLINE StepScales step_scales(const Work& work, int first_group) const {
    StepScales scales;
#pragma unroll
    for (int i = 0; i < kGroupsPerStep; ++i)
      scales.of_group[i] = shared_.windows[window_.slot].read(args_, work, warp_ % kTileWarps, first_group + i);
    return scales;
  }

  BIMETAL_INLINE void await_window() {
    if (kHasBlockScales) shared_.window_ring.await_filled(window_);
  }

  // This needs no fence against the copy engine, since promotions have used every scale that matters by now.
  BIMETAL_INLINE void release_window() {
    if (!kHasBlockScales) return;
    shared_.window_ring.emptied[window_.slot].arrive();
    window_.advance();
  }

  using Partials = Sum[kSets][kSlabValues];

  static BIMETAL_INLINE void start_batch(const Operands& operands, Partials& partials, int batch) {
    Sum* sums = partials[batch % kSets];
    pin_sums(sums);
    begin_wgmma_batch();
    operands.issue(sums, batch / kSlabs, batch % kSlabs, false);
    end_wgmma_batch();
  }

  // While one warpgroup promotes, only the other's batch keeps the matrix units busy, with a few cycles to spare. So
  // nothing but the promotion may lie between a warpgroup's batches. These two loops each hide the rest behind a batch,
  // and either costs up to 10% where the other belongs.
  BIMETAL_INLINE void multiply_reading_ahead(const Work& work, Accumulators<Layout>& accumulators) {
    Partials partials;
    Operands operands = current_operands();
    accumulators.clear();
    shared_.stage_ring.await_filled(stage_);
    int steps_left = work.steps, group = groups_before(work);
#pragma unroll 1
    do {
      await_window();
      const int end = lesser(group + steps_left * kGroupsPerStep, kHasBlockScales ? kWindowGroups : 1 << 30);
      StepScales scales = step_scales(work, group);
#pragma unroll 1
      do {
        promote_step(work, accumulators, partials, operands, scales, group, --steps_left > 0);
      } while ((group += kGroupsPerStep) < end);
      release_window();
      group = 0;
    } while (kHasBlockScales && steps_left > 0);
  }

  // Here a step's first batch starts before the step does, and covers the loop's branch and a change of window too.
  BIMETAL_INLINE void multiply_starting_ahead(const Work& work, Accumulators<Layout>& accumulators) {
    Partials partials;
    Operands operands = current_operands();
    shared_.stage_ring.await_filled(stage_);
    start_batch(operands, partials, 0);
    accumulators.clear();
    await_window();
    u32 group = groups_before(work);
#pragma unroll 1
    for (int steps_left = work.steps;; group += kGroupsPerStep) {
      if (kHasBlockScales && rarely(group == kWindowGroups)) {
        release_window();
        await_window();
        group = 0;
      }
      StepScales scales;
      promote_step(work, accumulators, partials, operands, scales, group, --steps_left > 0);
      if (steps_left <= 0) break;
      start_batch(operands, partials, 0);
    }
    release_window();
  }

  // One step of K, as a batch of wgmma for each group and slab, each added to the sums when it ends. The two loops
  // above order its start differently:
  //   reading ahead    `scales` came from the step before. They become factors before batch 0 starts here, and the next
  //                    step's are read behind the last batch
  //   starting ahead   batch 0 is already running. This step's scales are read, and become factors, behind it
  BIMETAL_INLINE void promote_step(const Work& work, Accumulators<Layout>& accumulators, Partials& partials,
                                   Operands& operands, StepScales& scales, u32 group, bool has_next) {
    constexpr int kBatches = kGroupsPerStep * kSlabs;
    Accumulators<Layout>::Factors factors[kGroupsPerStep][Layout::kPatches];
    const auto make_factors = [&] {
#pragma unroll
      for (int i = 0; i < kGroupsPerStep * Layout::kPatches; ++i) {
        const int group = i / Layout::kPatches, patch = i % Layout::kPatches;
        factors[group][patch] = accumulators.factors(patch, scales.of_group[group]);
      }
    };

    if (kReadsScalesAhead) make_factors();
    const u32 slot = stage_.slot;
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const bool runs_ahead = kSets > 1 && batch + 1 < kBatches;
      // With two sets, any batch but the first was started a turn early, to run while the one before is promoted.
      if (batch == 0 ? kReadsScalesAhead : kSets == 1) start_batch(operands, partials, batch);
      if (runs_ahead) start_batch(operands, partials, batch + 1);
      if (!kReadsScalesAhead && batch == 0) scales = step_scales(work, group), make_factors();
      if (batch + 1 == kBatches) {  // the wait for the next stage hides behind the last batch
        stage_.advance();
        operands = current_operands();
        if (has_next) {
          // Past the window's end this reads stale scales, which the caller replaces once it has the next window.
          if (kReadsScalesAhead) scales = step_scales(work, (group + kGroupsPerStep) % kWindowGroups);
          shared_.stage_ring.await_filled(stage_);
        }
      }
      runs_ahead ? await_wgmma_batches<1>() : await_wgmma_batches<0>();
      pin_sums(partials[batch % kSets]);  // the compiler does not know that the wait is what makes them ready
      if (batch + 1 == kBatches) release_stage(shared_, slot);  // only now has wgmma finished reading it
#pragma unroll
      for (int i = 0; i < Layout::kPatchesPerSlab; ++i) {
        const int patch = batch % kSlabs * Layout::kPatchesPerSlab + i;
        accumulators.promote(patch, partials[batch % kSets] + i * Layout::kValues, factors[batch / kSlabs][patch]);
      }
    }
  }

  const GemmArgs& args_;
  Shared& shared_;
  const u32 warp_;
  Ring<kStages>::Cursor stage_;
  Ring<kCoefficientSlots>::Cursor coefficient_;
  Ring<kWindows>::Cursor window_;
  TileStore tile_store_;
};

}  // namespace bimetal
