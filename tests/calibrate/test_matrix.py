"""The calibrators matrix and dirichlet."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.metrics import log_loss

import calsweep
from calsweep import InputError
from calsweep.core import limits
from helpers import assert_same, evaluate, overconfident, value
from ranks import on_ranks

ROWS, CLASSES = 900, 4
BOTH = pytest.mark.parametrize("name", ["matrix", "dirichlet"])
TRUE, LABELS = overconfident(ROWS, CLASSES, temperature=1, dtype=np.float64)
LOGITS = TRUE @ (1.5 * np.eye(CLASSES) + np.eye(CLASSES, k=1)) + np.arange(CLASSES)
SPLIT = np.where(np.arange(ROWS) < 500, "val", "test")
FRAME = pl.DataFrame({"logits": LOGITS, "label": LABELS})


def parameters_of(results, name):
    return json.loads(results.calibrators.filter(calibrator=name)["parameters"][0])


def inputs_of(name, logits, temperature):
    return logits / temperature if name == "matrix" else log_softmax(logits / temperature, axis=1)


@BOTH
def test_it_minimises_the_nll_with_its_ridge(name):
    results = evaluate(f"calibrators={name}", logits=LOGITS, label=LABELS, split=SPLIT)
    fit = parameters_of(results, name)
    inputs = inputs_of(name, LOGITS, fit["temperature"])
    centred = np.c_[inputs - inputs[:500].mean(axis=0), np.ones(ROWS)]
    ridge = (
        np.where(np.eye(CLASSES, CLASSES + 1) + (np.arange(CLASSES + 1) == CLASSES), 4, 12) / 500
    )

    chances = softmax(inputs[:500], axis=1)
    variances = (chances * (1 - chances)).sum(axis=0)
    excess = (np.bincount(LABELS[:500]) - chances.sum(axis=0)) ** 2 - variances
    ridge[:, -1] = (
        1 / (1 / CLASSES + 2 * np.clip(excess.sum() / (variances @ variances), 0, 1)) / 500
    )

    def calibrated(change):
        return softmax(inputs + centred @ change.reshape(ridge.shape).T, axis=1)

    def loss(change):
        return log_loss(LABELS[:500], calibrated(change)[:500]) + ridge.ravel() @ change**2

    ours = softmax(inputs @ np.transpose(fit["weights"]) + fit["bias"], axis=1)
    np.testing.assert_allclose(ours, calibrated(minimize(loss, np.zeros(ridge.size)).x), atol=1e-3)
    assert value(results, "nll", calibrator=name) == pytest.approx(
        log_loss(LABELS[500:], ours[500:])
    )
    assert results.calibrators["converged"].all()


@BOTH
def test_it_mends_what_vector_scaling_cannot(name):
    results = evaluate(
        f"calibrators={name}", "compare.calibrator=vector", logits=LOGITS, label=LABELS
    )
    (paired,) = results.comparisons.filter(metric="nll").to_dicts()
    assert (paired["baseline"], paired["verdict"]) == ("vector", "better")


@BOTH
def test_it_does_not_overfit_many_classes(name):
    logits, labels = overconfident(1500, 100)
    split = np.where(np.arange(1500) < 500, "val", "test")
    results = evaluate(
        f"calibrators=[temperature,{name}]", logits=logits, label=labels, split=split
    )
    assert value(results, "nll", calibrator=name) < 1.01 * value(
        results, "nll", calibrator="temperature"
    )


def test_a_fold_is_scored_by_a_fit_on_the_others_whatever_the_batches(block_bytes, threads):
    fold = np.arange(ROWS) % 3
    columns = {"logits": LOGITS, "label": LABELS, "w": 1.0 + np.arange(ROWS) % 4}
    settings = "calibrators=dirichlet", "data.weight=w"
    apart = evaluate(*settings, **columns, split=np.where(fold == 1, "test", "val"))
    block_bytes(2000)
    threads(2)
    twice = {name: np.concatenate([own, own[::-1]]) for name, own in columns.items()}
    by_fold = evaluate(
        *settings,
        "split.fold_column=f",
        "slices=f",
        "data.by=m",
        **twice,
        f=np.r_[fold, fold],
        m=np.repeat([0, 1], ROWS),
    )
    found = value(by_fold, "nll", calibrator="dirichlet", slice="1", m=0)
    assert found == pytest.approx(value(apart, "nll", calibrator="dirichlet"), 1e-6)


@BOTH
def test_ragged_masked_and_invalid_rows(name, block_bytes):
    block_bytes(1000)
    lengths = np.maximum(LABELS + 1, 2 + np.arange(ROWS) // 400)
    padded = np.where(np.arange(CLASSES) < lengths[:, None], LOGITS, -np.inf)
    padded[700, 0] = np.nan
    settings = f"calibrators={name}", "data.invalid=drop"
    ragged = [own[:length] for own, length in zip(padded, lengths, strict=True)]
    results = evaluate(*settings, logits=ragged, label=LABELS)
    assert_same(results, evaluate(*settings, logits=padded, label=LABELS), 1e-6)
    served = calsweep.calibrator(results, name)(torch.from_numpy(padded))
    assert (served[:400][lengths[:400] < CLASSES, -1] == 0).all()
    assert served[700].isnan().all()


@BOTH
def test_it_is_served_as_it_was_scored(name, command):
    FRAME.with_columns(split=SPLIT).write_parquet("e.parquet")
    results = calsweep.run("e.parquet", "fits", [f"calibrators={name}"])
    assert command("apply", "fits", "e.parquet", "-o", "new.parquet")[0] == 0
    written = np.array(pl.read_parquet("new.parquet")["probs"].to_list())
    assert log_loss(LABELS[500:], written[500:]) == pytest.approx(
        value(results, "nll", calibrator=name)
    )
    logits = torch.from_numpy(LOGITS)
    module = torch.export.export(calsweep.calibrator(results, name), (logits,)).module()
    np.testing.assert_allclose(module(logits), written)


def test_on_ranks():
    FRAME.write_parquet("e.parquet", row_group_size=200)
    settings = ["calibrators=[temperature,matrix,best]"]
    assert_same(
        on_ranks(2, "e.parquet", *settings)[1],
        calsweep.evaluate(data=FRAME, overrides=settings),
        1e-6,
    )


def test_on_a_gpu(gpu):
    settings = [
        "calibrators=[temperature,dirichlet,best]",
        "bootstrap.resamples=0",
        "binning.bins=4",
    ]
    frame = FRAME.with_columns(split=SPLIT)[300:600]
    ours, theirs = (
        calsweep.evaluate(data=frame, overrides=[*settings, f"device={one}"])
        for one in ("cuda", "cpu")
    )
    assert_same(ours, theirs, 1e-5)


def test_what_is_refused(monkeypatch):
    with pytest.raises(InputError, match="matrix needs every class's probability"):
        evaluate("calibrators=matrix", confidence=[0.6, 0.7], correct=[0, 1])
    monkeypatch.setattr(limits, "MATRIX_PARAMETERS", 100)
    with pytest.raises(InputError, match="Parameters of `matrix`: 120 is over the limit"):
        evaluate("calibrators=matrix", logits=LOGITS, label=LABELS)
