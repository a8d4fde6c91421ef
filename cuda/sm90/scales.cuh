// Hopper's block scales, for a window of K. They lie row by row, as in memory, so that the copy engine can bring them
// in their turn among the operands. A load by any other way waits behind all the stages already requested.
#pragma once

#include "cuda/sm90/async.cuh"
#include "hip/gemm/accumulators.h"

namespace bimetal {

constexpr int kWindowGroups = BIMETAL_WINDOW_GROUPS;

// A box starts on 16 bytes, so a slice's first window may begin a few groups before the slice.
BIMETAL_INLINE u32 groups_before(const Work& work) { return u32(work.first_step) * (kTileK / kScaleGroup) % 4; }

template <class Layout>
class alignas(kHasBlockScales ? 8 * kWindowGroups * sizeof(float) : 4) ScaleWindow {
  using Scales = typename Accumulators<Layout>::Scales;

 public:
  BIMETAL_INLINE void load_boxes(const GemmArgs& args, const Work& work, int group, Barrier& filled) {
    filled.arrive_expecting((lesser(args.m, kTileM) + kBlocks) * kWindowGroups * sizeof(float));
    load_box<1>(b_, args.b_scale_map, {group, first_block(work), args.b_scale.batch_stride ? work.batch : 0}, filled);
    load_box<1>(a_, args.a_scale_map, {group, work.corner.row, args.a_scale.batch_stride ? work.batch : 0}, filled);
  }

  // For scales whose type, order or alignment the copy engine cannot take.
  template <int kThreads>
  BIMETAL_INLINE void load_elements(const GemmArgs& args, const Work& work, int first_group, u32 thread) {
    // A thread gathers rows that are kRowStep apart. As a multiple of 8, that keeps their swizzle the same, and so
    // their places evenly spaced. As a multiple of the 3, 6 or 12 rows that the threads cover, it leaves no row out.
    constexpr int kRowsAtOnce = kThreads / kWindowGroups, kRowStep = 24;
    static_assert(kRowsAtOnce >= kBlocks && kRowStep % kRowsAtOnce == 0);
    const int own_group = thread % kWindowGroups, own_row = thread / kWindowGroups;
    const int group = first_group + own_group, block = first_block(work) + own_row;
    if (own_row < kBlocks && block < ceil_div(args.n, kScaleGroup))
      gather<1, 1>(args.b_scale, block_scale_offset(args, args.b_scale, work, block, group), 0, 1,
                   &b_[own_row * kWindowGroups + own_group]);
#pragma unroll 1
    for (int row = own_row; row < kRowStep; row += kRowsAtOnce)
      gather<kRowStep * kWindowGroups, lesser(ceil_div(kTileM, kRowStep), 6)>(
          args.a_scale, block_scale_offset(args, args.a_scale, work, work.corner.row + row, group),
          kRowStep * args.a_scale.stride, count_below<kRowStep>(row, work.size.row), &a_[place(row, own_group)]);
  }

  BIMETAL_INLINE Scales read(const Work& work, int warp, u32 group) const {
    Scales scales{};
    if constexpr (kHasBlockScales) {
      const u32 top = Layout::corner(warp, 0).row % kTileM;  // idle warps stay inside the window
      const u32 own_row = shared_address(a_) + (place(top + Layout::lane_offset().row, 0) * 4 ^ group * 4);
#pragma unroll
      for (int i = 0; i < Layout::kPatches * 2; ++i) {
        const int patch = i / 2, half = i % 2, row = Layout::corner(0, patch).row + half * 8;
        const bool starts_slab = patch % Layout::kPatchesPerSlab == 0;
        scales.a[patch][half] = starts_slab ? read_here(own_row + row * kWindowGroups * 4) : scales.a[patch - 1][half];
      }

      constexpr int kSpan = Accumulators<Layout>::kScaleSpan,
                    kWarpBlocks = ceil_div(kScaleGroup - kSpan + kWarpN, kScaleGroup);
      const u32 col = kBlocks == 1 ? 0 : u32(work.corner.col) % kScaleGroup + Layout::corner(warp, 0).col;
      float blocks[kWarpBlocks + 1];
#pragma unroll
      for (int i = 0; i < kWarpBlocks; ++i)
        blocks[i] = read_here(shared_address(&b_[(col / kScaleGroup + i) * kWindowGroups + group]));
#pragma unroll
      for (int i = 0; i < kWarpN / kSpan; ++i) {
        const int block = i * kSpan / kScaleGroup, rest = i * kSpan % kScaleGroup;
        scales.b[i] = rest > 0 && col % kScaleGroup + rest >= kScaleGroup ? blocks[block + 1] : blocks[block];
      }
    }
    return scales;
  }

 private:
  static constexpr int kBlocks =
      ceil_div(kScaleGroup - gcd(kTileN, kScaleGroup) + kTileN, kScaleGroup);  // that a tile can touch

  // The compiler would move an ordinary load down to its use, where the matrix units wait for it.
  static BIMETAL_INLINE float read_here(u32 address) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
  }

  static BIMETAL_INLINE int first_block(const Work& work) { return u32(work.corner.col) / kScaleGroup; }

  // The copy engine's swizzle, which repeats every 8 rows and spreads those over the banks.
  static BIMETAL_INLINE u32 place(u32 row, u32 group) {
    return row * kWindowGroups + (group ^ row * kWindowGroups / 32 % (kWindowGroups / 4) * 4);
  }

  // b_ has a spare row, which nothing fills. So as not to branch, read() loads as many blocks as a warp could straddle;
  // where the last warp straddles fewer, it loads that row, and never selects it.
  float a_[kHasBlockScales ? kTileM * kWindowGroups : 1], b_[kHasBlockScales ? (kBlocks + 1) * kWindowGroups : 1];
};

}  // namespace bimetal
