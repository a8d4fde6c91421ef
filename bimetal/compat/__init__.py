"""Other libraries' calls, on our kernels: `bimetal.compat.vllm` and `bimetal.compat.aiter`."""
