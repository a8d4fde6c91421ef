# No tile here has been timed. The rates are the data sheet's for an MI355X, at 2.4 GHz,
# but for load_bytes, an estimate of 32 bytes a clock from L2 to each compute unit.
version: 1
arch: gfx950
rates: {multiply_adds: 9800000, load_bytes: 77000, memory_bytes: 8000000}
# Fitted to the timings of Composable Kernel's tiles at 64 tokens or fewer that AITER publishes in its tuned tables.
costs:
  mma: {launch_us: 2.1, load_latency_us: 0.42}
candidates:
  - tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 2, in_flight: 4}
  - tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 2, in_flight: 4}
  - tile: {loop: mma, m: 128, n: 128, k: 128, warps_m: 2, warps_n: 2, stages: 2}
  - tile: {loop: mma, m: 256, n: 128, k: 128, warps_m: 4, warps_n: 2, stages: 2}
  - dtype: [fp8_block, gated_gemm_quantize]
    tile: {loop: mma, m: 192, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - dtype: [int8, fp8, fp8_fast]
    tile: {loop: mma, m: 256, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - dtype: gated_gemm_quantize
    tile: {loop: mma, m: 16, n: 256, k: 128, warps_m: 1, warps_n: 4, stages: 2, in_flight: 2}
  - dtype: gated_gemm_quantize
    tile: {loop: mma, m: 128, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - schedule: grouped
    tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 2, in_flight: 4}
  - schedule: grouped  # as much in flight, for a short K
    tile: {loop: mma, m: 16, n: 256, k: 128, warps_m: 1, warps_n: 4, stages: 2, in_flight: 2}
  - schedule: grouped
    tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 2, in_flight: 2}
  - schedule: grouped
    tile: {loop: mma, m: 128, n: 128, k: 128, warps_m: 2, warps_n: 2, stages: 2}
  - schedule: grouped
    dtype: [fp8_block, gated_gemm_quantize]
    tile: {loop: mma, m: 192, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - schedule: grouped
    dtype: [int8, fp8, fp8_fast]
    tile: {loop: mma, m: 256, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 2}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: mma, m: 16, n: 256, k: 128, warps_m: 1, warps_n: 4, stages: 2, in_flight: 2}
  - schedule: grouped
    dtype: gated_gemm_quantize
    tile: {loop: mma, m: 128, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 2}
