"""Means and binned metrics against the float64 reference, for every kind of input."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

import reference
from calsweep.stats import bootstrap
from helpers import BASIC_METRICS, assert_same, evaluate, overconfident, row, value

BOTH_SCHEMES = "binning.scheme=[width,mass]"


def check(results, expected, tolerance=1e-10, **where):
    for name, number in expected.items():
        assert value(results, name, **where) == pytest.approx(number, abs=tolerance), name


def stored_as(kind, logits):
    """Columns of one kind of input, the logits that they stand for, and Brier's scale."""
    difference = logits[:, 1] - logits[:, 0]
    return {
        "logits": ({"logits": logits}, logits, 1),
        "probs": ({"probs": softmax(logits, axis=1)}, logits, 1),
        "binary logits": ({"logits": difference}, logits[:, :2], 0.5),
        "binary probs": ({"probs": expit(difference)}, logits[:, :2], 0.5),
    }[kind]


@settings(max_examples=80)
@given(
    kind=st.sampled_from(["logits", "probs", "binary logits", "binary probs"]),
    rows=st.integers(1, 150),
    classes=st.sampled_from([2, 3, 60]),
    positive=st.booleans(),
    bins=st.integers(1, 25),
    scheme=st.sampled_from(["width", "mass"]),
    closed=st.sampled_from(["right", "left"]),
    weighted=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_any_input(kind, rows, classes, positive, bins, scheme, closed, weighted, seed):
    classes = 2 if positive or "binary" in kind else classes
    logits, labels = overconfident(rows, classes, seed, temperature=1.2, dtype=np.float64)
    weights = np.random.default_rng(seed).integers(1, 9, rows) / 4 if weighted else None
    columns, logits, brier_scale = stored_as(kind, logits)
    results = evaluate(
        BASIC_METRICS,
        f"binning={{bins:{bins},scheme:{scheme},closed:{closed}}}",
        f"data.target={'positive' if positive else 'top'}",
        f"data.weight={'w' if weighted else 'null'}",
        "calibrators=none",
        "temperatures=[0.8,2.5]",
        "bootstrap.resamples=200",
        label=labels,
        **columns,
        **({"w": weights} if weighted else {}),
    )
    for fixed in None, 0.8, 2.5:
        scored = reference.scores(logits, labels, 1 / (fixed or 1))
        scored["brier"] *= brier_scale
        if positive:
            scored |= {
                "confidence": softmax(logits / (fixed or 1), axis=1)[:, 1],
                "outcome": labels,
            }
        expected = reference.metrics(scored, bins, scheme, closed, weights)
        check(results, expected, 1e-8, calibrator="fixed" if fixed else "none", fixed_t=fixed)
    intervals = results.metrics
    assert (
        (intervals["ci_low"] <= intervals["value"]) & (intervals["value"] <= intervals["ci_high"])
    ).all(ignore_nulls=False)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_narrow_floats(dtype):
    logits, labels = overconfident(2000, 12, dtype=dtype)
    check(
        evaluate(BASIC_METRICS, logits=logits, label=labels),
        reference.metrics(reference.scores(logits, labels)),
        1e-6,
    )


@pytest.mark.parametrize("scheme", ["width", "mass"])
def test_stated_confidences_with_many_ties(scheme):
    rng = np.random.default_rng(0)
    confidence, correct = rng.integers(1, 20, 400) / 20, rng.random(400) < 0.6
    results = evaluate(
        BASIC_METRICS,
        "binning.bins=10",
        f"binning.scheme={scheme}",
        confidence=confidence,
        correct=correct,
    )
    nll = -np.log(np.where(correct, confidence, 1 - confidence))
    rows = {
        "confidence": confidence,
        "correct": correct,
        "nll": nll,
        "brier": (confidence - correct) ** 2,
    }
    check(results, reference.metrics(rows, 10, scheme))


def test_the_table_of_bins():
    logits, labels = overconfident(300, dtype=np.float64)
    scored = reference.scores(logits, labels)
    results = evaluate(
        "binning.bins=10", BOTH_SCHEMES, "calibrators=none", logits=logits, label=labels
    )
    for scheme in "width", "mass":
        numbers = reference.bin_numbers(scored["confidence"], 10, scheme)
        bins = results.bins.filter(scheme=scheme)
        assert bins["bin"].to_list() == list(range(10))
        assert [0, *bins["high"]] == [*bins["low"], 1]
        for each in bins.to_dicts():
            members = numbers == each["bin"]
            assert each["n"] == each["weight"] == members.sum()
            if not members.any():
                assert each["confidence"] is each["accuracy"] is each["ci_low"] is None
                continue
            assert each["confidence"] == pytest.approx(scored["confidence"][members].mean())
            assert each["accuracy"] == pytest.approx(scored["correct"][members].mean())
            assert each["low"] < each["confidence"] <= each["high"]
    assert results.bins.filter(scheme="width")["n"][0] == 0
    assert results.bins.filter(scheme="mass")["n"].to_list() == [30] * 10


@pytest.mark.parametrize("cell_draws", [1 << 22, 2048 * 12])
def test_binnings_that_share_a_tally_are_as_if_alone(cell_draws, monkeypatch):
    monkeypatch.setattr(bootstrap, "_CELL_DRAWS", cell_draws)
    logits, labels = overconfident(3000)
    together = evaluate(
        BASIC_METRICS, "binning.bins=[1,4,10,33]", BOTH_SCHEMES, logits=logits, label=labels
    )
    for bins, scheme in (1, "width"), (10, "width"), (4, "mass"), (33, "mass"):
        alone = evaluate(
            BASIC_METRICS,
            f"binning.bins={bins}",
            f"binning.scheme={scheme}",
            logits=logits,
            label=labels,
        )
        for name in "ece", "rmsce", "mce":
            assert row(together, name, bins=bins, scheme=scheme) == pytest.approx(row(alone, name))


def test_each_model_is_as_if_alone():
    models = {
        name: overconfident(200, seed=len(name), temperature=len(name))
        for name in ("a", "bb", "ccc")
    }
    logits, labels = (
        np.stack(parts, axis=1).reshape(600, -1) for parts in zip(*models.values(), strict=True)
    )
    together = evaluate(
        BASIC_METRICS, "data.by=model", logits=logits, label=labels[:, 0], model=[*models] * 200
    )
    for name, (logits, labels) in models.items():
        alone = evaluate(
            BASIC_METRICS, "data.by=model", logits=logits, label=labels, model=[name] * 200
        )
        own = {
            table: getattr(together, table).filter(model=name)
            for table in ("metrics", "bins", "comparisons", "gates", "conversations", "panel")
        }
        assert_same(alone, type("Some", (), own), 1e-6)


def test_slices_share_the_calibrator_of_their_model():
    logits, labels = overconfident(600, dtype=np.float64)
    subject = np.array(["law", "a,b", None])[np.arange(600) % 3]
    hard, split = np.arange(600) % 2 == 0, ["val"] * 120 + ["test"] * 480
    columns = {"logits": logits, "label": labels, "subject": subject, "hard": hard, "split": split}
    results = evaluate(BASIC_METRICS, "slices=[subject,[subject,hard]]", **columns)
    assert results.metrics.select("slice_by", "slice").unique(maintain_order=True).rows() == [
        ("all", "all"),
        *[("subject", name) for name in ("a,b", "law", None)],
        *[
            ("subject,hard", f"{name},{truth}")
            for name in ('"a,b"', "law", "")
            for truth in ("false", "true")
        ],
    ]
    beta, tested = 1 / value(results, "temperature"), np.arange(600) >= 120
    for name, members in {
        "law": subject == "law",
        None: np.arange(600) % 3 == 2,
        "law,true": (subject == "law") & hard,
    }.items():
        scored = reference.scores(logits[members & tested], labels[members & tested], beta)
        check(results, reference.metrics(scored), calibrator="temperature", slice=name)
        assert row(results, slice=name)["n"] == (members & tested).sum()
