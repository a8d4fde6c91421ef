# Nothing here has been timed. The rates are the data sheet's for a Radeon RX 9070 XT, at 2.97 GHz,
# but for load_bytes, an estimate of 32 bytes a clock from L2 to each workgroup processor.
version: 1
arch: [gfx1200, gfx1201]
rates: {multiply_adds: 6100000, load_bytes: 95000, memory_bytes: 640000}
candidates:
  - tile: {loop: mma, m: 16, n: 128, k: 128, warps_m: 1, warps_n: 8, stages: 2, in_flight: 4}
  - tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 2}
  - tile: {loop: mma, m: 128, n: 64, k: 128, warps_m: 4, warps_n: 2, stages: 2}
  - dtype: [int8, fp8, fp8_fast]
    tile: {loop: mma, m: 128, n: 128, k: 64, warps_m: 2, warps_n: 4, stages: 2}
  - dtype: [int8, fp8, fp8_fast]
    tile: {loop: mma, m: 192, n: 128, k: 64, warps_m: 4, warps_n: 2, stages: 2}
  - dtype: gated_gemm_quantize
    tile: {loop: mma, m: 16, n: 256, k: 128, warps_m: 1, warps_n: 8, stages: 1, in_flight: 2}
  - dtype: gated_gemm_quantize
    tile: {loop: mma, m: 48, n: 256, k: 128, warps_m: 1, warps_n: 8, stages: 1}
  - schedule: grouped
    tile: {loop: mma, m: 16, n: 128, k: 128, warps_m: 1, warps_n: 8, stages: 2, in_flight: 4}
  - schedule: grouped
    tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 2}
  - schedule: grouped
    tile: {loop: mma, m: 128, n: 64, k: 128, warps_m: 4, warps_n: 2, stages: 2}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: mma, m: 16, n: 256, k: 128, warps_m: 1, warps_n: 8, stages: 1, in_flight: 2}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: mma, m: 48, n: 256, k: 128, warps_m: 1, warps_n: 8, stages: 1}
