"""Every metric of one slice under one calibrator."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from calsweep.bootstrap import Bootstrap
from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.metrics import METRICS
from calsweep.metrics.estimate import Reading
from calsweep.read.dataset import Part
from calsweep.score import Calibrator, Rows
from calsweep.slices import Slice
from calsweep.tally import Bins, ClassBins, Tallier


class Figure(NamedTuple):
    metric: str
    scheme: str | None = None
    bins: int | None = None


Readings = dict[Figure, Reading]


class Gauge:
    def __init__(self, rows: Rows, config: Config, device: torch.device) -> None:
        self.bootstrap = Bootstrap(config.bootstrap, bool(config.data.id), device)
        self.rows, self._tallier = rows, Tallier(rows, config.binning, self.bootstrap)
        self._metrics = {name: METRICS[name] for name in config.metrics if name in METRICS}

    def read(
        self, each: Slice, calibrator: Calibrator, on_bins: Callable[[Bins], None] | None = None
    ) -> Readings:
        readings, kinds = {}, {metric.tally for metric in self._metrics.values()}
        for tally in self._tallier.tallies(each, calibrator, kinds):
            binning = tally.binning[:2] if isinstance(tally, Bins | ClassBins) else ()
            for name, metric in self._metrics.items():
                if isinstance(tally, metric.tally):
                    readings[Figure(name, *binning)] = metric.read(tally)
            if on_bins and isinstance(tally, Bins):
                on_bins(tally)
        return readings


def check_support(part: Part, config: Config) -> None:
    """Refuse the metrics and calibrators that need more than a confidence."""
    source, layout = part.predictions.source, part.predictions.layout
    needs = {"classwise_ece": "every class's probability", "vector": "every class's logit"}
    if part.keys.truth is None:
        needs["majority_accuracy"] = f"the true classes, in a column {config.data.label!r}"
    for name, need in needs.items() if layout.role == "confidence" else ():
        for key, asked in ("metrics", config.metrics), ("calibrators", config.calibrators):
            if name in asked:
                raise InputError(
                    f"{source.name}: {name} needs {need}, and column {layout.columns[0]!r} is only "
                    f"a confidence. Leave it out of `{key}`."
                )
