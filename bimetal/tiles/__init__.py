"""Tile configs: what one is, where they are stored, and which one a problem gets."""
