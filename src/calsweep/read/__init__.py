"""The first stage: from Parquet or memory, through Arrow, to keys and batches of tensors."""
