"""The benchmark. Only limit.py needs a GPU, so the rest is tested without one."""
