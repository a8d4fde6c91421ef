"""From source to a loaded kernel, by way of a bundle, the disk cache or a compiler."""
