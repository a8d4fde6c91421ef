# AITER's prebuilt int8 GEMMs, which gemm_a8w8_asm launches. docs/aiter.md explains the fields.
# The first object that is present and can do a call gets it. One file name has had two ABIs, so the hash decides.
version: 1
objects:
  - &m128
    file: gemm_a8w8_m128_noSplitK.co
    sha256: 9aae77e3e613a728df6683c6290112b17610b55c52fa57e1db9d66693b677ae2
    arch: gfx942
    symbol: gemm_kernel_func
    threads: 256
    arguments: [c, a, b, a_scale, b_scale, bias, m, n, k, lda, ldb, ldc, ks]
    slot_bytes: 16
    tile: [128, 128, 128]
    weight_layout: [32, 16]
    ks: log2
    slices: [1, 1]
    least_slice_k: 256 # with 128 it prefetches past the ends of A and B
    reads_whole_tile_scales: true
    max_row_bytes: 0x7fffff # it multiplies strides in 24 bits
    max_tensor_bytes: 0x7fffffff

  - <<: *m128
    file: gemm_a8w8_m128_splitK.co
    sha256: 8b8a3d3b1200aed691b300051fe1b4e6745524384b3054f24749c9b208632d64
    slices: [2, 32]
    zeroing_store: 0x1344

  - &i8gemm
    <<: *m128
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_128x128.co
    sha256: a61346cf642cfb3d8fad88056f4ac5df87a10205a2caba15f648fa88dc9b741b
    symbol: _ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_128x128E
    ks: count
    slices: [1, 32]
    least_slice_k: 128
    reads_whole_tile_scales: false
    zeroing_store: 0x149c

  - <<: *i8gemm
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_192x128.co
    sha256: 6d9b8921e2462eb8d0cb298412e68a0af9a04f2e966e57338409174dfbc2e038
    symbol: _ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_192x128E
    tile: [192, 128, 128]
    zeroing_store: 0x1498
