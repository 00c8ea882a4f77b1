"""Predictions as a loop makes them, batch by batch: measured, or written to Parquet."""
