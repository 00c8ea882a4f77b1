"""Every metric on the headline job: all together, and each beside the peers that have it.

    python -m speed.each_metric [--rows 2000000]

Each side starts from probabilities in memory, and ends with 1,000 resamples. The peers are timed on
a few resamples, and scaled.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics
from sklearn.isotonic import IsotonicRegression
from torchmetrics.functional import classification as torchmetrics

import calsweep
from common.classifiers import OF_ONE_LABEL
from common.files import FIT_SHARE, logits_and_labels, write_logits
from common.peers import BINS, RESAMPLES
from common.report import Aims, hardware, markdown, medians, read_sizes
from speed import headline

with warnings.catch_warnings(action="ignore"):
    import calibration
    import relplot
    from netcal import metrics as netcal

Peer = Callable[[np.ndarray, np.ndarray], float]
_PEER_RESAMPLES = 2


def _torchmetrics(function: Callable[..., torch.Tensor], **options: object) -> Peer:
    return lambda c, y: float(
        function(torch.from_numpy(c), torch.from_numpy(y), validate_args=False, **options)
    )


def _isotonic_brier(c: np.ndarray, y: np.ndarray) -> float:
    return sklearn_metrics.brier_score_loss(y, IsotonicRegression().fit_transform(c, y))


_CALIBRATION_ERROR = partial(_torchmetrics, torchmetrics.binary_calibration_error, n_bins=BINS)
# These take confidences and outcomes.
OF_CONFIDENCE: dict[str, dict[str, Peer]] = {
    "ece": {
        "torchmetrics": _CALIBRATION_ERROR(),
        "netcal": netcal.ECE(BINS).measure,
        "relplot": partial(relplot.metrics.binnedECE, nbins=BINS),
    },
    "rmsce": {"torchmetrics": _CALIBRATION_ERROR(norm="l2")},
    "mce": {"torchmetrics": _CALIBRATION_ERROR(norm="max"), "netcal": netcal.MCE(BINS).measure},
    "debiased_rmsce": {
        "uncertainty-calibration": lambda c, y: calibration.utils._get_ce(
            c, y, 2, True, BINS, calibration.get_equal_prob_bins
        )
    },
    "smooth_ece": {"relplot": relplot.smECE},
    "auroc": {
        "scikit-learn": lambda c, y: sklearn_metrics.roc_auc_score(y, c),
        "torchmetrics": _torchmetrics(torchmetrics.binary_auroc),
    },
    "aurc": {"uncertainty-calibration": lambda c, y: 1 - calibration.get_selective_stats(c, y)[0]},
    "miscalibration": {"scikit-learn": lambda c, y: np.mean((c - y) ** 2) - _isotonic_brier(c, y)},
    "discrimination": {"scikit-learn": lambda c, y: y.var() - _isotonic_brier(c, y)},
}
# These take all probabilities and labels, and are timed on a part of the rows.
OF_PROBABILITIES: dict[str, dict[str, Peer]] = {
    "classwise_ece": {"uncertainty-calibration": partial(calibration.get_ece, mode="marginal")},
    "brier_skill": {"scikit-learn": lambda p, y: sklearn_metrics.d2_brier_score(y, p)},
}
_PART = 20


def ours(metric: str, *more: str, **arrays: np.ndarray) -> float:
    settings = ["device=cpu", "calibrators=none", f"metrics={metric}", *more]
    return calsweep.evaluate(overrides=settings, **arrays).metrics["value"].item()


def resampling(peer: Peer, first: np.ndarray, second: np.ndarray) -> float:
    """The seconds for one resample, of the fastest of a few."""
    rng, seconds = np.random.default_rng(0), []
    for _ in range(_PEER_RESAMPLES):
        start, rows = time.perf_counter(), rng.integers(len(first), size=len(first))
        peer(first[rows], second[rows])
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def each_metric(rows: int, aims: Aims) -> None:
    logits, labels = logits_and_labels(rows, headline.CLASSES, np.random.default_rng(0))
    probs = softmax(logits, axis=1)
    stated = {
        "confidence": probs.max(axis=1).astype(float),
        "correct": (probs.argmax(axis=1) == labels).astype(int),
    }
    table = []
    for metric in OF_ONE_LABEL:
        needs_all = metric in (*OF_PROBABILITIES, "majority_accuracy", "nll", "brier")
        arrays = {"probs": probs, "labels": labels} if needs_all else stated
        seconds = medians({"": partial(ours, metric, **arrays)}, 3)[""]
        part, times = _PART if needs_all else 1, {}
        some = {name: column[: rows // part] for name, column in arrays.items()}
        for name, peer in (OF_CONFIDENCE | OF_PROBABILITIES).get(metric, {}).items():
            few = {name: column[:20_000] for name, column in arrays.items()}
            np.testing.assert_allclose(peer(*few.values()), ours(metric, **few), atol=1e-3)
            times[name] = resampling(peer, *some.values()) * part * RESAMPLES
        if fastest := min(times, key=times.__getitem__, default=None):
            aims.at_least(f"{metric}, times as fast as {fastest}", times[fastest] / seconds, 1)
        table.append(
            (
                f"`{metric}`",
                seconds,
                fastest or "",
                f"{times[fastest] / seconds:,.0f}" if fastest else "",
            )
        )
    print(
        markdown(
            pl.DataFrame(table, ["metric", "seconds", "fastest peer", "ratio"], orient="row"), 2
        )
    )


def main() -> int:
    rows, aims = read_sizes(__doc__, rows=2_000_000).rows, Aims()
    print(f"{rows:,} × {headline.CLASSES} logits on {hardware()}")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        path = write_logits(
            Path(folder, "headline.parquet"), rows, headline.CLASSES, headline.GROUP_ROWS
        )
        sweeps = {
            "the default": "sweep=null",
            "all metrics": "sweep=metrics",
            "all calibrators": "sweep=calibrators",
        }
        runs = {
            name: partial(headline.run, path, Path(folder, "out"), each)
            for name, each in sweeps.items()
        }
        seconds = medians(runs, 3)
    table = pl.DataFrame({"sweep": list(seconds), "seconds": list(seconds.values())})
    print(markdown(table.with_columns(ratio=pl.col("seconds") / seconds["the default"]), 2))
    aims.at_most(
        "all metrics over the default", seconds["all metrics"] / seconds["the default"], 10
    )
    each_metric(round(rows * (1 - FIT_SHARE)), aims)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
