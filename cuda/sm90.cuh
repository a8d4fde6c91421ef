// Hopper's Pipeline: TMA and wgmma, in persistent blocks whose warps have one job each.
//
//   one copy warp        has the copy engine fill a ring of stages, running ahead across tiles
//   three scale warps    bring each tile's coefficients and block scales to shared memory
//   one or two teams     multiply and run the epilogue. Two take turns at the matrix units, on separate tiles, so
//                        that one's epilogue hides behind the other's K loop
//
// A cluster either shares loads between neighbouring tiles (multicast) or splits one tile's K.
#pragma once

#include "cuda/sm90_async.cuh"
#include "cuda/sm90_wgmma.cuh"
#include "hip/gemm/epilogue.h"
#include "hip/gemm/split_k.h"

namespace bimetal {

constexpr int kTeams = BIMETAL_TEAMS;
constexpr int kStoreBuffers = BIMETAL_STORE_BUFFERS;  // per warp; with none, results leave straight from registers
constexpr int kMulticast = kClusterM * kClusterN;
constexpr int kSlabs = kComputedM / (16 * kWarpsM);  // 64-row wgmma operands per warpgroup
constexpr int kGroupsPerStep = kTileK / kGroupK;
constexpr int kConsumerWarps = kTeams * kTileWarps, kScaleWarps = 3;

struct Layout {
  static constexpr int kPatchCols = BIMETAL_PATCH_COLS, kPatchesPerSlab = kWarpN / kPatchCols;
  static constexpr int kPatches = kSlabs * kPatchesPerSlab, kValues = kPatchCols / 2, kRun = 2, kRows = 2;

  static BIMETAL_INLINE Point corner(u32 warp, u32 patch) {
    const u32 slab = warp % kWarpsM / 4 * kSlabs + patch / kPatchesPerSlab;
    return {int(slab * 64 + warp % 4 * 16), int(warp / kWarpsM * kWarpN + patch % kPatchesPerSlab * kPatchCols)};
  }
  static BIMETAL_INLINE Point lane_offset() { return {lane_index() / 4, lane_index() % 4 * 2}; }
  static BIMETAL_INLINE constexpr Point offset(int i) { return {i / 2 % 2 * 8, i / 4 * 8 + i % 2}; }
};

// Split-K slices meet in the shared memory of a cluster. The patches are dealt to its blocks in turn, and each warp
// sends its sums to the same warp of the block that owns them.
class ClusterExchange {
 public:
  static constexpr int kPatchPacks = 16 * Layout::kPatchCols / 4, kMostSlices = 8;
  static constexpr int kInboxBytes = (kTileM * kTileN / 4 + (kMostSlices - 1) * kPatchPacks) * sizeof(SumPack);

  BIMETAL_INLINE ClusterExchange(void* stages, Barrier& arrived, u32 slice, Divisor slices)
      : inbox_(static_cast<SumPack*>(stages)), arrived_(arrived), slice_(slice), slices_(slices) {}

  // The inboxes are the stages, so every block must have left its K loop.
  BIMETAL_INLINE void open() const { sync_cluster(); }

  BIMETAL_INLINE void write(u32 patch, int pack, SumPack sums) {
    if (owns(patch)) {
      at(slice_, patch, pack) = sums;
      ++own_packs_;
    } else {
      send_to_block(patch % slices_, &at(slice_, patch, pack), bit_cast<Pack<u32, 4>>(sums), arrived_);
    }
  }

  // No block exits before all that is sent to it has arrived.
  BIMETAL_INLINE bool meet() const {
    const u32 bytes = __reduce_add_sync(~0u, own_packs_) * (slices_.value - 1) * sizeof(SumPack);
    if (lane_index() == 0) arrived_.arrive_expecting(bytes);
    arrived_.await(0);
    return bytes > 0;
  }

  BIMETAL_INLINE bool owns(u32 patch) const { return patch % slices_ == slice_; }
  BIMETAL_INLINE SumPack read(int slice, u32 patch, int pack) const { return at(slice, patch, pack); }

 private:
  BIMETAL_INLINE SumPack& at(int slice, u32 patch, int pack) const {
    return inbox_[(patch - patch % slices_ + slice) * kPatchPacks + pack];
  }

  SumPack* inbox_;
  Barrier& arrived_;
  u32 slice_, own_packs_ = 0;
  Divisor slices_;
};

class Pipeline {
  using Window = Accumulators<Layout>::Window;
  static constexpr int kWindows = 2, kStoreBufferBytes = 16 * Layout::kPatchCols * 2;

