"""Conformal sets beside MAPIE's, from probabilities in memory.

    python -m speed.conformal_speed [--rows 1000000] [--classes 100]

Both sides find the threshold on a fifth of the rows, make the sets of the rest, and give their
coverage and size. Ours also checks the rows, and adds intervals.
"""

import sys
import warnings
from functools import partial

import numpy as np
import polars as pl
from mapie.classification import SplitConformalClassifier
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin

import calsweep
from common.files import FIT_SHARE, logits_and_labels
from common.report import Aims, hardware, markdown, medians, read_sizes


class Given(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A model whose input is its probabilities."""

    def fit(self, probs: np.ndarray, _: object = None) -> "Given":
        self.classes_ = np.arange(probs.shape[1])
        return self

    def predict_proba(self, probs: np.ndarray) -> np.ndarray:
        return probs

    def predict(self, probs: np.ndarray) -> np.ndarray:
        return probs.argmax(axis=1)


def mapies(
    method: str, probs: np.ndarray, labels: np.ndarray, fit_rows: int
) -> tuple[float, np.ndarray]:
    """Its threshold at α = 0.1 from the first rows, and its sets [n, K] for the others."""
    peer = SplitConformalClassifier(Given().fit(probs), 0.9, method, random_state=0)
    peer.conformalize(probs[:fit_rows], labels[:fit_rows])
    options = {"include_last_label": "randomized"} if method == "aps" else None
    sets = peer.predict_set(probs[fit_rows:], options)[1][:, :, 0]
    return peer._mapie_classifier.quantiles_.item(), sets


def theirs(method: str, probs: np.ndarray, labels: np.ndarray, fit_rows: int) -> list[float]:
    _, sets = mapies(method, probs, labels, fit_rows)
    return [sets[np.arange(len(sets)), labels[fit_rows:]].mean(), sets.sum(axis=1).mean()]


def ours(method: str, probs: np.ndarray, labels: np.ndarray, fit_rows: int) -> list[float]:
    settings = [f"conformal.methods={method}", "calibrators=none", "metrics=accuracy", "device=cpu"]
    split = pl.Series(["test", "val"], dtype=pl.Categorical).gather(
        (np.arange(len(labels)) < fit_rows).astype(int)
    )
    found = calsweep.evaluate(
        None, labels, ["sweep=conformal", *settings], probs=probs, data={"split": split}
    ).metrics
    return [found.filter(metric=f"{method}_{n}")["value"].item() for n in ("coverage", "set_size")]


def main() -> int:
    sizes, aims, table = read_sizes(__doc__, rows=1_000_000, classes=100), Aims(), []
    warnings.simplefilter("ignore")
    logits, labels = logits_and_labels(sizes.rows, sizes.classes, np.random.default_rng(0))
    print(f"{sizes.rows:,} × {sizes.classes} probabilities on {hardware()}")
    probs = softmax(logits, axis=1)
    for method in "lac", "aps":
        arguments = method, probs, labels, round(sizes.rows * FIT_SHARE)
        sides = {"calsweep": partial(ours, *arguments), "MAPIE": partial(theirs, *arguments)}
        figures = {name: side() for name, side in sides.items()}
        np.testing.assert_allclose(*figures.values(), rtol=0.02)
        seconds = medians(sides, 3)
        ratio = seconds["MAPIE"] / seconds["calsweep"]
        aims.at_least(f"{method}, times as fast as MAPIE", ratio, 5)
        shown = {f"{n}: coverage, size": f"{c:.4f}, {s:.3f}" for n, (c, s) in figures.items()}
        table.append({"method": method} | seconds | {"ratio": ratio} | shown)
    print(markdown(pl.DataFrame(table), 2))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
