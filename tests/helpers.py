"""Made-up predictions, and short ways to look into results."""

import numpy as np
import polars as pl
import pyarrow as pa
from polars.testing import assert_frame_equal

import calsweep

ALL_METRICS = "metrics=[accuracy,confidence,gap,nll,brier,ece,rmsce,mce]"


def overconfident(rows=500, classes=5, seed=0, temperature=2.0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    true = 2 * rng.standard_normal((rows, classes))
    return (true * temperature).astype(dtype), (true + rng.gumbel(size=true.shape)).argmax(axis=1)


def vectors(matrix):
    matrix = np.asarray(matrix)
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def as_table(columns):
    def column(values):
        return vectors(values) if isinstance(values, np.ndarray) and values.ndim == 2 else values

    return pa.table({name: column(values) for name, values in columns.items()})


def evaluate(*overrides, **columns):
    return calsweep.evaluate(data=as_table(columns), overrides=overrides)


def row(results, metric="ece", **where):
    """The one row of `metrics` for this metric: by default uncalibrated, and of the whole."""
    calibrator = "temperature" if metric == "temperature" else "none"
    where = {"metric": metric, "calibrator": calibrator, "slice": "all", **where}
    chosen = [pl.col(name).eq_missing(wanted) for name, wanted in where.items()]
    (found,) = results.metrics.filter(chosen).to_dicts()
    return found


def value(results, metric="ece", **where):
    return row(results, metric, **where)["value"]


def width(results, metric="ece", **where):
    found = row(results, metric, **where)
    return found["ci_high"] - found["ci_low"]


def warnings_of(results):
    return "\n".join(text for some in results.jobs["warnings"] for text in some)


def assert_same(first, second, tolerance=1e-11):
    """The same estimates and intervals, wherever they came from."""
    for table in "metrics", "bins":
        frames = (getattr(each, table).drop("job", "source") for each in (first, second))
        assert_frame_equal(*frames, rel_tol=tolerance, abs_tol=tolerance)
