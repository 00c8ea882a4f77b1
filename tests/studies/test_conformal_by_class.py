"""conformal.by_class: a threshold for each class."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

import calsweep
from helpers import assert_same, evaluate, value, warnings_of

ROWS = 12_000
RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(ROWS, 3)) + np.array([0, 0, -3])
LABELS = (LOGITS + RNG.gumbel(size=LOGITS.shape)).argmax(axis=1)
IS_FIT = np.arange(ROWS) < ROWS // 2
FRAME = pl.DataFrame({"logits": LOGITS, "label": LABELS, "split": np.where(IS_FIT, "val", "test")})
SETS = ["studies=conformal", "calibrators=none", "slices=label", "bootstrap.resamples=0"]
BY_CLASS = [*SETS, "conformal.by_class=true"]


@pytest.mark.parametrize("method", ["lac", "aps"])
@pytest.mark.parametrize("frame", [FRAME, FRAME.drop("split")])
def test_a_rare_class_is_covered_too(method, frame):
    pooled, own = (calsweep.evaluate(data=frame, overrides=one) for one in (SETS, BY_CLASS))
    assert value(pooled, f"{method}_coverage", slice="2") < 0.4
    for label in "012":
        assert value(own, f"{method}_coverage", slice=label) == pytest.approx(0.9, abs=0.05)


def test_its_sets_are_stored_and_applied(command):
    FRAME.write_parquet("e.parquet")
    results = calsweep.run("e.parquet", "fits", BY_CLASS)
    scores, expected = 1 - softmax(LOGITS, axis=1), []
    for label in range(3):
        own = np.sort(scores[IS_FIT & (label == LABELS), label])
        expected.append(own[int(np.ceil((len(own) + 1) * 0.9)) - 1])
    stored = json.loads(results.calibrators["parameters"][0])["thresholds"]["lac"]["0.1"]
    assert stored == pytest.approx(expected)
    assert command("apply", "fits", "e.parquet", "-o", "sets.parquet")[0] == 0
    sets = pl.read_parquet("sets.parquet")
    assert sets["lac_set_0.1"].to_list() == [
        np.flatnonzero(one).tolist() for one in scores <= np.add(expected, 2e-7)
    ]
    sizes = sets.filter(split="test")["aps_set_0.1"].list.len().mean()
    assert sizes == pytest.approx(value(results, "aps_set_size"))


def test_a_class_with_too_few_fit_rows_is_in_every_set():
    results = evaluate(*BY_CLASS, logits=LOGITS[:150], label=LABELS[:150])
    assert value(results, "lac_coverage", slice="2") == 1
    assert "sets hold the classes 2: a threshold needs 9 fit rows" in warnings_of(results)


def test_on_a_gpu(gpu):
    frame, settings = FRAME[::30], [*BY_CLASS, "binning.bins=4"]
    both = (
        calsweep.evaluate(data=frame, overrides=[*settings, f"device={one}"])
        for one in ("cuda", "cpu")
    )
    assert_same(*both, 1e-6)
