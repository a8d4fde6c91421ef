# mma.sync tiles, for every NVIDIA GPU. They fit in 99 KiB, the least shared memory that any has.
version: 1
arch: sm_*
rates: {multiply_adds: 3000000, load_bytes: 80000, memory_bytes: 1500000}
# Fitted to benchmarks/timings/h200_mma.jsonl.xz. mma.yaml says what each means.
costs:
  mma: {launch_us: 2.26, step_us: 0.084, load_latency_us: 0.254, power_slowdown: 0.0346, cached_token_speedup: 1.01,
        token_traffic: 2.42, rows_traffic: 0.972, split_rows_traffic: 1.01, output_bytes: 8.48, epilogue_sharing: 0.387,
        exchange_us: 1.85, exchange_bytes: 9.59, load_overlap: 12.5, memory_overlap: 2.47}
candidates:
  - tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 4}
  - tile: {loop: mma, m: 32, n: 32, k: 256, warps_m: 2, warps_n: 2, stages: 6}
  - tile: {loop: mma, m: 32, n: 64, k: 128, warps_m: 1, warps_n: 4, stages: 4}
  - tile: {loop: mma, m: 64, n: 32, k: 256, warps_m: 2, warps_n: 2, stages: 4}
  - tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 3}
  - dtype: [int8, fp8_fast]
    tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 6}
  - dtype: [int8, fp8_fast]
    tile: {loop: mma, m: 64, n: 128, k: 128, warps_m: 1, warps_n: 4, stages: 4}
  - dtype: [fp8, fp8_fast, fp8_block]
    tile: {loop: mma, m: 64, n: 128, k: 128, warps_m: 2, warps_n: 4, stages: 3}
  - dtype: [fp8, fp8_block]
    tile: {loop: mma, m: 128, n: 128, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - dtype: [int8, fp8_fast]
    tile: {loop: mma, m: 128, n: 256, k: 64, warps_m: 2, warps_n: 4, stages: 4}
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
