"""Every metric of one slice under one calibrator."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from calsweep.config.schema import Config
from calsweep.grouping.bootstrap import Bootstrap
from calsweep.grouping.slices import Slice
from calsweep.metrics import METRICS
from calsweep.metrics.estimate import MetricKey, MetricValues
from calsweep.score import Calibrator, Rows
from calsweep.tally import Bins, ClassBins, Tallier


class Reader(Protocol):
    """A study, as far as a gauge is concerned."""

    replaces: tuple[str, ...]

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues: ...


class Gauge:
    def __init__(
        self, rows: Rows, config: Config, device: torch.device, studies: Sequence[Reader] = ()
    ) -> None:
        self.bootstrap = Bootstrap.of(config, device)
        self.rows, self.tallier = rows, Tallier(rows, config.binning, self.bootstrap)
        self._studies, replaced = studies, {name for study in studies for name in study.replaces}
        self._metrics = {
            name: METRICS[name] for name in config.metrics if name in METRICS.keys() - replaced
        }
        # A leaderboard shows this beside gated models.
        knows_classes = rows.layout.role != "confidence" or rows.keys.truth is not None
        names = ["majority_accuracy"] * (config.is_gated() and knows_classes)
        self._of_the_whole = {name: METRICS[name] for name in names}

    def read(
        self, each: Slice, calibrator: Calibrator, on_bins: Callable[[Bins], None] | None = None
    ) -> MetricValues:
        metrics = self._metrics | (self._of_the_whole if each.is_whole else {})
        readings, kinds = {}, {metric.tally for metric in metrics.values()}
        for tally in self.tallier.tallies(each, calibrator, kinds):
            binning = tally.binning[:2] if isinstance(tally, Bins | ClassBins) else ()
            for name, metric in metrics.items():
                if type(tally) is metric.tally:
                    readings[MetricKey(name, *binning)] = metric.read(tally)
            if on_bins and isinstance(tally, Bins) and self.rows.layout.has_confidence:
                on_bins(tally)
        for study in self._studies:
            readings |= study.read(self.tallier, each, calibrator)
        return readings
