"""A run's jobs: planned from its paths and settings, and each attempted by itself."""
