"""How rows are grouped: into slices, into bins, and into the buckets that are resampled."""
