"""Benchmarks of speed and memory. Each module is a script."""
