// Hopper's block scales, for a window of K. They lie row by row, as in memory, so that the copy engine can bring them
// in their turn among the operands. A load by any other way waits behind all the stages already requested.
//
// Where K is short, several tokens' scales share a cache line. A box would ask for that line once for each, from every
// SM at once, and wait a microsecond for it. Such rows are copied whole, as one run of bytes, and keep their own pitch.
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
    const Coefficients& from = args.a_scale;
    const int count =
        has_short_rows(args) ? greater(work.size.row * pitch(args) - group, 0) : lesser(args.m, kTileM) * kWindowGroups;
    filled.arrive_expecting((count + kHalves * kBlocks * kWindowGroups) * sizeof(float));
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const BoxCorner corner = {group, scale_block(args, half, work.corner.col),
                                args.b_scale.batch_stride ? work.batch : 0};
      load_box<1>(b_[half], args.b_scale_map, corner, filled);
    }
    if (!has_short_rows(args)) {
      load_box<1>(a_, args.a_scale_map, {group, work.corner.row, from.batch_stride ? work.batch : 0}, filled);
    } else if (count > 0) {
      const i64 first = work.batch * from.batch_stride + work.corner.row * from.stride + group;
      load_bytes(a_, static_cast<const float*>(from.data) + first, count * sizeof(float), filled);
    }
  }

  // For scales whose type, order or alignment the copy engine cannot take. Each instruction here delays a promotion, so
  // a thread has one gather for every 8 groups. Two warps take the tokens, 8 rows at a time: that keeps a thread's
  // swizzle the same, and so its places evenly spaced. The third takes the weight's blocks.
  BIMETAL_INLINE void load_elements(const GemmArgs& args, const Work& work, int first_group, int groups, u32 thread) {
    const int row = thread / 8 % 8, block = scale_block(args, 0, work.corner.col) + row;
#pragma unroll 1
    for (int group = thread % 8; group < lesser(groups, kWindowGroups); group += 8) {
      if (thread < 64) {
        const i64 offset = block_scale_offset(args, args.a_scale, work, work.corner.row + row, first_group + group);
        start_gather<8 * kWindowGroups, lesser(kTileM / 8, 4)>(
            args.a_scale, offset, 8 * args.a_scale.stride, count_below<8>(row, work.size.row), &a_[place(row, group)]);
      } else if (row < kBlocks && block < ceil_div(args.n, kScaleGroup)) {
        const i64 offset = block_scale_offset(args, args.b_scale, work, block, first_group + group);
        start_gather<kHalfScales, kHalves>(args.b_scale, offset, scale_block(args, 1, 0) * args.b_scale.stride, kHalves,
                                           &b_[0][row * kWindowGroups + group]);
      }
    }
  }

  BIMETAL_INLINE Scales read(const GemmArgs& args, const Work& work, int warp, u32 group) const {
    Scales scales{};
    if constexpr (kHasBlockScales) {
      const u32 top = Layout::corner(warp, 0).row % kTileM;  // idle warps stay inside the window
      const u32 first_row = top + Layout::lane_offset().row, key = swizzle(first_row) & args.window_swizzle;
      const u32 own_row = shared_address(a_) + (kMayHaveShortRows ? (first_row * pitch(args) + (group ^ key)) * 4
                                                                  : place(first_row, 0) * 4 ^ group * 4);
#pragma unroll
      for (int i = 0; i < Layout::kPatches * 2; ++i) {
        const int patch = i / 2, half = i % 2, row = Layout::corner(0, patch).row + half * 8;
        const bool starts_slab = patch % Layout::kPatchesPerSlab == 0;
        scales.a[patch][half] = starts_slab ? read_here(own_row + row * pitch(args) * 4) : scales.a[patch - 1][half];
      }

      constexpr int kSpan = Accumulators<Layout>::kScaleSpan,
                    kWarpBlocks = ceil_div(kScaleGroup - kSpan + kWarpOutN, kScaleGroup);
      const u32 col = kBlocks == 1 ? 0 : u32(work.corner.col) % kScaleGroup + Layout::corner(warp, 0).col / kHalves;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        float blocks[kWarpBlocks + 1];
#pragma unroll
        for (int i = 0; i < kWarpBlocks; ++i)
          blocks[i] = read_here(shared_address(&b_[half][(col / kScaleGroup + i) * kWindowGroups + group]));
#pragma unroll
        for (int i = 0; i < kWarpOutN / kSpan; ++i) {
          const int block = i * kSpan / kScaleGroup, rest = i * kSpan % kScaleGroup;
          scales.b[half][i] = rest > 0 && col % kScaleGroup + rest >= kScaleGroup ? blocks[block + 1] : blocks[block];
        }
      }
    }
    return scales;
  }

 private:
  static constexpr int kBlocks = ceil_div(kScaleGroup - gcd(kTileOutN, kScaleGroup) + kTileOutN,
                                          kScaleGroup);  // that a tile can touch, in each half

  // The tallest tiles have no register for a pitch, and are for launches long enough to hide that wait.
  static constexpr bool kMayHaveShortRows = kComputedM == 16 * kWarpsM;
  static BIMETAL_INLINE bool has_short_rows(const GemmArgs& args) { return kMayHaveShortRows && !args.window_swizzle; }
  static BIMETAL_INLINE int pitch(const GemmArgs& args) {
    return kMayHaveShortRows ? args.window_pitch : kWindowGroups;
  }

  // The compiler would move an ordinary load down to its use, where the matrix units wait for it.
  static BIMETAL_INLINE float read_here(u32 address) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
  }

  // The copy engine's swizzle, which repeats every 8 rows and spreads those over the banks.
  static BIMETAL_INLINE u32 swizzle(u32 row) { return row * kWindowGroups / 32 % (kWindowGroups / 4) * 4; }
  static BIMETAL_INLINE u32 place(u32 row, u32 group) { return row * kWindowGroups + (group ^ swizzle(row)); }

  // b_ has a spare row, which nothing fills. So as not to branch, read() loads as many blocks as a warp could straddle;
  // where the last warp straddles fewer, it loads that row, and never selects it. A second half starts on 128 bytes, as
  // a box must.
  static constexpr int kHalfScales = (kIsGated ? 4 : kBlocks + 1) * kWindowGroups;
  float a_[kHasBlockScales ? kTileM * kWindowGroups : 1],
      b_[kHasBlockScales ? kHalves : 1][kHasBlockScales ? kHalfScales : 1];
};

}  // namespace bimetal
