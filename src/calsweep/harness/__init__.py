"""Other evaluation harnesses: their logs as sources, and benchmarks for Inspect."""
