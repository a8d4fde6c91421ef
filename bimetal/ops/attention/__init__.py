"""Helpers for fused attention."""
