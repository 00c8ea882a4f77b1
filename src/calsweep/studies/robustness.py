"""What a model keeps of its accuracy under other conditions, and whether its confidence follows."""

import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from calsweep.core.arrays import Floats, Indices
from calsweep.core.errors import require
from calsweep.core.monitor import Monitor
from calsweep.core.needs import OUTCOME, Fate, Needs, Traits
from calsweep.core.settings import Config, named_by
from calsweep.data.keys.slices import Slice
from calsweep.io.read.columns import text_of, texts
from calsweep.stats.metrics import by_cell
from calsweep.stats.metrics.attempts import ACCURACY_OF_ATTEMPTS, Attempts
from calsweep.stats.metrics.by_cell import CellMeans
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.means import ACCURACY, Means
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Cells
from calsweep.studies.conditions import (
    CONDITION,
    ROBUSTNESS,
    find_conditions,
    relative_accuracy,
    severity_levels,
)
from calsweep.studies.study import Study, in_order, setting

# From the sums of the weight, being right, the confidence and the outcome.
_MOVING: dict[str, Callable[[Floats], Floats]] = {
    "accuracy": operator.itemgetter(1),
    "confidence": operator.itemgetter(2),
    "gap": lambda sums: sums[2] - sums[3],
}


class _ByCondition(Statistic):
    """Sums in each condition, if those have an order."""

    name: ClassVar[str] = "conditions"

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return "correct", "confidence", "outcome"

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells | None:
        if (ordered := _ordered(plan)) is None:
            return None
        slicing, levels, of_slice = ordered
        return Cells(None, lambda keys: of_slice.take(keys.slice_codes(slicing)), len(levels))


class Robustness(Study):
    name = "robustness"

    @dataclass(frozen=True)
    class Settings:
        baseline: Any = setting(
            None, "the condition that the others are held against; null is `baseline`, or the first"
        )
        order: Any = setting(
            "auto", "conditions from mild to severe; auto orders numbers, and null nothing"
        )

    columns: ClassVar = {"condition": CONDITION}
    metrics: ClassVar = {
        "robustness": ROBUSTNESS,
        "accuracy_slope": Traits(better="higher", is_signed=True, counts=(Fate.UNANSWERED,)),
        "confidence_slope": Traits(is_signed=True),
        "gap_slope": Traits(is_signed=True, of_calibration=True),
    }
    statistics = (_ByCondition,)
    highlights = "accuracy_slope", "gap_slope"

    @classmethod
    def needs(cls, config: Config) -> Needs:
        slices = tuple(named_by(config, "condition"))
        return Needs(offers=(OUTCOME,), whole_source=True, required=("condition",), slices=slices)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        baseline, order = vars(cls.settings_in(config)).values()
        require(not isinstance(baseline, list), "robustness.baseline", "be one value")
        is_list = isinstance(order, list) and len(set(map(text_of, order))) == len(order) > 1
        demand = "be auto, null, or a list of two or more conditions, each once"
        require(is_list or order in ("auto", None), "robustness.order", demand)

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        condition = self.plan.columns["condition"][0]
        self._ordered = _ordered(self.plan)
        self._siblings: dict[Slice, tuple[Any, ...]] = {}  # alike if only their conditions differ
        self._baselines: dict[tuple[Any, ...], Slice] = {}
        for slicing in self.plan.slicings:
            if condition not in slicing.columns:
                continue
            is_filled = summary.summary.slicings[slicing.number].sizes.rows > 0
            filled, values = itertools.compress(slicing.slices, is_filled), dict(slicing.values)
            conditions = values.pop(condition)
            codes, baseline = find_conditions(conditions, is_filled, self.plan, self.settings)
            others = [texts(column).filter(is_filled).to_pylist() for column in values.values()]
            for where, code, *names in zip(filled, codes[is_filled], *others, strict=True):
                self._siblings[where] = where.model, where.by, *names
                if code == baseline:
                    self._baselines[self._siblings[where]] = where
        with_baseline = {where.model for where in self._baselines.values()}
        for model in sorted({where.model for where in self._siblings} - with_baseline):
            monitor.warn(f"No rows{self.plan.models.describe(model)} have the baseline condition.")

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        if part.slice in self._siblings:
            return {MetricKey("robustness"): self._kept(part, calibrator)}
        if self._ordered is None:
            return {}
        slicing, levels, of_slice = self._ordered
        tally = part.tally(_ByCondition.name, calibrator, len(levels))
        moving = _MOVING if self.kind.has_confidence else ["accuracy"]
        means = {name: CellMeans(part.sample, tally, _MOVING[name]) for name in moving}
        if self.plan.has_attempts:
            attempts = Attempts(part, calibrator)
            codes = of_slice.take(self.summary.all_rows.keys.slice_codes(slicing)[attempts.places])
            means["accuracy"] = CellMeans.of(attempts.sample, codes, len(levels), attempts.success)
        return {MetricKey(f"{name}_slope"): by_cell.trend(means[name], levels, 1) for name in means}

    def _accuracy(self, part: SliceView, calibrator: Calibrator) -> MetricValue:
        if self.plan.has_attempts:
            return ACCURACY_OF_ATTEMPTS.compute(Attempts(part, calibrator))
        return ACCURACY.compute(Means(part, calibrator))

    def _kept(self, part: SliceView, calibrator: Calibrator) -> MetricValue:
        if (baseline := self._baselines.get(self._siblings[part.slice])) is None:
            return MetricValue(math.nan)
        theirs = self._accuracy(self.summary.of(baseline, part.bootstrap), calibrator)
        ours = self._accuracy(part, calibrator)
        if theirs.value and baseline == part.slice:
            return MetricValue(1, is_trivial=True)
        of_baseline = self.summary.account.missing(baseline, [Fate.UNANSWERED])
        return relative_accuracy(ours, theirs).exposed(1 / (theirs.value or 1), of_baseline)


def _ordered(plan: Plan) -> tuple[int, Floats, Indices] | None:
    """Find the number of the slicing by condition, the conditions' distinct positions, and each
    slice's index into those. None if the conditions have no order."""
    column = plan.columns["condition"][0]
    slicing = next(slicing for slicing in plan.slicings if list(slicing.columns) == [column])
    places = severity_levels(slicing.values[column], plan.studies[Robustness.name].order)
    if places is None or np.isnan(places).all():
        return None
    levels = in_order(plan, "condition", places[~np.isnan(places)])
    return slicing.number, levels, levels[:-1].searchsorted(places)
