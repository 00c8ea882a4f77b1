"""What the benchmarks share: aims, tables, timing, simulated data and peers."""