 public:
  static constexpr int kThreads = (kConsumerWarps + 1 + kScaleWarps) * kWarpSize;
  static constexpr bool kCanSplitK = BIMETAL_CAN_SPLIT_K;
  using Exchange = ClusterExchange;

  struct Shared {
    // wgmma always reads 64 tokens. In a shorter tile it reads on into whatever follows, and those rows are dropped.
    u8 tokens[kStages][kGroupsPerStep][kTileM * kGroupK];
    u8 weights[kStages][kGroupsPerStep][kTileN * kGroupK];
    u8 store_buffers[greater(kConsumerWarps * kStoreBuffers * kStoreBufferBytes, 16)];
    TileCoefficients coefficients[kTeams];
    Window windows[kWindows];
    Ring<kStages> stage_ring;
    Ring<kTeams> coefficient_ring;
    Ring<kWindows> window_ring;
    Barrier turns[kTeams], slices_arrived[kTileWarps];
  };
  static_assert(sizeof(Shared::weights) >= (kComputedM - kTileM) * kGroupK);
  static_assert(!kCanSplitK || sizeof(Shared::tokens) + sizeof(Shared::weights) >= Exchange::kInboxBytes);

  BIMETAL_INLINE Pipeline(const GemmArgs& args, Shared& shared) : args_(args), shared_(shared), warp_(warp_index()) {
    if (warp_ == kConsumerWarps) {
      if (elect_one()) prefetch();
    } else if (warp_ == 0 && elect_one()) {
      shared.stage_ring.init(1, (kTileWarps + (kHasZeroPoint ? kScaleWarps : 0)) * kMulticast);
      Barrier::publish_inits();
    } else if (warp_ == 1 && elect_one()) {
      shared.coefficient_ring.init(kScaleWarps, kTileWarps);
      if (kHasBlockScales) shared.window_ring.init(kScaleWarps, kTileWarps);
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
    if (warp_ >= kConsumerWarps) {
      if (kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
      if (warp_ > kConsumerWarps) {
        feed_scales();
      } else if (elect_one()) {
        feed_operands();
      }
    } else {
      if (kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
      consume(compute);
    }
  }

  BIMETAL_INLINE const TileCoefficients& multiply(const Work& work, Accumulators<Layout>& accumulators) {
    // The turn also keeps a team from waiting on a stage two laps early, when the parity would mislead it.
    if (kTeams > 1) shared_.turns[team()].await(coefficient_.lap ^ (team() == 0));
    if constexpr (kPromotes) {
      multiply_and_promote(work, accumulators);
    } else {
      multiply_in_place(work, accumulators);
    }
    shared_.coefficient_ring.await_filled(coefficient_);
    return shared_.coefficients[team()];
  }

  BIMETAL_INLINE Exchange exchange(const Work& work) {
    return {shared_.tokens, shared_.slices_arrived[warp_ % kTileWarps], u32(work.slice), args_.split_k};
  }

  // Through the copy engine where possible: the warp moves on to its next tile while the results drain.
  template <Epilogue kEpilogue>
  BIMETAL_INLINE void store(const Work& work, const Patch<Layout, kEpilogue>& patch) {
    if constexpr (kStoreBuffers > 0) {
      if (kEpilogue != Epilogue::kGeneral || args_.has_out_map) {
        u8* box =
            shared_.store_buffers + (warp_ * kStoreBuffers + stores_++ % greater(kStoreBuffers, 1)) * kStoreBufferBytes;
        await_stores<kStoreBuffers - 1>();
        __syncwarp();
        patch.visit_out_type([&](auto type) {
          if constexpr (sizeof(type) <= 2) write_box<decltype(type)>(box, patch.values);
        });
        publish_to_copy_engine();
        __syncwarp();
        const Point corner = work.corner + patch.corner;
        if (elect_one()) store_box(args_.out_map, {corner.col, corner.row, work.batch}, box);
        return;
      }
    }
    patch.store();
  }

 private:
  static constexpr int kSlabValues = kWarpN / 2;
  // A second set of partial sums, where registers allow, keeps the matrix units busy during promotion.
  static constexpr int kPartials = BIMETAL_PARTIAL_SETS;
  static constexpr int kSumRegisters = (kSlabs + kPartials) * kSlabValues;

  BIMETAL_INLINE int team() const { return kTeams > 1 ? warp_ / kTileWarps : 0; }
  static BIMETAL_INLINE u32 member() { return kMulticast > 1 ? rank_in_cluster() : 0; }

  // A split launch has a block for every piece of work.
  template <class Visit>
  BIMETAL_INLINE void for_own_work(int first, int every, Visit visit) const {
    const int clusters = gridDim.x / kMulticast;
#pragma unroll 1
    for (int index = blockIdx.x / kMulticast + first * clusters; index < args_.work_count; index += every * clusters)
      visit(find_work(args_, index, member()));
  }

  // Under multicast, a block loads its part of the shared operand for the whole cluster.
  static BIMETAL_INLINE int token_part() { return kClusterN > 1 ? member() * (kTileM / kClusterN) : 0; }
  static BIMETAL_INLINE int weight_part() { return kClusterM > 1 ? member() * (kTileN / kClusterM) : 0; }

  BIMETAL_INLINE BoxCorner token_box(const Work& work, int k) const {
    return {k, work.corner.row + token_part(), args_.a.batch_stride ? work.batch : 0};
  }

  // A shuffled weight's box is [8 chunks of K][the tile's rows][16 bytes], so multicast divides the chunks instead.
  BIMETAL_INLINE BoxCorner weight_box(const Work& work, int k) const {
    if (kShuffleRows) return {0, work.corner.col / greater(kShuffleRows, 1), k / 16 + weight_part() * 8 / kTileN};
    return {k, work.corner.col + weight_part(), args_.b.batch_stride ? work.batch : 0};
  }

  // Keeps memory busy between the previous kernel's last load and this one's first. That kernel may still be writing
  // the weight, but asking L2 for it is safe even so, since L2 is coherent.
  BIMETAL_INLINE void prefetch() const {
    prefetch_tensor_map(args_.b_map);
    prefetch_tensor_map(args_.a_map);
    if (kStoreBuffers > 0 && args_.has_out_map) prefetch_tensor_map(args_.out_map);
    const Work work = find_work(args_, blockIdx.x / kMulticast, member());
    if (work.corner.row >= kTileM * kClusterM) return;
    const int first = work.first_step * kTileK;
    const int end = lesser(first + lesser(work.steps, args_.prefetch_steps) * kTileK, args_.k);
#pragma unroll 1
    for (int k = first; k < end; k += kGroupK) prefetch_box(args_.b_map, weight_box(work, k));
  }

  BIMETAL_INLINE void feed_operands() {
    const bool reads_weights_once = args_.m <= kTileM;
    for_own_work(0, 1, [&](const Work& work) {
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, stage_.advance()) {
        if (step == 0) await_previous_kernel();  // only here, so that all the arithmetic above overlaps it
        shared_.stage_ring.await_emptied(stage_);
        Barrier& filled = shared_.stage_ring.filled[stage_.slot];
        filled.arrive_expecting(args_.step_bytes);
#pragma unroll
        for (int group = 0; group < kGroupsPerStep; ++group) {
          const int k = (work.first_step + step) * kTileK + group * kGroupK;
          load_box<kClusterM>(shared_.weights[stage_.slot][group] + weight_part() * kGroupK, args_.b_map,
                              weight_box(work, k), filled, reads_weights_once);
          load_box<kClusterN>(shared_.tokens[stage_.slot][group] + token_part() * kGroupK, args_.a_map,
                              token_box(work, k), filled);
        }
      }
    });
    allow_next_kernel();  // any earlier, its prefetch would only queue ahead of these loads
  }

  static BIMETAL_INLINE void publish(Barrier& filled) {
    filled.include_copies();
    filled.arrive_as_warp();
  }

  BIMETAL_INLINE void feed_scales() {
    const int thread = threadIdx.x - (kConsumerWarps + 1) * kWarpSize;
    for_own_work(0, 1, [&](const Work& work) {
      await_previous_kernel();
      WeightSums<kScaleWarps * kWarpSize> weight_sums;
      if constexpr (kHasBlockScales) feed_windows(work, thread);
      if constexpr (kHasZeroPoint) {
        for (int step = 0; step < work.steps; ++step, stage_.advance()) {
          shared_.stage_ring.await_filled(stage_);
          for (const auto& rows : shared_.weights[stage_.slot]) weight_sums.add<kGroupK>(rows, thread);
          publish_to_copy_engine();  // or the next load could overtake these reads
          __syncwarp();
          release_stage(stage_.slot);
        }
      }
      shared_.coefficient_ring.await_emptied(coefficient_);
      TileCoefficients& coefficients = shared_.coefficients[coefficient_.slot];
      coefficients.load<kScaleWarps>(args_, work, warp_ - kConsumerWarps - 1);
      if constexpr (kHasZeroPoint) weight_sums.store(coefficients, thread);
      publish(shared_.coefficient_ring.filled[coefficient_.slot]);
      coefficient_.advance();
    });
    asm volatile("cp.async.wait_all;" ::: "memory");  // a thread must outlive its copies
  }

  BIMETAL_INLINE void feed_windows(const Work& work, int thread) {
    for (int step = 0; step < work.steps; step += Window::kSteps, window_.advance()) {
      shared_.window_ring.await_emptied(window_);
      shared_.windows[window_.slot].load<kScaleWarps * kWarpSize>(args_, work, step, thread);
      publish(shared_.window_ring.filled[window_.slot]);
    }
  }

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
    for_own_work(team(), kTeams, [&](const Work& work) {
      compute(work, accumulators);
      shared_.coefficient_ring.emptied[team()].arrive_as_warp();
      coefficient_.lap ^= 1;
      if (kTeams > 1) stage_.skip(other_teams_steps);
    });

    // Shared memory must outlive the copy engine's reads and the other blocks' accesses.
    if (kStoreBuffers > 0) await_stores<0>();
    if (kMulticast > 1) sync_cluster();
  }

  // Under multicast, every block's copy warp writes into this stage, so all of them are told.
  BIMETAL_INLINE void release_stage(u32 slot) {
    if (lane_index() >= kMulticast) return;
    Barrier& emptied = shared_.stage_ring.emptied[slot];
    kMulticast > 1 ? emptied.arrive_in_block(lane_index()) : emptied.arrive();
  }

  // This warpgroup's part of a stage.
  struct Operands {
    Descriptor<true> tokens;
    Descriptor<!kShuffleRows, kShuffleRows ? kTileN * 16 : 16> weights;

    // One group of K for one slab.
    BIMETAL_INLINE void issue(Sum* sums, int group, int slab, bool accumulate) const {
      const auto rows = tokens.advanced(group * kTileM + slab * 64, kGroupK);
      const auto cols = weights.advanced(group * kTileN, kGroupK);
#pragma unroll
      for (int chunk = 0; chunk < kGroupK / 16; chunk += 2)
        wgmma(sums, rows.at_chunk(chunk), cols.at_chunk(chunk), accumulate || chunk > 0);
    }
  };

  BIMETAL_INLINE Operands current_operands() const {
    const Point corner = Layout::corner(warp_ % kTileWarps / 4 * 4, 0);
    Operands operands;
    operands.tokens =
        operands.tokens.of(shared_.tokens[0][0] + corner.row * kGroupK).advanced(stage_.slot, kTileM * kTileK);
    operands.weights = operands.weights.of(shared_.weights[0][0] + corner.col * (kShuffleRows ? 16 : kGroupK))
                           .advanced(stage_.slot, kTileN * kTileK);
    pin(operands.tokens.low);  // so that they are computed here, and not where they are needed
    pin(operands.weights.low);
    return operands;
  }

  BIMETAL_INLINE void multiply_in_place(const Work& work, Accumulators<Layout>& accumulators) {
    const auto sums = [&](int slab) { return accumulators.sums + slab * kSlabValues; };
    u32 previous_slot = 0;
    int step = 0;
#pragma unroll 1
    do {
      const Operands operands = current_operands();
      shared_.stage_ring.await_filled(stage_);
      begin_wgmma_batch();
#pragma unroll
      for (int i = 0; i < kGroupsPerStep * kSlabs; ++i)
        operands.issue(sums(i % kSlabs), i / kSlabs, i % kSlabs, step > 0 || i >= kSlabs);
      end_wgmma_batch();
      // This batch keeps the matrix units busy while the one before gives its stage back.
      await_wgmma_batches<1>();
      if (step > 0) release_stage(previous_slot);
      previous_slot = stage_.slot;
      stage_.advance();
    } while (++step < work.steps);
    if (kTeams > 1 && lane_index() == 0) shared_.turns[team() ^ 1].arrive();
    await_wgmma_batches<0>();
    release_stage(previous_slot);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) pin_sums(sums(slab));
  }

