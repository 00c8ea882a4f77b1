"""Normal forecasts from a file, with intervals, beside uncertainty-toolbox's estimates in memory.

python -m speed.forecasts [--rows 10000000]

The peer computes the same metrics, on grids of the same levels.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import uncertainty_toolbox as toolbox

import calsweep
from common.report import Aims, hardware, in_new_process, markdown, medians, read_sizes, with_peak

MOST_GROWTH = 1.5
NORMAL = ["data.mean=mu", "data.std=sd", "device=cpu"]
JOBS = {"calsweep": ["calibrators=none"], "calsweep, with sigma cross-fitted": []}


def write(path: Path, rows: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    mean, std = rng.normal(0, 5, rows), rng.lognormal(0, 0.5, rows)
    columns = {"mu": mean, "sd": std, "label": rng.normal(mean, 1.2 * std)}
    pl.DataFrame(columns).write_parquet(path, row_group_size=1 << 20)
    return list(columns.values())


def job(path: Path, *settings: str) -> calsweep.Results:
    return calsweep.run(str(path), path.parent / "out", [*NORMAL, *settings, "resume=false"])


def by_the_peer(mean: np.ndarray, std: np.ndarray, label: np.ndarray) -> dict[str, float]:
    error = partial(toolbox.mean_absolute_calibration_error, mean, std, label)
    errors = np.abs(mean - label)  # its own function computes four more
    return {
        "crps": toolbox.crps_gaussian(mean, std, label),
        "nll": toolbox.nll_gaussian(mean, std, label),
        "mae": errors.mean(),
        "rmse": np.sqrt(np.mean(errors**2)),
        # Its grids also have 0 and 1, where there is no error.
        "quantile_error": error(num_bins=21, prop_type="quantile", vectorized=True) * 21 / 19,
        "coverage_error": error(num_bins=11, prop_type="interval", vectorized=True) * 11 / 9,
    }


def peak_of(path: Path, settings: list[str]) -> float:
    """Give the megabytes that a job adds to a warm process, with no cache of its rows."""
    calsweep.evaluate(data=pl.read_parquet(path, n_rows=1000), overrides=NORMAL)
    return with_peak(partial(job, path, *settings, "memory_gb=0"))[2]


def main() -> int:
    rows, aims = read_sizes(__doc__, rows=10_000_000).rows, Aims()
    print(f"On {hardware()}, {rows:,} rows:")
    with tempfile.TemporaryDirectory() as folder:
        path, peaks = Path(folder) / "forecasts.parquet", []
        for count in 3 * rows, rows:
            columns = write(path, count)
            peaks.append([in_new_process(peak_of, path, settings) for settings in JOBS.values()])
        theirs, _, their_peak = with_peak(partial(by_the_peer, *columns))
        ours = dict(job(path, "calibrators=none").metrics["metric", "value"].rows())
        contenders = {name: partial(job, path, *settings) for name, settings in JOBS.items()}
        seconds = medians(contenders | {"uncertainty-toolbox": partial(by_the_peer, *columns)}, 3)
    table = pl.DataFrame({"what": list(seconds), "seconds": seconds.values()}).with_columns(
        ratio=pl.col("seconds") / seconds["uncertainty-toolbox"],
        MB=pl.Series([*peaks[1], their_peak]),
        **{"MB at 3 times the rows": pl.Series([*peaks[0], None])},
    )
    print(markdown(table, 2))
    aims.at_most("the greatest difference", max(abs(ours[n] - theirs[n]) for n in theirs), 1e-6)
    for name, _, ratio, fewer, more in table.rows()[:-1]:
        aims.at_most(f"{name}, over the peer", ratio, 1)
        aims.at_most(f"{name}, memory at 3 times the rows", more / fewer, MOST_GROWTH)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
