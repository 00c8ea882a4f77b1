"""How often temperature is fitted in one pass, and how far it then is from the minimum.

    python -m speed.one_pass [--rows 400000] [--trials 10]

Each trial cross-fits on simulated float64 logits. The error is the largest over the fit on all rows
and those without each fold, relative to β, and comes from the slope of the NLL in plain numpy.
"""

import json
import sys
import warnings
from collections.abc import Callable
from unittest import mock

import numpy as np
import polars as pl
from scipy.special import softmax

import calsweep
from calsweep.calibrate.derivatives import Differentiator
from common.report import Aims, markdown, read_sizes

FOLDS = 5
Rows = tuple[np.ndarray, np.ndarray]


def model(
    classes: int, spread: float, temperature: float, heavy: bool = False, noise: float = 0
) -> Callable[[int, np.random.Generator], Rows]:
    """Return a function that draws logits [n, K] and labels [n].

    With `heavy` tails, rows differ widely in scale. `noise` is the share of random labels.
    """

    def draw(rows: int, rng: np.random.Generator) -> Rows:
        true = spread * rng.standard_normal((rows, classes))
        labels = (true + rng.gumbel(size=true.shape)).argmax(axis=1)
        labels = np.where(rng.random(rows) < noise, rng.integers(classes, size=rows), labels)
        return true * temperature * (rng.lognormal(size=(rows, 1)) if heavy else 1), labels

    return draw


def sorted_by_margin(rows: int, rng: np.random.Generator) -> Rows:
    logits, labels = model(4, 3, 1.6)(rows, rng)
    order = np.argsort(logits[np.arange(rows), labels] - logits.max(axis=1), kind="stable")
    return logits[order], labels[order]


CASES = {
    "4 classes, T = 1.6": model(4, 3, 1.6),
    "30 classes, T = 0.3": model(30, 3, 0.3),
    "2 classes, T = 20": model(2, 2, 20),
    "10 classes, 96% right": model(10, 30, 2),
    "4 classes, near chance": model(4, 0.3, 1),
    "10 classes, heavy tails and 5% random labels": model(10, 3, 1, heavy=True, noise=0.05),
    "4 classes, the wrong rows first": sorted_by_margin,
}


def trial(logits: np.ndarray, labels: np.ndarray) -> tuple[int, float]:
    """The passes over all rows, and the error."""
    folds, over_all = np.arange(len(labels)) % FOLDS, Differentiator.over_all
    settings = ["split.fold_column=fold", "calibrators=temperature", "device=cpu"]
    with mock.patch.object(Differentiator, "over_all", autospec=True, side_effect=over_all) as spy:
        fits = calsweep.evaluate(logits, labels, settings, data={"fold": folds}).calibrators
    errors = []
    for held_out, parameters in fits.select("held_out_fold", "parameters").rows():
        used = folds != int(held_out or -1)
        scaled = logits[used] / json.loads(parameters)["temperature"]
        chances = softmax(scaled, axis=1)
        mean = (chances * scaled).sum(axis=1)
        slope = (mean - scaled[np.arange(len(scaled)), labels[used]]).sum()
        errors.append(abs(slope) / (chances * (scaled - mean[:, None]) ** 2).sum())
    return spy.call_count, max(errors)


def main() -> int:
    sizes, aims, table = read_sizes(__doc__, rows=400_000, trials=10), Aims(), []
    warnings.simplefilter("ignore")
    for name, draw in CASES.items():
        draws = (draw(sizes.rows, np.random.default_rng(seed)) for seed in range(sizes.trials))
        passes, errors = np.array([trial(*rows) for rows in draws]).T
        table.append(
            (name, f"{(passes == 1).mean():.0%}", int(passes.max()), f"{errors.max():.0e}")
        )
        aims.at_most(f"{name}: error", errors.max(), 1e-7)
    names = ["logits", "in one pass", "most passes", "largest error"]
    print(markdown(pl.DataFrame(table, names, orient="row"), 0))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
