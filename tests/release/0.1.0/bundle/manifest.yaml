version: 1
objects:
- arch: gfx1100
  kernel: count_segments
  macros: ''
  source: 17aa12c9afeb015d21e03ed880b0b52fe36bcfc31d2e5ec85576ba6c82021588
  sha256: e26c349263b67b3cd8157a36b697f02ef21e47fe88db130c5e59ca64a457b666
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: merge_rows
  macros: UNIT_BYTES=16
  source: 4d049ea5854c78d156b829d1728d05e47dc80a5e645fa6719313a6dbe524157f
  sha256: a7b5bdaff344dbc565169c01d23494029037d168c635be0734bf44b7d4b626b0
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: merge_rows
  macros: UNIT_BYTES=2
  source: f72534d59f62ebd81f640479b4e1b79f36db45ff854e04674282234ef82bc2ab
  sha256: 33a28e54c3fefd765309c993eb96d8bbf39b9e963907c1d5a9f342c56888b098
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: merge_rows
  macros: UNIT_BYTES=4
  source: 700566e1fe19d8adcaef6845101fb3607cad244af3003f64dbe0dbbaed60008f
  sha256: 896a11d35fb487a1d0e7a186015dc9faa1ba3d3e39141a249c377999c814a794
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kBfloat16 ONLY_TYPE=kFloat32 ONLY_GROUPS=0 WIDTH=1
  source: d859a9f8346804eaf379519ff413f863a43c771842b83d3b6ced34bf4ac39f68
  sha256: 31140b9ee88af762a9d9fe0b98327292b043af6dce2fb0d6f3318b27fc803e20
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kBfloat16 ONLY_TYPE=kFloat32 ONLY_GROUPS=0 WIDTH=8
  source: 1feb44cf618ac90260bdda5343980e5be0b2e1d889291138a864f70d6c5feff7
  sha256: 1412c15e929b385877cef97f3ef30ab34c53a7ba43775daed21b05fa3812527e
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kBfloat16 ONLY_TYPE=kInt8 ONLY_GROUPS=0 WIDTH=8
  source: b48e4a7b58b8dc0c2d738e57cce3a2d3b517f37feb4ee2761ea60abc26754e0e
  sha256: 801da5e44c30ded9b30d988ea76438173852a480fc5fb27db6f71b8a996d8816
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kBfloat16 ONLY_TYPE=kInt8 ONLY_GROUPS=1 WIDTH=8
  source: 130be3e00a6218dec456f1f61da417464d834315022f97f4ac78980846aa8fa0
  sha256: 62c4499025a03df70b705e2cb84e40386262a3c2f263c5f11f3f80f6bbedc6e9
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat16 ONLY_TYPE=kFloat32 ONLY_GROUPS=0 WIDTH=1
  source: 0526fa8e15c771d4bf9cf47a930a863e9b5c3075c2553b43c8e6da829a658290
  sha256: 09e01c2fd9cb28c042c901c265d89b0501b3d64304843c3b559c6a418658c6aa
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat16 ONLY_TYPE=kFloat32 ONLY_GROUPS=0 WIDTH=8
  source: a43108bc3fdecb44bc152100d57635994fab89097f1f02f96dcb6bfb5c1c8496
  sha256: 5a88d9f1da70598724667394bf1c154e0617078655726eb3fae36209c3b00340
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat16 ONLY_TYPE=kInt8 ONLY_GROUPS=0 WIDTH=8
  source: d96523f5aa11c17ad311bd7cf3b7b7e39638a67831317b315096a785fbd0e0ad
  sha256: ae9667fdf6ef0d5f0d17136d9eb1afda4b23dfc3390ec47e4217b93fe1aa6c0c
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat16 ONLY_TYPE=kInt8 ONLY_GROUPS=1 WIDTH=8
  source: 24d8c2327af65af738ca65c4bb353c5e2d2a9a97fcaeb45ba0ebe8fa2690e39d
  sha256: ea339b93b1173a41f507be7009428664e2ac9388d4de9eb2b7efd20c9be71e3c
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat32 ONLY_TYPE=kFloat32 ONLY_GROUPS=0 WIDTH=1
  source: 468f2cba1799803297a4a6dc04831da8741eda3c07a632a35734cfdfcdb0c4f3
  sha256: 2f97de9c3e2f4f0556edbb9938d44d7c74f3d4fe51f25d59c51353587e0916df
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat32 ONLY_TYPE=kFloat32 ONLY_GROUPS=0 WIDTH=8
  source: 13d8f4e28fe5e01a1131eff7f3842109da5af427a47388f43502709c2bd0ab3d
  sha256: 905acce76f1c5bf93cac92208cd11d86d934a2b93afe795c62ac339d55a05cc1
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat32 ONLY_TYPE=kInt8 ONLY_GROUPS=0 WIDTH=8
  source: 6431429896c954c477a0cdb9940dde1e27849f87aa92eefbdcebb7e5c02bffbc
  sha256: 1fa23d3ab2da5b54a13be6fd3f11632d2651d7eefe3b1b7a43644bde238838c1
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: quantize
  macros: INPUT_TYPE=kFloat32 ONLY_TYPE=kInt8 ONLY_GROUPS=1 WIDTH=8
  source: 05c9b8061c6919c936d40a19f4c77ebf2c5009c4f73ea8d4d401cadce9b967ae
  sha256: 5049504596e34dfad95f1eb666a2357cb89259658e473df4f19f42992ef42707
  compiler: Debian clang version 22.1.8 (1~deb12u1)
- arch: gfx1100
  kernel: rng_state
  macros: ''
  source: f2698d9d55c48f0b71d71ec7d1607a5a16948eee8dc502e8c1e07690c8ca22c4
  sha256: 26462f38624b85d7417e5bc8a8438dbecf1370d14eb471596b5e6e8ef5aaaa5e
  compiler: Debian clang version 22.1.8 (1~deb12u1)
