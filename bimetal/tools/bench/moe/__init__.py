"""The benchmark of a whole MoE layer."""
