"""Timing tiles, and turning the timings into rows and into the cost model's constants."""
