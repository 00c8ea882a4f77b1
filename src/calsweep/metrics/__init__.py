"""The fifth stage: each metric, from a sample's tallies to a value and its interval."""

from typing import Any

from calsweep.metrics import binned, means
from calsweep.metrics.estimate import Metric

METRICS: dict[str, Metric[Any]] = {
    "accuracy": means.ACCURACY,
    "confidence": means.CONFIDENCE,
    "gap": means.GAP,
    "nll": means.NLL,
    "brier": means.BRIER,
    "ece": binned.ECE,
    "rmsce": binned.RMSCE,
    "mce": binned.MCE,
}
