"""Statistics that merge, the bootstrap, and the metrics that are computed from them."""
