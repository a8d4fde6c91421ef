"""AITER's a8w8 GEMM, on its own code objects where they can run."""