  struct StepFactors {
    Accumulators<Layout>::Factors at[kGroupsPerStep][Layout::kPatches];
  };

  BIMETAL_INLINE StepFactors read_factors(const Accumulators<Layout>& accumulators, u32 step, u32 steps) {
    StepFactors factors{};
    if constexpr (kHasBlockScales) {
      const int first_group = step % Window::kSteps * kGroupsPerStep;
      if (first_group == 0) shared_.window_ring.await_filled(window_);
#pragma unroll
      for (int i = 0; i < kGroupsPerStep * Layout::kPatches; ++i) {
        const int group = i / Layout::kPatches, patch = i % Layout::kPatches;
        factors.at[group][patch] = accumulators.factors(patch, shared_.windows[window_.slot], first_group + group);
      }
      if (first_group + kGroupsPerStep == Window::kGroups || step + 1 == steps) {
        shared_.window_ring.emptied[window_.slot].arrive_as_warp();
        window_.advance();
      }
    }
    return factors;
  }

  // While one warpgroup promotes, only the other's batch keeps the matrix units busy. So the next step's scales and
  // stage are fetched while this warpgroup's own batch runs, and nothing but the promotion lies between its batches.
  BIMETAL_INLINE void multiply_and_promote(const Work& work, Accumulators<Layout>& accumulators) {
    constexpr int kBatches = kGroupsPerStep * kSlabs, kSets = greater(kPartials, 1);
    Sum partials[kSets][kSlabValues];
    Operands operands = current_operands();
    const auto start = [&](int batch) {
      pin_sums(partials[batch % kSets]);
      begin_wgmma_batch();
      operands.issue(partials[batch % kSets], batch / kSlabs, batch % kSlabs, false);
      end_wgmma_batch();
    };

    accumulators.clear();
    StepFactors next_factors = read_factors(accumulators, 0, work.steps);
    shared_.stage_ring.await_filled(stage_);
    int next_step = 1;
#pragma unroll 1
    do {
      const StepFactors factors = next_factors;
      const u32 slot = stage_.slot;
#pragma unroll
      for (int batch = 0; batch < kBatches; ++batch) {
        const bool runs_ahead = kSets > 1 && batch + 1 < kBatches;
        if (kSets == 1 || batch == 0) start(batch);
        if (runs_ahead) start(batch + 1);
        if (batch == 0 && next_step < work.steps) next_factors = read_factors(accumulators, next_step, work.steps);
        if (batch + 1 == kBatches) {
          stage_.advance();
          operands = current_operands();
          if (next_step < work.steps) shared_.stage_ring.await_filled(stage_);
        }
        runs_ahead ? await_wgmma_batches<1>() : await_wgmma_batches<0>();
        pin_sums(partials[batch % kSets]);
        if (batch + 1 == kBatches) release_stage(slot);
#pragma unroll
        for (int i = 0; i < Layout::kPatchesPerSlab; ++i) {
          const int patch = batch % kSlabs * Layout::kPatchesPerSlab + i;
          accumulators.promote(patch, partials[batch % kSets] + i * Layout::kValues, factors.at[batch / kSlabs][patch]);
        }
      }
    } while (next_step++ < work.steps);
  }

