# AITER's prebuilt GEMMs, which its asm calls launch. docs/aiter.md explains the fields.
# One file name has had two ABIs, so the hash decides. Of two objects that suit a call equally, the first gets it.
version: 1
objects:
  # int8 in layout (32, 16), for the earlier gemm_a8w8_asm.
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

  # int8 on gfx942, from AITER at e4048607, as is all that follows.
  - &int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_16x128.co
    sha256: 93127e39fe9fb50389dd768191f05a09a7333ae18443a229741bb1c9e63a1de0
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_16x128E
    tile: [16, 128, 128]
    arch: gfx942
    threads: 256
    arguments: [c, a, b, a_scale, b_scale, bias, m, n, k, lda, ldb, ldc, ks]
    slot_bytes: 16
    weight_layout: [16, 16]
    slices: [1, 32]
    short_last_slice: true
    least_slice_k: 128
    reads_whole_tile_scales: false
    max_row_bytes: 0x7fffff
    max_tensor_bytes: 0x7fffffff
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_32x128.co
    sha256: a9de008b2e17bf2e006241a1aed23c8eaa7734c63e7aa8a366a836ef75522b90
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_32x128E
    tile: [32, 128, 128]
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_48x128.co
    sha256: 4aadc3fd9b78459376a75a242c3a9d3b8b46d50c7ced32894752b9221cc7735e
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_48x128E
    tile: [48, 128, 128]
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_64x128.co
    sha256: b5a5e92fc94d5b6a31b3f4f9b15c16424170db43d45703e83c61c4291851d24e
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_64x128E
    tile: [64, 128, 128]
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_80x128.co
    sha256: e15113ed39ab785665655e1cf7e4eeff963178f8a12ea25480adcaae23b68dab
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_80x128E
    tile: [80, 128, 128]
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_96x128.co
    sha256: e9c0e4d2e47c5bd84af8689ea289e63ddd5d20c79e6e49b94347a3296068dca9
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_96x128E
    tile: [96, 128, 128]
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_128x128.co
    sha256: 60cd2b153847433181f3f7c5c646a7711284cd213c577adae8887025f61557dd
    symbol: _ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_128x128E
    tile: [128, 128, 128]
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_160x128.co
    sha256: 0a9184aea07dc606afc315474b90eefeed132cb89ee40e13e2f14ae84e23a45d
    symbol: _ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_160x128E
    tile: [160, 128, 128]
  - <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_112x256.co
    sha256: f14d68d90a0bad3ebf3db8c0c03f705c90765196d49d5bb9c0ecee0d2c64324d
    symbol: _ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_112x256E
    tile: [112, 256, 128]
    arguments: [c, a, b, a_scale, b_scale, bias, m, n, k, lda, ldb, ldc, unused_u32, unused_u32, unused_u32, unused_u32]
    slices: [1, 1]

  # int8 on gfx950.
  - &int8_gfx950
    <<: *int8_gfx942
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_16x128.co
    sha256: 4e9b1bcec4fe767772dd758cd42ca590f81a2842fa88b399a6af3e7432284e53
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_16x128E
    tile: [16, 128, 128]
    arch: gfx950
  - <<: *int8_gfx950
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_32x128.co
    sha256: cc335ae6edf0c1a4658725a23b9b7aa42ecb4c3478b106a3d90ae194743cba76
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_32x128E
    tile: [32, 128, 128]
  - <<: *int8_gfx950
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_48x128.co
    sha256: f2e25965cebdd0c6e9c5267bb7df62bacbd5a1d2e097cdf4ed7f9bc13fef5363
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_48x128E
    tile: [48, 128, 128]
  - <<: *int8_gfx950
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_64x128.co
    sha256: 389b4fcb2b476e53bd6961cded09aa696755774748eae4d319904968ed70e9ba
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_64x128E
    tile: [64, 128, 128]
  - <<: *int8_gfx950
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_80x128.co
    sha256: 77c1a651715de6321409f82bd038c5207ce25c2198281aa29ff99efd5e55ebc7
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_80x128E
    tile: [80, 128, 128]
  - <<: *int8_gfx950
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_96x128.co
    sha256: 5203e5d880c260b59d6f059b551c9c88731677bc57835c424aed44da0c166f4a
    symbol: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_96x128E
    tile: [96, 128, 128]
  - <<: *int8_gfx950
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_128x128.co
    sha256: bd2780d925c3f4ca8e3d0ac3057b5e47e8a399364c6095a1144401985f99fc6c
    symbol: _ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_128x128E
    tile: [128, 128, 128]
  - <<: *int8_gfx950
    file: i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_160x128.co
    sha256: 7bc458ba72d764f200587ed5e05f32a9ee6f086b9c870b4ccee1bf11e330299a
    symbol: _ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_160x128E
    tile: [160, 128, 128]

  # Block FP8 on gfx942.
  - &block_gfx942
    <<: *int8_gfx942
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_32x128.co
    sha256: 3d1acfd1e5bf6f16816334d8aede37f93af0cbb3f0d6030dddb1deacf7e38d8f
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_32x128E
    tile: [32, 128, 128]
    arguments: [c, a, b, a_scale, b_scale, bias, m, n, k, lda, ldb, ldc, ks, scale_m, scale_n, scale_k]
    dtype: float8_e4m3fnuz
    a_scale_order: km
    b_scale_order: nk
  - <<: *block_gfx942
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_48x128.co
    sha256: f9a85f3cca7df1d2fea8b73f717a71674595b650bb4d9bafbb45b1298f62d841
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_48x128E
    tile: [48, 128, 128]
  - <<: *block_gfx942
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_64x128.co
    sha256: b3b0814cdfc6be1cc838ba7e9065aa763dc2dcd72eb0c26afda31efab2884736
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_64x128E
    tile: [64, 128, 128]
  - <<: *block_gfx942
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_80x128.co
    sha256: 9f79c4151eab0d216595010507d671945ef8c1abc5e8271f026d21b155a1c5f1
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_80x128E
    tile: [80, 128, 128]
  - <<: *block_gfx942
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_96x128.co
    sha256: 6cda76fcdafd257f73d9cb9cbcf22b4730077b8d41c5bc9c6b28942799c9e5af
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_96x128E
    tile: [96, 128, 128]
  - <<: *block_gfx942
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_128x128.co
    sha256: de905e406509c62f78d0760a36e762f7de89ded5d39fd3f98062eb58a8078b99
    symbol: _ZN5aiter43fp8gemm_bf16_blockscale_BpreShuffle_128x128E
    tile: [128, 128, 128]

  # Block FP8 on gfx950.
  - &block_gfx950
    <<: *block_gfx942
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_32x128.co
    sha256: 95cbcfb63f64532d3e26283bc1de015d757e71554e303fae058792d8c968fdeb
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_32x128E
    tile: [32, 128, 128]
    arch: gfx950
    dtype: float8_e4m3fn
  - <<: *block_gfx950
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_48x128.co
    sha256: 7a1aeb9e835f2c3064d86acc91ee5c852f3c1ad61327cdbedb1d5c8e8ecaf560
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_48x128E
    tile: [48, 128, 128]
  - <<: *block_gfx950
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_64x128.co
    sha256: 43949041097a123183420fff376eef4d31886ba2d0a01731e040b673f7b0b53e
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_64x128E
    tile: [64, 128, 128]
  - <<: *block_gfx950
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_80x128.co
    sha256: c01416b46a2b355a6cf34de22a2c9dd27674b40102b80c08b07e59af80d7c408
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_80x128E
    tile: [80, 128, 128]
  - <<: *block_gfx950
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_96x128.co
    sha256: d6457e3bce94cda1b654a4255c994d393fd0bd4bd8186d3b011461f03c5dd5f7
    symbol: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_96x128E
    tile: [96, 128, 128]
  - <<: *block_gfx950
    file: fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_128x128.co
    sha256: 725a2208b89fe3b75c7dcc7568655b342554bc2e93079713e2a400bdd035f65f
    symbol: _ZN5aiter43fp8gemm_bf16_blockscale_BpreShuffle_128x128E
    tile: [128, 128, 128]

  # Block FP8 into float16, for flatmm_a8w8_blockscale_asm.
  - <<: *block_gfx942
    file: flatmm_uk_gfx9_f16f8_128x256x128_1x4x1_16x16x32.co
    sha256: 380bfbd6b41293ef5defe07bff2024c518c1789dd3de01b7d00f576127ce518a
    symbol: flatmm_uk_gfx9_f16f8_128x256x128_1x4x1_16x16x32
    tile: [128, 256, 128]
    arguments: [a, b, unused_pointer, a_scale, b_scale, unused_pointer, c, unused_pointer, unused_pointer,
      unused_pointer, unused_pointer, k, n, m, unused_u32, unused_u32, unused_u32]
    slot_bytes: 4
    out_dtype: float16
    b_scale_order: kn
    slices: [1, 1]
    reads_whole_tile_scales: true
    reads_past_a: 128 # it prefetches one step too many
