"""Made-up batches for an Accumulator or a Writer."""

import itertools

import numpy as np
import polars as pl
import torch
from polars.testing import assert_frame_equal

import calsweep
from helpers import overconfident, warnings_of

NO_FIT = "calibrators=none"


def predictions(rows=600, classes=5, shape=None, seed=0, **options):
    logits, labels = map(torch.from_numpy, overconfident(rows, classes, seed, **options))
    return (logits.view(*shape, classes), labels.view(shape)) if shape else (logits, labels)


def batches(cuts=(1, 50, 51, 130, 200, 340, 350, 470), data=None, **arrays):
    """The keyword arguments of each call."""
    rows = len(next(iter((arrays or data).values())))
    for start, stop in itertools.pairwise([0, *(cut for cut in cuts if cut < rows), rows]):
        batch = {name: values[start:stop] for name, values in arrays.items()}
        yield batch | {"data": {name: values[start:stop] for name, values in (data or {}).items()}}


def fed(overrides=(), *, sketch=True, **arguments):
    meter = calsweep.Accumulator(overrides, sketch=sketch)
    for batch in batches(**arguments):
        meter.update(**batch)
    return meter


def keys(rows=600):
    """Later batches bring models and slices that sort before the earlier ones."""
    rng, at = np.random.default_rng(0), np.arange(rows) * 600 // rows
    return {
        "w": rng.lognormal(size=rows) * (at % 17 > 0),
        "unit": rng.integers(150, size=rows),
        "model": np.where(at < 220, "z", rng.choice(["a", "z"], rows)).tolist(),
        "topic": [None if n % 7 == 0 else f"t{5 - n // 120}" for n in at],
        "turn": torch.from_numpy(at % 3),
    }


def assert_same_account(first, second):
    columns = "^rows_.*$", "classes", "input_kind", "target", "config"
    assert_frame_equal(first.jobs.select(columns), second.jobs.select(columns))
    assert warnings_of(first) == warnings_of(second)


def assert_near(found, expected):
    """What sketches promise."""
    assert_frame_equal(
        *(r.metrics.select("calibrator", "slice", "metric", "n") for r in (found, expected))
    )
    assert found.metrics["value"].is_null().equals(expected.metrics["value"].is_null())
    errors = found.metrics.with_columns((pl.col("value") - expected.metrics["value"]).abs())
    for metric, error in (
        errors.fill_nan(0).fill_null(0).group_by("metric").agg(pl.max("value")).rows()
    ):
        assert error < (1e-3 if metric == "temperature" else 1e-4), metric
