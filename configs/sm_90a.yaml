# wgmma tiles for the H100 and H200. nvidia.yaml adds the mma.sync ones.
# A group of SMs gets some 16 adjacent tiles and merges their equal loads. A band of 4 makes those a square.
version: 1
arch: sm_90a
rates: {multiply_adds: 8490000, load_bytes: 43900, memory_bytes: 3460000}
# From `bimetal fit benchmarks/timings/h100.jsonl.xz`.
costs:
  wgmma:
    launch_us: 2.26
    drain_steps: 3.23            # of K, left when the last load arrives
    power_slowdown: 0.332        # share of the matrix units' time, on a full chip
    weight_scale_us: 0.018       # each block scale that a warp applies to 16 rows
    load_latency_us: 1.77        # which a block's stages must cover
    token_sharers: 4.27          # other blocks that a read of tokens serves, in a band of one row
    weight_sharers: 0.256        # other blocks that a read of weights serves, for each further row of a band
    chance_sharers: 5.63         # other clusters in a group of SMs, on a full chip
    straddling_slowdown: 0.286   # share of L2's time, for each halving of the rows' alignment below 128 bytes
    idle_slowdown: 0.335         # share of memory's time, on an empty chip
    paired_slowdown: 0.142       # share of the loads' time, where blocks pair up on SMs
    tile_scales_us: 1.03         # between tiles, with block scales
    output_bytes: 1.7            # loaded in the time that one result takes
    exchange_bytes: 9.53         # loaded in the time that exchanging one of split-K's sums takes
    slice_us: 0.0944             # each slice of a tile 64 wide
    last_slice_us: 0.842         # waiting for the last slice, on a full chip
    spare_sms_per_slice: 4.5     # which clusters leave over
    spare_sms_in_fours: 12       # which clusters of 4 or 8 leave over
    overlap: 9.34                # exponent of the soft maximum of times that overlap
  mma: {multiply_adds: 4400000, load_bytes: 80000, memory_bytes: 3460000}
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
  - dtype: gated_gemm_quantize
    tile: {loop: wgmma, m: 64, n: 256, k: 128, warps_m: 4, warps_n: 2, stages: 5, store_buffers: 1, band: 4}
  - dtype: gated_gemm_quantize
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 4, warps_n: 2, stages: 4, store_buffers: 1}
  - dtype: gated_gemm_quantize
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 4, warps_n: 2, stages: 4, cluster_m: 2, store_buffers: 1}
  - schedule: grouped
    dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 16, n: 128, k: 256, warps_m: 4, warps_n: 2, stages: 5}
  # With longer steps, promotion would take all of an SM's registers, and the next kernel could not start beside it.
  - schedule: grouped
    dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 16, n: 128, k: 128, warps_m: 4, warps_n: 2, stages: 10}
  - schedule: grouped
    dtype: fp8_block
    tile: {loop: wgmma, m: 16, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 5}
  - schedule: grouped
    tile: {loop: wgmma, m: 64, n: 128, k: 256, warps_m: 4, warps_n: 2, stages: 4, store_buffers: 1}
  - schedule: grouped
    dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 4, warps_n: 1, stages: 6, teams: 2, store_buffers: 1}
  - schedule: grouped
    dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 8, warps_n: 1, stages: 6, cluster_m: 2, store_buffers: 1, band: 4}
  - schedule: grouped
    dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 8, warps_n: 1, stages: 6, store_buffers: 1}
  - schedule: grouped
    dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 4, warps_n: 2, stages: 4, store_buffers: 1}
  - schedule: grouped
    dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 8, warps_n: 1, stages: 4, cluster_m: 2, store_buffers: 1, band: 4}
  - schedule: grouped
    dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 8, warps_n: 1, stages: 4, store_buffers: 1}
  - schedule: grouped
    tile: {loop: wgmma, m: 192, n: 128, k: 128, warps_m: 4, warps_n: 2, stages: 4, store_buffers: 1}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: wgmma, m: 16, n: 256, k: 128, warps_m: 4, warps_n: 2, stages: 6}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: wgmma, m: 64, n: 256, k: 128, warps_m: 4, warps_n: 2, stages: 5, store_buffers: 1}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: wgmma, m: 128, n: 256, k: 128, warps_m: 4, warps_n: 2, stages: 4, store_buffers: 1}
# Where `bimetal tune --min-gain 5` beats the cost model on an H100, on Llama 8B's weights, fused or not.
rows:
  # tuned fp8_block 512x1024x4096 on 132 processors: 7.55 us, untuned 7.98
  - {dtype: fp8_block, m: [257, 512], n: 1024, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 64, n: 96, k: 256, warps_m: 4, warps_n: 1, stages: 5, store_buffers: 1, band: 4}}
