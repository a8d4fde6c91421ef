"""A real model's layers in 8 bits."""
