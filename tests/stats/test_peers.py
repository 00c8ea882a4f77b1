"""The same numbers as the libraries that have them, under the settings that the manual names."""

import warnings

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics
from sklearn.isotonic import IsotonicRegression
from torchmetrics.functional.classification import binary_calibration_error

from helpers import evaluate, overconfident, value

with warnings.catch_warnings(action="ignore"):
    import calibration
    import relplot
    from netcal.metrics import ECE, MCE

LOGITS, LABELS = overconfident(3000, dtype=np.float64, temperature=1.3)
PROBS = softmax(LOGITS, axis=1)
C, Y = PROBS.max(axis=1), (PROBS.argmax(axis=1) == LABELS).astype(int)
RECALIBRATED = sklearn_metrics.brier_score_loss(Y, IsotonicRegression().fit_transform(C, Y))
MASS = ["binning.scheme=mass"]

FIGURES = {
    "netcal ece": ([], lambda: ECE(15).measure(PROBS, LABELS)),
    "netcal mce": ([], lambda: MCE(15).measure(PROBS, LABELS)),
    "netcal, equal mass, ece": (MASS, lambda: ECE(15, equal_intervals=False).measure(C, Y)),
    "relplot smooth_ece": ([], lambda: relplot.smECE(C, Y)),
    "uncertainty-calibration ece": ([], lambda: calibration.get_ece(PROBS, LABELS)),
    "uncertainty-calibration, equal mass, ece": (
        MASS,
        lambda: calibration.get_ece_em(PROBS, LABELS),
    ),
    "uncertainty-calibration classwise_ece": (
        [],
        lambda: calibration.get_ece(PROBS, LABELS, mode="marginal"),
    ),
    "uncertainty-calibration rmsce": (
        MASS,
        lambda: calibration.lower_bound_scaling_ce(C, Y, debias=False),
    ),
    "uncertainty-calibration debiased_rmsce": (
        MASS,
        lambda: calibration.lower_bound_scaling_ce(C, Y),
    ),
    "uncertainty-calibration aurc": ([], lambda: 1 - calibration.get_selective_stats(C, Y)[0]),
    "scikit-learn auroc": ([], lambda: sklearn_metrics.roc_auc_score(Y, C)),
    "scikit-learn nll": ([], lambda: sklearn_metrics.log_loss(LABELS, PROBS)),
    "scikit-learn brier": ([], lambda: sklearn_metrics.brier_score_loss(LABELS, PROBS)),
    "scikit-learn brier_skill": ([], lambda: sklearn_metrics.d2_brier_score(LABELS, PROBS)),
    "scikit-learn miscalibration": (
        [],
        lambda: sklearn_metrics.brier_score_loss(Y, C) - RECALIBRATED,
    ),
    "scikit-learn discrimination": ([], lambda: Y.var() - RECALIBRATED),
}


@pytest.mark.parametrize("name", FIGURES)
def test_figures(name):
    (overrides, theirs), metric = FIGURES[name], name.split()[-1]
    ours = value(
        evaluate(f"metrics={metric}", "sweep=quick", *overrides, logits=LOGITS, label=LABELS),
        metric,
    )
    assert ours == pytest.approx(theirs(), abs=1e-3 if metric == "smooth_ece" else 1e-9)


@pytest.mark.parametrize(
    ("closed", "theirs"),
    [
        ("left", lambda c: ECE(8).measure(c, Y)),
        ("left", lambda c: relplot.metrics.binnedECE(c, Y, 8)),
        ("left", lambda c: float(binary_calibration_error(torch.tensor(c), torch.tensor(Y), 8))),
        ("right", lambda c: calibration.get_ece(c, Y, num_bins=8)),
    ],
    ids=["netcal", "relplot", "torchmetrics", "uncertainty-calibration"],
)
def test_which_side_of_an_edge(closed, theirs):
    stated = np.minimum(np.round(softmax(LOGITS / 1.3, axis=1).max(axis=1) * 16) / 16, 15 / 16)
    ours = {
        side: value(
            evaluate(
                f"binning={{bins:8,closed:{side}}}", "sweep=quick", confidence=stated, correct=Y
            )
        )
        for side in ("left", "right")
    }
    assert [side for side, ece in ours.items() if ece == pytest.approx(theirs(stated))] == [closed]
