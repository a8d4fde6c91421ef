"""Measurement: the benchmark and the tuner. Only rig.py and limit.py need a GPU, so the rest is tested without one."""
