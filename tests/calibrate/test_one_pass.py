"""Large sources: a sample, and then one pass for all models and folds."""

import json
import math

import numpy as np
import pytest
from scipy.special import softmax

import reference
from calsweep import InputError
from calsweep.calibrate import newton, start
from calsweep.calibrate.derivatives import Differentiator
from helpers import assert_same, evaluate, row
from speed import one_pass

ROWS = 400_000
LOGITS, LABELS = one_pass.model(8, 3, 1.7)(ROWS, np.random.default_rng(0))


@pytest.fixture
def passes(monkeypatch):
    """The whole passes that fits make, in a list."""
    made, over_all = [], Differentiator.over_all
    monkeypatch.setattr(
        Differentiator, "over_all", lambda *given: made.append(1) or over_all(*given)
    )
    return made


def error_of(temperature, logits, labels, weights=1):
    """Newton's step from it, as a share of β."""
    _, slope, curvature, *_ = (
        reference.derivatives(logits, labels, 1 / temperature).T * weights
    ).sum(1)
    return abs(slope / curvature)


def test_all_models_and_folds_take_one_pass(passes):
    model, fold = np.arange(ROWS) % 2, np.arange(ROWS) % 3
    logits, weights = LOGITS * (1 + 2 * model[:, None]), 1 + np.arange(ROWS) % 5
    settings = "data={by:model,weight:w}", "split.fold_column=fold"
    fits = evaluate(
        *settings, logits=logits, label=LABELS, model=model, fold=fold, w=weights
    ).calibrators
    assert (len(passes), len(fits), fits["converged"].all()) == (1, 8, True)
    for of_model, held_out, parameters in fits.select(
        "model", "held_out_fold", "parameters"
    ).rows():
        rows = (model == int(of_model)) & (fold != int(held_out or -1))
        fitted = json.loads(parameters)["temperature"]
        assert error_of(fitted, logits[rows], LABELS[rows], weights[rows]) < 1e-7


def test_one_pass_gives_the_figures_and_intervals_of_several(passes, monkeypatch):
    columns = {"probs": softmax(LOGITS, axis=1).astype(np.float32), "label": LABELS}
    in_one = evaluate(**columns)
    monkeypatch.setattr(start, "_FEWEST_ROWS", math.inf)
    in_several = evaluate(**columns)
    assert len(passes) > 2
    assert_same(in_one, in_several, 1e-5)
    ours, theirs = (row(results, "temperature") for results in (in_one, in_several))
    assert ours["value"] == pytest.approx(theirs["value"], rel=3e-7)


def test_a_sorted_source_takes_more_passes_to_the_same_minimum(passes):
    order = np.argsort(LOGITS.argmax(1) == LABELS, kind="stable")
    fitted = row(evaluate(logits=LOGITS[order], label=LABELS[order]), "temperature")["value"]
    assert len(passes) > 1
    assert error_of(fitted, LOGITS, LABELS) < 1e-7


def test_the_first_bad_row_is_named_though_the_sample_meets_another(write, run, block_bytes):
    block_bytes(200_000)
    logits = LOGITS.copy()
    logits[[9_000, *range(10_000, ROWS, 100)]] = np.nan
    with pytest.raises(InputError, match="row 9000 "):
        run(write(logits=logits, label=LABELS, options={"row_group_size": 10_000}))


@pytest.mark.parametrize("seed", range(12))
def test_a_long_step_is_trusted_only_where_it_meets_the_tolerance(seed):
    rng = np.random.default_rng(seed)
    draw = one_pass.model([2, 10, 60][seed % 3], [0.5, 3, 40][seed // 4], 1, seed % 2, 0.01)
    logits, labels = draw(1000, rng)
    best, trusted = 1 / reference.temperature(logits, labels), []
    for off in -0.3, -0.03, -0.015, -0.005, 0.005, 0.015, 0.03, 0.3:
        change, bound = newton.long_step(
            reference.derivatives(logits, labels, best * (1 + off)).sum(0)
        )
        trusted.append(bound < 1e-7)
        assert (
            bound >= 1e-7 or error_of(1 / (best * (1 + off) * (1 + change)), logits, labels) < 1e-7
        )
    assert (trusted[0], trusted[3], trusted[4], trusted[-1]) == (False, True, True, False)
