"""NVIDIA GPUs: the driver and NVRTC."""
