# Nothing here has been timed. The rates are the data sheet's for a Radeon RX 7900 XTX, at 2.5 GHz,
# but for load_bytes, an estimate of 32 bytes a clock from L2 to each workgroup processor.
version: 1
arch: [gfx1100, gfx1101, gfx1102, gfx1150, gfx1151]
rates: {multiply_adds: 1280000, load_bytes: 80000, memory_bytes: 960000}
candidates:
  - tile: {loop: mma, m: 16, n: 128, k: 128, warps_m: 1, warps_n: 8, stages: 2, in_flight: 4}
  - tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 2}
  - tile: {loop: mma, m: 128, n: 64, k: 128, warps_m: 4, warps_n: 2, stages: 2}
  - dtype: [int8]
    tile: {loop: mma, m: 128, n: 128, k: 64, warps_m: 2, warps_n: 4, stages: 2}
  - dtype: [int8]
    tile: {loop: mma, m: 192, n: 128, k: 64, warps_m: 4, warps_n: 2, stages: 2}
  - schedule: grouped
    tile: {loop: mma, m: 16, n: 128, k: 128, warps_m: 1, warps_n: 8, stages: 2, in_flight: 4}
  - schedule: grouped
    tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 2}
  - schedule: grouped
    tile: {loop: mma, m: 128, n: 64, k: 128, warps_m: 4, warps_n: 2, stages: 2}
