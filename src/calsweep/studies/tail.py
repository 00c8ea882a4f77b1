"""The most confident rows, and the worst slice, which a good average can hide."""

import collections
import math
from dataclasses import dataclass

import numpy as np

from calsweep.config.schema import Config
from calsweep.errors import require
from calsweep.gate.findings import Findings
from calsweep.grouping.binning import first_to_reach
from calsweep.grouping.slices import Slice
from calsweep.metrics.binned import ECE
from calsweep.metrics.estimate import Draws, MetricKey, MetricValue, MetricValues
from calsweep.metrics.ratios import mean_of
from calsweep.score import Calibrator
from calsweep.studies.study import Context, Study, setting
from calsweep.tally import Tallier
from calsweep.tally.levels import Levels


class Tail(Study):
    @dataclass
    class Settings:
        shares: list[float] = setting([0.5, 0.1, 0.01], "of the rows, from the most confident")
        thresholds: list[float] = setting([0.9, 0.99], "the confidences that count as confident")

    metrics = "tail_gap", "tail_ece", "confident_error_rate", "worst_slice_ece"

    @classmethod
    def prepare(cls, config: Config) -> None:
        settings: Tail.Settings = config.of_study("tail")
        for key, values in vars(settings).items():
            require(all(0 < each <= 1 for each in values), f"tail.{key}", "lie above 0, up to 1")
        config.metrics.append("ece")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings: Tail.Settings = self.config.of_study("tail")
        self._worst: dict[tuple[int, Calibrator], dict[MetricKey, _Worst]] = (
            collections.defaultdict(lambda: collections.defaultdict(_Worst))
        )

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues:
        levels, found = tallier.selection(each, calibrator), {}
        confidence, correct = levels.columns
        for threshold in self._settings.thresholds:
            is_confident = confidence >= self.rows.least_that_meets(threshold, calibrator)
            figure = MetricKey("confident_error_rate", param=threshold)
            found[figure] = mean_of(levels.sample, ~correct, among=is_confident)

        ascending, _, weight = levels.ranked
        from_the_top = weight[::-1].cumsum(dtype=np.longdouble)
        for share in self._settings.shares:
            last = first_to_reach(from_the_top, from_the_top[-1] * share)
            chosen = confidence >= float(ascending[-1 - last])
            sample = tallier.new_sample(each.part(chosen.cpu().numpy()))
            tail = Levels(sample, confidence[chosen], correct[chosen])
            residual = tail.columns[0] - tail.columns[1].double()
            found[MetricKey("tail_gap", param=share)] = mean_of(sample, residual, (-1, 1))
            for bins in tallier.bins(tail, calibrator):
                figure = MetricKey("tail_ece", bins.binning.scheme, bins.binning.bins, share)
                found[figure] = ECE.read(bins)._replace(rows=sample.rows)
        return found

    def note(
        self, tallier: Tallier, each: Slice, calibrator: Calibrator, found: MetricValues
    ) -> None:
        sample = tallier.sample(each)
        if not each.is_whole and not sample.has_fewer(self.config.gate.min_units):
            for figure in (figure for figure in found if figure.metric == "ece"):
                worst = self._worst[each.model, calibrator][
                    figure._replace(metric="worst_slice_ece")
                ]
                worst.add(found[figure]._replace(rows=sample.rows), sample.bootstrap.level)

    def conclude(self, tallier: Tallier, findings: Findings) -> None:
        for (model, calibrator), worst in self._worst.items():
            readings = {figure: each.reading() for figure, each in worst.items()}
            findings.add(Slice.whole(model), calibrator, readings)


class _Worst:
    """The largest of some figures. Its lower end is the best of limits that hold all at once, from
    each replicate's largest standardised error. Its upper end need hold only for the true worst."""

    def __init__(self) -> None:
        self._largest, self._highest = MetricValue(-math.inf), 0.0
        self._lows: list[tuple[float, float]] = []  # the centre and spread of each one's lower end
        self._errors = np.zeros(1)

    def add(self, reading: MetricValue, level: float) -> None:
        self._largest = max(self._largest, reading, key=lambda each: each.value)
        if reading.draws is not None:
            self._highest = max(self._highest, reading.estimate(level).ci_high or 0)
            centre, spread = reading.draws.low.mean(), reading.draws.low.std()
            if spread > 0:
                self._lows.append((centre, spread))
                self._errors = np.maximum(self._errors, (centre - reading.draws.low) / spread)

    def reading(self) -> MetricValue:
        if self._largest.draws is None:
            return self._largest
        low = np.zeros_like(self._largest.draws.low)
        for centre, spread in self._lows:
            low = np.maximum(low, centre - self._errors * spread)
        high = np.full_like(low, self._highest)
        return self._largest._replace(draws=Draws(self._largest.draws.plain, low, high))
