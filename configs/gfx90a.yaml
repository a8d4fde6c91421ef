version: 1
arch: gfx90a
rates: {multiply_adds: 4000000, load_bytes: 60000, memory_bytes: 4000000}
candidates:
  - tile: {loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 1}
  - tile: {loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 2}
  - tile: {loop: mma, m: 128, n: 128, k: 128, warps_m: 2, warps_n: 4, stages: 1}