  // Lays a patch out as the copy engine's swizzle for rows of this length does.
  template <class T>
  static BIMETAL_INLINE void write_box(u8* box, const float* values) {
    constexpr u32 kRowBytes = Layout::kPatchCols * sizeof(T);
    const auto address = [&](Point at) {
      const u32 key = at.row * kRowBytes / 128 % (kRowBytes / 16) * 16;
      return shared_address(box) + at.row * kRowBytes + (at.col * sizeof(T) ^ key);
    };
    // Boxes are aligned to their rows' length, so moving along a row is one XOR.
    const u32 first = address(sizeof(T) == 2 ? Point{lane_index() % 16, lane_index() / 16 * 8} : Layout::lane_offset());
#pragma unroll
    for (int i = 0; i < Layout::kValues; i += sizeof(T) == 2 ? 8 : 2) {
      const u32 place = (first ^ Layout::offset(i).col * sizeof(T)) + Layout::offset(i).row * kRowBytes;
      if constexpr (sizeof(T) == 2) {
        const auto pairs = round_run<T, 8>(values + i);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(place), "r"(pairs.at[0]),
                     "r"(pairs.at[1]), "r"(pairs.at[2]), "r"(pairs.at[3])
                     : "memory");
      } else {
        asm volatile("st.shared.b16 [%0], %1;" ::"r"(place), "h"(round_run<T, 2>(values + i).at[0]) : "memory");
      }
    }
  }

  const GemmArgs& args_;
  Shared& shared_;
  const u32 warp_;
  Ring<kStages>::Cursor stage_;
  Ring<kTeams>::Cursor coefficient_;
  Ring<kWindows>::Cursor window_;
  u32 stores_ = 0;
};

}  // namespace bimetal
