# wgmma tiles for the H100 and H200. nvidia.yaml adds the mma.sync ones.
# A group of SMs gets some 16 adjacent tiles and merges their equal loads. A band of 4 makes those a square.
version: 1
arch: sm_90a
rates: {multiply_adds: 8490000, load_bytes: 43900, memory_bytes: 3460000}
costs:
  wgmma:
    launch_us: 1.09
    late_start_us: 0.375         # more, where blocks find no place beside the kernel before
    prefetched_share: 0.41       # of the 4 MiB that early blocks ask for, which arrives in time
    first_scales_us: 0.34        # waiting for the first block scales, for 64 rows on a full chip
    drain_steps: 1.83            # of K, left when the last load arrives
    narrowest_cols: 52.6         # a narrower wgmma takes as long, reading its tokens
    step_us: 0.03                # each step of K
    lone_promotion_us: 0.0168    # each promotion that no other warpgroup covers
    weight_scale_us: 0.0071      # each weight scale in a promotion
    fp8_power_slowdown: 0.297    # share of the matrix units' time, on a full chip
    int8_power_slowdown: 0.1485
    unshared_slowdown: 0.03      # more, for the power of the loads that multicast would save
    load_latency_us: 1.42        # which a block's stages must cover
    scale_latency_us: 0.28       # more, with block scales
    token_miss_us: 0.43          # more, where the tokens outgrow the cache
    cached_token_bytes: 25000000 # half of L2, since each half keeps its own copy
    token_sharers: 5.76          # other blocks that a read of tokens serves, in a band of one row
    weight_sharers: 0.326        # other blocks that a read of weights serves, for each further row of a band
    chance_sharers: 7.5          # other clusters in a group of SMs, on a full chip
    straddling_slowdown: 0.225   # share of L2's time, for each halving of the rows' alignment below 128 bytes
    idle_slowdown: 0.335         # share of memory's time, on an empty chip
    out_of_step_slowdown: 0.178  # share of the loads' time, where nearly all blocks start early
    paired_slowdown: 0.15        # share of the loads' time, where blocks pair up on SMs
    paired_tile_us: 1            # between the tiles of such blocks
    tile_scales_us: 0.674        # between tiles, with block scales
    output_bytes: 1.2            # loaded in the time that one result takes
    patch_us: 0.073              # each patch of a warp's results
    exchange_bytes: 3.37         # loaded in the time that exchanging one of split-K's sums takes
    slice_us: 0.12               # each slice of a tile 64 wide
    wide_exchange_us: 0.2        # for a tile wider than 32
    last_slice_us: 0.624         # waiting for the last slice, on a full chip
    queued_cluster_us: 1.07      # where the clusters do not all find a place
    spare_sms_per_slice: 5       # which clusters leave over
    spare_sms_in_fours: 12       # which clusters of 4 or 8 leave over
    k_loop_overlap: 8            # exponent of the soft maximum of matrix units, L2 and latency
    memory_overlap: 6            # exponent of the soft maximum of the K loop and memory
candidates:
  - tile: {loop: wgmma, m: 16, n: 32, k: 256, warps_m: 4, warps_n: 1, stages: 8, band: 4}
  - tile: {loop: wgmma, m: 16, n: 48, k: 256, warps_m: 4, warps_n: 1, stages: 6, band: 4}
  - tile: {loop: wgmma, m: 16, n: 48, k: 512, warps_m: 4, warps_n: 1, stages: 6, band: 4}
  - dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 16, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 5, band: 4}
  - dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 16, n: 64, k: 512, warps_m: 4, warps_n: 1, stages: 5, band: 4}
  - tile: {loop: wgmma, m: 64, n: 32, k: 256, warps_m: 4, warps_n: 1, stages: 8, band: 4}
  - tile: {loop: wgmma, m: 64, n: 48, k: 256, warps_m: 4, warps_n: 1, stages: 7, band: 4}
  - tile: {loop: wgmma, m: 64, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 6, store_buffers: 1, band: 4}
  - tile: {loop: wgmma, m: 64, n: 96, k: 256, warps_m: 4, warps_n: 1, stages: 5, store_buffers: 1, band: 4}
  - dtype: fp8_block
    tile: {loop: wgmma, m: 64, n: 128, k: 256, warps_m: 4, warps_n: 1, stages: 4, store_buffers: 2}
  - tile: {loop: wgmma, m: 128, n: 48, k: 256, warps_m: 8, warps_n: 1, stages: 4, band: 4}
  - tile: {loop: wgmma, m: 128, n: 64, k: 256, warps_m: 8, warps_n: 1, stages: 4, store_buffers: 1, band: 4}
  - tile: {loop: wgmma, m: 128, n: 96, k: 128, warps_m: 8, warps_n: 1, stages: 7, cluster_m: 2, store_buffers: 1, band: 4}
  - dtype: [int8, fp8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 8, warps_n: 1, stages: 6, store_buffers: 1}
  - dtype: fp8_block
    tile: {loop: wgmma, m: 128, n: 128, k: 256, warps_m: 8, warps_n: 1, stages: 3, store_buffers: 1}
  - tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 8, warps_n: 1, stages: 6, cluster_m: 2, store_buffers: 1, band: 4}
  - dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 4, warps_n: 1, stages: 6, teams: 2, cluster_m: 2, store_buffers: 1, band: 4}
  - tile: {loop: wgmma, m: 128, n: 160, k: 128, warps_m: 8, warps_n: 1, stages: 5, store_buffers: 3}
  - dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 128, n: 160, k: 128, warps_m: 8, warps_n: 1, stages: 5, cluster_m: 2, store_buffers: 3}
  - tile: {loop: wgmma, m: 128, n: 192, k: 128, warps_m: 8, warps_n: 1, stages: 4, store_buffers: 2}
  - dtype: fp8_block
    tile: {loop: wgmma, m: 128, n: 192, k: 128, warps_m: 8, warps_n: 1, stages: 4, cluster_m: 2, store_buffers: 2}
  - dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 224, k: 128, warps_m: 8, warps_n: 1, stages: 4, store_buffers: 4}
  - dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 8, warps_n: 1, stages: 4, store_buffers: 1}
  - dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 8, warps_n: 1, stages: 4, cluster_m: 2, store_buffers: 2}
  - dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 256, n: 128, k: 128, warps_m: 8, warps_n: 1, stages: 4, cluster_n: 2, store_buffers: 1}
# Where `bimetal tune --min-gain 5` beats the cost model on an H100, on Llama 8B's weights, fused or not.
rows:
  # tuned fp8_block 512x1024x4096 on 132 processors: 7.55 us, untuned 7.98
  - {dtype: fp8_block, m: [257, 512], n: 1024, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 64, n: 96, k: 256, warps_m: 4, warps_n: 1, stages: 5, store_buffers: 1, band: 4}}
