"""The kernels' numerics in plain torch. They are for correctness, not for speed."""
