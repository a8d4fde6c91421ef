"""fuse_: finds what a model's modules compute around their 8-bit layers, and runs that in fewer launches."""
