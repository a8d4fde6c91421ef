# mma.sync tiles, for every NVIDIA GPU. They fit in 99 KiB, the least shared memory that any has.
version: 1
arch: sm_*
rates: {multiply_adds: 3000000, load_bytes: 45000, memory_bytes: 1500000}
candidates:
  - tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 4}
  - tile: {loop: mma, m: 32, n: 64, k: 128, warps_m: 1, warps_n: 4, stages: 4}
  - tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 3}
  - dtype: [fp8, fp8_fast, fp8_block]
    tile: {loop: mma, m: 64, n: 128, k: 128, warps_m: 2, warps_n: 4, stages: 3}
  - tile: {loop: mma, m: 128, n: 128, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - dtype: [int8, fp8_fast]
    tile: {loop: mma, m: 128, n: 256, k: 64, warps_m: 2, warps_n: 4, stages: 3}
  - dtype: gated_gemm_quantize
    tile: {loop: mma, m: 32, n: 256, k: 128, warps_m: 1, warps_n: 8, stages: 2}
  - dtype: gated_gemm_quantize
    tile: {loop: mma, m: 64, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - schedule: grouped
    tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 4}
  - schedule: grouped
    tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 3}
  - schedule: grouped
    tile: {loop: mma, m: 128, n: 128, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: mma, m: 32, n: 256, k: 128, warps_m: 1, warps_n: 8, stages: 2}
