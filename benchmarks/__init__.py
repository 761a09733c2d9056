"""Timings against other tools. `python -m benchmarks DATA` runs them all."""
