"""AMD GPUs: the runtime, the compilers, and code objects, AITER's among them."""
