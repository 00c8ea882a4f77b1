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
    path: Path, rows: int, classes: int, group_rows: int, shuffled: bool = False, seed: int = 0
) -> Path:
    """Uncompressed float32. The fit rows come first, or are spread over the file if `shuffled`."""
    rng, writer = np.random.default_rng(seed), None
    for start in range(0, rows, group_rows):
        logits, labels = logits_and_labels(group_rows, classes, rng)
        place = rng.random(group_rows) if shuffled else np.arange(start, start + group_rows) / rows
        table = pa.table(
            {
                "logits": pa.FixedSizeListArray.from_arrays(logits.ravel(), classes),
                "label": labels,
                "split": np.where(place < FIT_SHARE, "val", "test"),
            }
        )
        writer = writer or pq.ParquetWriter(path, table.schema, compression="none")
        writer.write_table(table, row_group_size=group_rows)
    assert writer is not None
    writer.close()
    return path
