"""The logs of evaluation harnesses, as one Parquet file that runs with no further settings."""
