"""Every metric of one slice under one calibrator."""

import dataclasses
from collections.abc import Callable

import torch

from calsweep.bootstrap import Bootstrap
from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.metrics import METRICS
from calsweep.metrics.estimate import Figure, Readings
from calsweep.monitor import Monitor
from calsweep.read.dataset import Part
from calsweep.score import Calibrator, Rows
from calsweep.slices import Slice
from calsweep.tally import Bins, ClassBins, Tallier


class Gauge:
    def __init__(self, rows: Rows, config: Config, device: torch.device) -> None:
        self.bootstrap = Bootstrap(config.bootstrap, bool(config.data.id), device)
        self.rows, self.tallier = rows, Tallier(rows, config.binning, self.bootstrap)
        self._metrics = {name: METRICS[name] for name in config.metrics if name in METRICS}
        # A leaderboard shows this beside gated models.
        knows_classes = rows.layout.role != "confidence" or rows.keys.truth is not None
        names = ["majority_accuracy"] * (config.is_gated() and knows_classes)
        self._of_the_whole = {name: METRICS[name] for name in names}

    def read(
        self, each: Slice, calibrator: Calibrator, on_bins: Callable[[Bins], None] | None = None
    ) -> Readings:
        metrics = self._metrics | (self._of_the_whole if each.is_whole else {})
        readings, kinds = {}, {metric.tally for metric in metrics.values()}
        for tally in self.tallier.tallies(each, calibrator, kinds):
            binning = tally.binning[:2] if isinstance(tally, Bins | ClassBins) else ()
            for name, metric in metrics.items():
                if type(tally) is metric.tally:
                    readings[Figure(name, *binning)] = metric.read(tally)
            if on_bins and isinstance(tally, Bins):
                on_bins(tally)
        return readings


def supported(config: Config, part: Part, monitor: Monitor) -> Config:
    """Some need more than a confidence. A ready sweep goes without; a choice is refused."""
    source, layout = part.predictions.source, part.predictions.layout
    needs = {"classwise_ece": "every class's probability", "vector": "every class's logit"}
    if part.keys.truth is None:
        needs["majority_accuracy"] = f"every row's true class, in a column {config.data.label!r}"
    lists = {"metrics": list(config.metrics), "calibrators": list(config.calibrators)}
    for name, need in needs.items() if layout.role == "confidence" else ():
        reason = f"{name} needs {need}, and column {layout.columns[0]!r} is only a confidence."
        for key in [key for key in lists if name in lists[key]]:
            if key in config.typed:
                raise InputError(f"{source.name}: {reason} Leave it out of `{key}`.")
            monitor.warn(f"{reason} It is left out.")
            lists[key].remove(name)
    return dataclasses.replace(config, metrics=lists["metrics"], calibrators=lists["calibrators"])
