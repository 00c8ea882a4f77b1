"""From bytes to Arrow batches, and from result tables to folders."""
