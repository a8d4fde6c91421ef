# wgmma tiles for the H100 and H200. nvidia.yaml adds the mma.sync ones.
# A group of SMs gets some 16 adjacent tiles and merges their equal loads. A band of 4 makes those a square.
version: 1
arch: sm_90a
rates: {multiply_adds: 8490000, load_bytes: 43900, memory_bytes: 3460000}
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
