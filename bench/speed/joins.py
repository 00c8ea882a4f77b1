"""What a file of labels adds to a job's time, and what a mapped .npy adds to its memory.

python -m speed.joins [--rows 10000000] [--megabytes 2000]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

from common.files import logits_and_labels, write_logits
from common.report import Aims, hardware, in_new_process, markdown, medians, read_sizes, with_peak
from speed.headline import run

GROUP_ROWS = 250_000


def _times(folder: Path, one: pl.DataFrame, labels: pl.DataFrame) -> dict[str, float]:
    """Time the job on one file and on two, once their results agree, and polars' join."""
    own = one.drop(labels.columns[-1])
    for name, frame in {"one": one, "own": own, "labels": labels}.items():
        path = folder / f"{name}.parquet"
        frame.write_parquet(path, compression="uncompressed", row_group_size=GROUP_ROWS)
    setting = f"data.labels_path={folder / 'labels.parquet'}"
    jobs = {
        "one file": partial(run, folder / "one.parquet", folder / "out_one"),
        "two files": partial(run, folder / "own.parquet", folder / "out_two", setting),
    }
    assert_frame_equal(*(job().metrics.drop("job", "source") for job in jobs.values()))
    if "id" not in labels.columns:
        return medians(jobs, 9)
    ids = own.select("id")
    return medians(
        jobs | {"polars": lambda: ids.join(labels, "id", "left", maintain_order="left")}, 5
    )


def _rows(folder: Path, rows: int, classes: int) -> pl.DataFrame:
    return pl.read_parquet(write_logits(folder / "all.parquet", rows, classes, GROUP_ROWS))


def by_position(folder: Path, rows: int, aims: Aims) -> None:
    table = []
    for name, classes, truth in ("10 logits", 10, "label"), ("a confidence", 1, "correct"):
        one = _rows(folder, rows, classes)
        seconds = _times(folder, one, one.select(truth))
        ratio = seconds["two files"] / seconds["one file"]
        table.append({"a row has": name, **seconds, "ratio": ratio})
        aims.at_most(f"by position, with {name}: the job over that on one file", ratio, 1.2)
    print(markdown(pl.DataFrame(table), 2))


def by_id(folder: Path, rows: int, aims: Aims) -> None:
    rng, table, without_ids = np.random.default_rng(0), [], _rows(folder, rows, 10)
    kinds = {
        "0, 1, 2, …": lambda: pl.int_range(rows, eager=True),
        "random int64": lambda: pl.Series(rng.integers(2**63, size=rows)),
        "text": lambda: "question-" + pl.int_range(rows, eager=True).cast(pl.String),
    }
    for name, ids in kinds.items():
        one = without_ids.with_columns(id=ids())
        seconds = _times(folder, one, one.select("id", "label")[rng.permutation(rows)])
        ratio = (seconds["two files"] - seconds["one file"]) / seconds["polars"]
        table.append({"ids": name, **seconds, "added, over polars": ratio})
        aims.at_most(f"by id, {name}: the added time over polars' join", ratio, 1)
    print(markdown(pl.DataFrame(table), 2))


def _write_arrays(folder: Path, rows: int, classes: int) -> None:
    folder.mkdir(exist_ok=True)
    logits = np.lib.format.open_memmap(folder / "logits.npy", "w+", np.float32, (rows, classes))
    labels, rng = np.empty(rows, np.int64), np.random.default_rng(0)
    for start in range(0, rows, step := 10_000_000 // classes):
        some = slice(start, min(start + step, rows))
        logits[some], labels[some] = logits_and_labels(some.stop - start, classes, rng)
    logits.flush()
    np.save(folder / "labels.npy", labels)


def _added(folder: Path) -> tuple[float, float]:
    """Give the seconds and added megabytes of the job, after a small one has loaded the code."""

    def job(place: Path) -> None:
        run(place / "logits.npy", place / "out", f"data.labels_path={place / 'labels.npy'}")

    job(folder / "small")
    return with_peak(partial(job, folder))[1:]


def _loaded(folder: Path) -> tuple[float, float]:
    return with_peak(partial(np.load, folder / "logits.npy"))[1:]


def mapped(folder: Path, megabytes: int, aims: Aims) -> None:
    table = []
    for classes in 1000, 10:
        rows = megabytes * 10**6 // (4 * classes)
        _write_arrays(folder / "small", 200, classes)
        _write_arrays(folder, rows, classes)
        seconds, added = in_new_process(_added, folder)
        _, loaded = in_new_process(_loaded, folder)
        row = {"logits": f"{rows:,} × {classes:,}", "seconds": seconds, "MB added": round(added)}
        table.append(row | {"by numpy.load": round(loaded), "ratio": added / loaded})
        aims.at_most(f"MB that {row['logits']} logits in an .npy add", added, 200)
    print(markdown(pl.DataFrame(table), 2))


def main() -> int:
    sizes, aims = read_sizes(__doc__, rows=10_000_000, megabytes=2000), Aims()
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        by_position(Path(name), sizes.rows, aims)
        by_id(Path(name), sizes.rows, aims)
        mapped(Path(name), sizes.megabytes, aims)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
