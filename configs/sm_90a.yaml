# wgmma tiles for the H100 and H200. nvidia.yaml adds the mma.sync ones.
version: 1
arch: sm_90a
rates: {multiply_adds: 8440000, load_bytes: 90000, memory_bytes: 3500000}
candidates:
  - tile: {loop: wgmma, m: 16, n: 32, k: 256, warps_m: 4, warps_n: 1, stages: 8}
  - tile: {loop: wgmma, m: 16, n: 48, k: 256, warps_m: 4, warps_n: 1, stages: 6}
  - tile: {loop: wgmma, m: 16, n: 48, k: 512, warps_m: 4, warps_n: 1, stages: 6}
  - dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 16, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 5}
  - dtype: [fp8, fp8_block]
    tile: {loop: wgmma, m: 16, n: 64, k: 512, warps_m: 4, warps_n: 1, stages: 5}
  - tile: {loop: wgmma, m: 64, n: 32, k: 256, warps_m: 4, warps_n: 1, stages: 8}
  - tile: {loop: wgmma, m: 64, n: 48, k: 256, warps_m: 4, warps_n: 1, stages: 7}
  - tile: {loop: wgmma, m: 64, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 6, store_buffers: 1}
  - tile: {loop: wgmma, m: 64, n: 96, k: 256, warps_m: 4, warps_n: 1, stages: 5, store_buffers: 1}
  - dtype: fp8_block
    tile: {loop: wgmma, m: 64, n: 128, k: 256, warps_m: 4, warps_n: 1, stages: 4, store_buffers: 2}
  - tile: {loop: wgmma, m: 128, n: 48, k: 256, warps_m: 8, warps_n: 1, stages: 4}
  - tile: {loop: wgmma, m: 128, n: 64, k: 256, warps_m: 8, warps_n: 1, stages: 4, store_buffers: 1}
  - tile: {loop: wgmma, m: 128, n: 96, k: 128, warps_m: 8, warps_n: 1, stages: 7, cluster_m: 2, store_buffers: 1}
  - dtype: [int8, fp8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 8, warps_n: 1, stages: 6, store_buffers: 1}
  - dtype: fp8_block
    tile: {loop: wgmma, m: 128, n: 128, k: 256, warps_m: 8, warps_n: 1, stages: 3, store_buffers: 1}
  - tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 8, warps_n: 1, stages: 6, cluster_m: 2, store_buffers: 1}
  - dtype: [int8, fp8_fast]
    tile: {loop: wgmma, m: 128, n: 128, k: 128, warps_m: 4, warps_n: 1, stages: 6, teams: 2, cluster_m: 2, store_buffers: 1}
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
  # tuned int8 128x4096x4096 on 132 processors: 8.24 us, untuned 8.78
  - {dtype: int8, m: [65, 128], n: 4096, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 64, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 6, store_buffers: 1}}
  # tuned fp8 512x1024x4096 on 132 processors: 7.26 us, untuned 7.65
  - {dtype: fp8, m: [257, 512], n: 1024, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 128, n: 64, k: 256, warps_m: 8, warps_n: 1, stages: 4, store_buffers: 1}}
  # tuned fp8_fast 128x4096x4096 on 132 processors: 8.23 us, untuned 8.83
  - {dtype: fp8_fast, m: [65, 128], n: 4096, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 64, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 6, store_buffers: 1}}
  # tuned fp8_block 1x1024x4096 on 132 processors: 3.52 us, untuned 4.00
  - {dtype: fp8_block, m: [1, 1], n: 1024, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 16, n: 32, k: 256, warps_m: 4, warps_n: 1, stages: 8, split_k: 5}}
  # tuned fp8_block 128x1024x4096 on 132 processors: 4.75 us, untuned 5.27
  - {dtype: fp8_block, m: [65, 128], n: 1024, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 64, n: 64, k: 256, warps_m: 4, warps_n: 1, stages: 6, store_buffers: 1, split_k: 2}}
  # tuned fp8_block 2048x1024x4096 on 132 processors: 15.12 us, untuned 16.08
  - {dtype: fp8_block, m: [1025, 2048], n: 1024, k: 4096, batch: 1, processors: 132,
     tile: {loop: wgmma, m: 128, n: 128, k: 256, warps_m: 8, warps_n: 1, stages: 3, store_buffers: 1}}
