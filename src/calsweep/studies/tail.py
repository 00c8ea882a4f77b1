"""The most confident rows, and the worst slice, which a good average can hide."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calsweep.core.errors import require
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, Keep, Needs, Traits
from calsweep.core.settings import Config
from calsweep.data.keys.slices import Slice
from calsweep.gate.rules import Rule
from calsweep.io.results.schema import WHOLE
from calsweep.stats.binning import first_to_reach
from calsweep.stats.figures import Figures
from calsweep.stats.metrics import by_cell
from calsweep.stats.metrics.binned import ECE
from calsweep.stats.metrics.by_cell import CellMeans
from calsweep.stats.metrics.estimate import (
    Draws,
    MetricKey,
    MetricValue,
    MetricValues,
    draws_of_mean,
)
from calsweep.stats.metrics.ranking import Selection, answer_levels, ranked_as
from calsweep.stats.metrics.ratios import UNDEFINED
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.levels import Levels
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.levels import level_of
from calsweep.stats.summary.rows import NONE, Calibrator
from calsweep.studies.study import Measured, Study, setting

_DISPLACING = 2  # a missing row would join the tail, and push another out


class Tail(Study):
    name = "tail"

    @dataclass(frozen=True)
    class Settings:
        shares: list[float] = setting([0.5, 0.1, 0.01], "of the rows, from the most confident")
        thresholds: list[float] = setting([0.9, 0.99], "the confidences that count as confident")

    metrics: ClassVar = {
        "tail_gap": Traits(is_signed=True, of_calibration=True),
        "tail_ece": Traits(of_calibration=True, is_ece=True),
        "confident_error_rate": Traits(of_calibration=True),
        "worst_slice_ece": Traits(of_calibration=True, is_ece=True),
    }

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(offers=(CONFIDENCE,), keep=Keep.LEVELS, metrics=("ece",), takes_a_sample=True)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        for key, values in vars(cls.settings_in(config)).items():
            require(all(0 < value <= 1 for value in values), f"tail.{key}", "lie above 0, up to 1")

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        self._worst: dict[tuple[int, Calibrator], dict[MetricKey, _Worst]] = {}

    @classmethod
    def judged_by(cls, plan: Plan, rules: list[Rule]) -> list[Rule]:
        """Bound the tails by gate.epsilon, unless a rule does. Those of a slice can only fail."""
        epsilon, slicings = plan.gate.epsilon, plan.slicings[1:]
        has_own = any(rule.metric == "tail_ece" and rule.side == "max" for rule in rules)
        if epsilon is None or has_own or not plan.studies[cls.name].shares:
            return rules
        of_whole = Rule("tail_ece", "max", epsilon, slices=(WHOLE,))
        names = tuple(str(one.by) for one in slicings)
        return [*rules, of_whole, of_whole._replace(slices=names, only_fails=True)]

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        levels, values = answer_levels(part, calibrator), {}
        for threshold in self.settings.thresholds:
            least = level_of(np.array([self.plan.least_that_meets(threshold, calibrator)]))
            tally = levels.tally_at(least - 1)
            errors = CellMeans(levels.sample, tally, lambda sums: sums[0] - sums[2])
            confident = by_cell.means(errors, (0, 1)).get(1, UNDEFINED)
            values[MetricKey("confident_error_rate", param=threshold)] = confident

        tied = from_the_top = _from_the_top(levels)
        if self.kind.ties_complements and ranked_as(self.plan, calibrator) == NONE:
            tied = _from_the_top(Selection.of(part, NONE))  # p and 1 − p go in together
        for share in self.settings.shares:
            last = first_to_reach(from_the_top, tied[first_to_reach(tied, tied[-1] * share)])
            tail = levels.from_level(levels.distinct[-1 - last])
            values[MetricKey("tail_gap", param=share)] = _gap(tail).exposed(_DISPLACING)
            for bins in tail.bins(self.plan.widths(calibrator), self.plan.mass_counts):
                key = MetricKey("tail_ece", bins.binning.scheme, bins.binning.bins, share)
                values[key] = ECE.compute(bins)._replace(rows=tail.sample.rows).exposed(_DISPLACING)
        return values

    def note(self, part: SliceView, calibrator: Calibrator, values: MetricValues) -> None:
        is_judged = not (part.slice.is_whole or part.slice.by in self.plan.slicings_by_truth)
        units = part.sample.units * self.summary.account.rows_a_label(part.slice)
        if is_judged and units >= self.plan.gate.min_units:
            worst = self._worst.setdefault((part.slice.model, calibrator), defaultdict(_Worst))
            for key in (key for key in values if key.metric == "ece"):
                value = values[key]._replace(rows=part.sample.rows)
                worst[key._replace(metric="worst_slice_ece")].add(value, part.bootstrap.level)

    def conclude(self) -> Iterator[Measured]:
        for (model, calibrator), worst in self._worst.items():
            every = (where for slicing in self.plan.slicings for where in slicing.slices)
            slices = [where for where in every if where.model == model]
            missing = max(map(self.summary.account.missing, slices))
            values = {key: worst[key].value().exposed(beside=missing) for key in worst}
            empty = self.summary.account.empty_slices() if self.plan.has_judge else ()
            is_unlabelled = any(where.model == model for where in empty)
            if is_unlabelled or model in self.summary.biased:
                values = dict.fromkeys(values, UNDEFINED)
            yield Figures(Slice(model), calibrator, values)


def _from_the_top(levels: Levels) -> np.ndarray:
    return levels.exact.weight[::-1].cumsum(dtype=np.longdouble)


def _gap(levels: Levels) -> MetricValue:
    tally, sample, draws = levels.tally_at(np.empty(0, np.int64)), levels.sample, None
    if sample.bootstrap.resamples:
        weight, confidence, outcome = tally.resample(slice(3))[:, 0]
        draws = draws_of_mean((confidence - outcome) / weight, weight, (-1, 1), sample)
    weight, confidence, outcome = tally.totals[:3, 0]
    gap = float(np.clip((confidence - outcome) / weight, -1, 1))
    return MetricValue(gap, draws, (-1, 1), sample.rows)


class _Worst:
    """The largest of some figures. Its lower end comes from simultaneous (max-t) limits. Its upper
    end need hold only for the true worst, so it has no correction."""

    def __init__(self) -> None:
        self._largest, self._highest = MetricValue(-math.inf), 0.0
        self._lows: list[tuple[float, float]] = []  # the centre and spread of each one's lower end
        self._errors = np.zeros(1)

    def add(self, value: MetricValue, level: float) -> None:
        self._largest = max(self._largest, value, key=lambda one: one.value)
        if value.draws is not None:
            self._highest = max(self._highest, value.estimate(level).ci_high)
            centre, spread = value.draws.low.mean(), value.draws.low.std()
            if spread > 0:
                self._lows.append((centre, spread))
                self._errors = np.maximum(self._errors, (centre - value.draws.low) / spread)

    def value(self) -> MetricValue:
        if self._largest.draws is None:
            return self._largest
        low = np.zeros_like(self._largest.draws.low)
        for centre, spread in self._lows:
            low = np.maximum(low, centre - self._errors * spread)
        high = np.full_like(low, self._highest)
        return self._largest._replace(draws=Draws(self._largest.draws.plain, low, high))
