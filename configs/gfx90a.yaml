# Nothing here has been timed. The rates are the data sheet's for one die of an MI250X, at 1.7 GHz,
# but for load_bytes, an estimate of 32 bytes a clock from L2 to each compute unit.
# 64 KiB of LDS holds one large stage, or one stage each of several small blocks.
version: 1
arch: gfx90a
rates: {multiply_adds: 870000, load_bytes: 54000, memory_bytes: 1600000}
candidates:
  - tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 1, in_flight: 4}
  - tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 1, in_flight: 4}
  - tile: {loop: mma, m: 128, n: 96, k: 128, warps_m: 2, warps_n: 2, stages: 1}
  - tile: {loop: mma, m: 192, n: 128, k: 128, warps_m: 4, warps_n: 2, stages: 1}
  - tile: {loop: mma, m: 192, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 1}
  - schedule: grouped
    tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 1, in_flight: 4}
  - schedule: grouped  # as much in flight, for a short K
    tile: {loop: mma, m: 16, n: 256, k: 128, warps_m: 1, warps_n: 4, stages: 1, in_flight: 2}
  - schedule: grouped
    tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 1, in_flight: 2}
  - schedule: grouped
    tile: {loop: mma, m: 128, n: 128, k: 128, warps_m: 4, warps_n: 2, stages: 1}
  - schedule: grouped
    tile: {loop: mma, m: 192, n: 256, k: 128, warps_m: 2, warps_n: 4, stages: 1}
