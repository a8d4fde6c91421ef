"""The GEMM, and the ops that are made of it."""
