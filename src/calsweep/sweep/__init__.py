"""A run's jobs: one for each source and point of the multirun, here or on a cluster."""
