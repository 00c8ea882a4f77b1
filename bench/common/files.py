"""Large files of simulated logits for the benchmarks."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FIT_SHARE, TEMPERATURE = 0.2, 1.6


def logits_and_labels(
    rows: int, classes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """An overconfident model, which dividing by TEMPERATURE calibrates."""
    true = 3 * rng.standard_normal((rows, classes), dtype=np.float32)
    luck = -np.log(rng.standard_exponential((rows, classes), dtype=np.float32) + 1e-30)
    return true * np.float32(TEMPERATURE), (true + luck).argmax(axis=1)


def write_logits(
    path: Path,
    rows: int,
    classes: int,
    group_rows: int,
    shuffled: bool = False,
    seed: int = 0,
    dtype: type = np.float32,
    compression: str = "none",
    groups: int = 0,
) -> Path:
    """Write a Parquet file of logits, labels and a split.

    The fit rows come first, or are spread over the file if `shuffled`. With one class, a row
    is a confidence and whether it was right. With `groups`, a column has that many values.
    """
    rng, writer = np.random.default_rng(seed), None
    for start in range(0, rows, group_rows):
        logits, labels = logits_and_labels(group_rows, classes, rng)
        place = rng.random(group_rows) if shuffled else np.arange(start, start + group_rows) / rows
        vectors = pa.FixedSizeListArray.from_arrays(logits.ravel().astype(dtype), classes)
        columns = {"logits": vectors, "label": labels}
        if classes == 1:
            chance = rng.uniform(0.5, 1, group_rows).astype(dtype)
            columns = {
                "confidence": chance,
                "correct": rng.random(group_rows) < chance**TEMPERATURE,
            }
        split = pa.array(["test", "val"]).take((place < FIT_SHARE).astype(np.int8))
        if groups:
            columns["group"] = rng.integers(groups, size=group_rows)
        table = pa.table(columns | {"split": split})
        writer = writer or pq.ParquetWriter(path, table.schema, compression=compression)
        writer.write_table(table, row_group_size=group_rows)
    assert writer is not None
    writer.close()
    return path
