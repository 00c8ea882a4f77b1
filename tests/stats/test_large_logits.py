"""Metrics of logits whose probabilities round to 0 or 1."""

import pytest

import calsweep
from helpers import value


@pytest.mark.parametrize(
    ("logits", "labels"),
    [([40.0, 50.0], [0, 1]), ([-50.0, -40.0], [0, 1]), ([[40.0, 0, 0], [45.0, 0, 0]], [1, 0])],
)
def test_auroc_of_large_logits(logits, labels):
    assert (
        value(calsweep.evaluate(logits, labels, ["metrics=auroc", "calibrators=none"]), "auroc")
        == 1
    )
