"""A job's figures, each reduced against the rules that cover it. `verdicts.py` judges them."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from calsweep.core.errors import InputError
from calsweep.core.needs import CONFIDENCE, ORDER
from calsweep.data.keys.slices import Slice
from calsweep.gate.check import Check, pull_of, worst_difference, worst_ratio
from calsweep.gate.looks import Looks
from calsweep.gate.pooled import Pools
from calsweep.gate.rules import WORSE_BY, Rule, Ruling
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.figures import Figures, Remeasure, key_columns
from calsweep.stats.metrics import METRICS, compute
from calsweep.stats.metrics.binned import ECE
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.statistics.view import SummaryView
from calsweep.stats.summary.rows import Calibrator

_Again = Callable[[str, Bootstrap], MetricValues]  # a `Remeasure` of one slice


class Subject(NamedTuple):
    """The slice and the calibrator that some checks are on."""

    slice: Slice
    calibrator: Calibrator
    always_binds: bool = False
    again: Remeasure | None = None  # for the engine, if the gate asks for stricter draws
    order: float = math.inf  # in the tables
    rows: int = 0  # like the next two, 0 if the figures come without their sample
    units: int = 0
    effective_units: float = 0


class PendingCheck(NamedTuple):
    """A check that has no verdict yet."""

    subject: Subject
    key: MetricKey
    check: Check
    only_fails: bool  # as where its slice is small
    cells: int  # the size of one replicate, if it is measured again

    @property
    def family(self) -> tuple[object, ...]:
        """Checks under one Bonferroni correction: a rule's on the whole, or on the slices."""
        where = self.subject.slice
        return where.model, where.is_whole, self.subject.calibrator, self.check.rule


class Checks:
    """All that the gate needs of a job's figures. Their draws would be too many to keep."""

    def __init__(self, summary: SummaryView) -> None:
        self._summary, plan = summary, summary.plan
        self.plan, self.account = plan, summary.account
        rules, alarms = plan.gate.rules, plan.gate.alarms
        self.rules = [rule for rule in rules if not rule.only_fails]
        self.alarms = {rule.metric for rule in alarms}
        ruled = {rule.metric for rule in rules}
        self._checked = [*rules, *(rule for rule in alarms if rule.metric not in ruled)]
        models = range(plan.models.size)
        due = (rule for rule in self.rules if not all(self.spares(model, rule) for model in models))
        self._unmet = {(rule, name) for rule in due for name in rule.slices or [None]}
        self.pending: list[PendingCheck] = []
        self.outright: list[Ruling] = []
        self.pools = Pools(self.rules if plan.gate.is_pooled else [], self._looks_of_a_pool)
        # The models whose confidence is not shown to tell one outcome from the other.
        self.uninformative: list[int] = []
        for rule, name in self._unmet:
            if name and not self.applies(rule, Slice(0, name.partition("=")[0])):
                raise InputError(
                    f"gate.rules: {rule} is on rows that are picked by the truth, where even a "
                    "calibrated model has a gap. Gate their accuracy instead."
                )

    def covers(self, key: MetricKey, side: str | None = None) -> bool:
        return any(rule.covers(key) and side in (None, rule.side) for rule in self._checked)

    def applies(self, rule: Rule, where: Slice) -> bool:
        """Whether a rule applies. None on calibration does to rows that are picked by the truth."""
        is_by_truth = where.by in self.plan.slicings_by_truth
        return not (is_by_truth and self.plan.traits_of(rule.metric).of_calibration)

    def spares(self, model: int, rule: Rule) -> bool:
        """Whether a rule is on a confidence, and the model is a judge that gives none."""
        needs = METRICS[rule.metric].needs if rule.metric in METRICS else ()
        is_of_confidence = rule.metric == "temperature" or not {CONFIDENCE, ORDER}.isdisjoint(needs)
        return is_of_confidence and bool(self.plan.evaluated.reader.gives_no_confidence[model])

    def is_due(self, rule: Rule, where: Slice) -> bool:
        """Whether a rule asks for a verdict on each slice of this one's slicing."""
        is_named = bool(rule.names_for(where) & {None, where.by})
        return is_named and self.applies(rule, where) and not self.spares(where.model, rule)

    def is_small(self, subject: Subject) -> bool:
        units = subject.units * self.account.rows_a_label(subject.slice)
        return 0 < units < self.plan.gate.min_units and not subject.slice.is_whole

    def add(self, figures: Figures) -> None:
        """Check the figures against every rule that covers them."""
        where, calibrator, values, sample = figures[:4]
        if figures.is_of_periods:
            return
        self._note_separation(figures)
        gated = {key: value for key, value in values.items() if self.covers(key)}
        if not gated:
            return
        sizes = (sample.rows, sample.units, sample.effective_units) if sample else (0, 0, 0)
        numbers = key_columns(where, calibrator, figures.place)["order"], *sizes
        if isinstance(where, Slice):
            self._add_slice(figures, where, gated, numbers)
        else:
            for at, (one, *own) in enumerate(zip(where, *numbers, strict=True)):
                of_one = {key: value.at(at) for key, value in gated.items()}
                self._add_slice(figures, one, of_one, own)

    def add_missing_slice(self, where: Slice) -> None:
        """Leave the margins inconclusive on a slice that only the baseline has."""
        if where.name in self.account.absences or self.account.absent_outside(where) == 1:
            return  # it is left inconclusive with the empty slices
        for rule in self.rules:
            if rule.side == WORSE_BY and self.is_due(rule, where):
                self.outright.append(Ruling(where, rule, "inconclusive"))

    def require_a_result_for_each_rule(self) -> None:
        if self._unmet:
            rule, name = min(self._unmet, key=str)
            place = f" on {name}" if name else ""
            raise InputError(
                f"{self.plan.source.name}: the rule {rule} matches no result{place}. Check its "
                "param and slices against the table `metrics` of a run without it."
            )

    def _note_separation(self, figures: Figures) -> None:
        where, separation = figures.where, figures.values.get(MetricKey("separation"))
        if not (separation and isinstance(where, Slice) and figures.unpaired is None):
            return
        is_judged = where.is_whole and figures.calibrator.name == self.plan.gate.calibrator
        if is_judged and separation.estimate(self.plan.bootstrap.level).ci_low <= 0:
            self.uninformative.append(where.model)

    def _add_slice(self, figures: Figures, where: Slice, values: MetricValues, sizes: Any) -> None:
        subject = Subject(where, figures.calibrator, figures.always_binds, figures.again, *sizes)
        cells = max(len(figures.values), *self.plan.binning.bins)
        again = figures.again and functools.cache(functools.partial(figures.again, where))
        for rule in self._checked:
            names = rule.names_for(where) if self.applies(rule, where) else None
            if not names or (rule.side == WORSE_BY) != (figures.unpaired is not None):
                continue
            for key, value in values.items():
                if not rule.covers(key) or value.is_trivial:
                    continue
                self._unmet -= {(rule, name) for name in names}
                cannot_fire = rule not in self.rules and value.bounds[1] <= rule.bound
                only_fails = self.is_small(subject) or rule.only_fails or cannot_fire
                check = self._check(rule, subject, key, value, figures.unpaired, again)
                self.pending.append(PendingCheck(subject, key, check, only_fails, cells))

    def _check(
        self,
        rule: Rule,
        subject: Subject,
        key: MetricKey,
        value: MetricValue,
        unpaired: Mapping[str, float] | None,
        again: _Again | None,
    ) -> Check:
        """Check one value, with the rows that are missing at their worst."""
        rows = subject.rows if value.rows is None else value.rows
        if self.plan.has_judge:  # only more true labels would settle it
            rows = min(rows, subject.rows or rows)
        traits = self.plan.traits_of(rule.metric)
        units = subject.effective_units * rows / subject.rows if subject.rows else rows
        looks = self._looks(subject.slice, units, key, value, again)
        check = Check.of(rule, value, traits, rows, self.plan.bootstrap, looks)
        if check.is_signed and rule.bound <= 0:
            raise InputError(
                f"gate.rules: {rule} makes no sense, as a metric with a sign is gated on its "
                "absolute value. Give it a max above 0."
            )
        if unpaired is not None:
            missing, worst = unpaired[rule.metric], worst_difference(traits, value)
        else:
            missing = self.account.missing(subject.slice, traits.counts)
            least = 0 if check.is_signed else value.bounds[0]
            worst = least if rule.side == "min" else value.bounds[1]
        pull = pull_of(missing, value, self.account.scored(subject.slice))
        if pull and value.expected is not None:
            pull, worst = worst_ratio(missing, value.expected, check)
        return check.allowing_for(pull, worst) if pull else check

    def _looks(
        self, where: Slice, units: float, key: MetricKey, value: MetricValue, again: _Again | None
    ) -> Looks | None:
        """Gather what a figure's interval is stretched by, if the gate is run often."""
        plan = self.plan
        if not (plan.gate.looks_often and value.draws):
            return None
        looks = Looks(plan.bootstrap.tail, units)
        usual = value.estimate(plan.bootstrap.level).stderr
        if not plan.periods or plan.traits_of(key.metric).is_flag:
            return looks
        periods = self._summary.effective_periods(where) if again else 0
        if not (again and periods > 1 and usual > 0):
            return looks._replace(periods=periods)
        by_period = again(key.metric, plan.periods.as_units)[key].draws
        assert by_period
        # Replicates of m periods show only (m − 1)/(m + 1) of the variance.
        spread = by_period.plain.std() * math.sqrt((periods + 1) / (periods - 1)) / usual
        return looks._replace(periods=periods, spread=float(np.nan_to_num(spread, nan=np.inf)))

    def _looks_of_a_pool(self, model: int, calibrator: Calibrator, key: MetricKey) -> Looks | None:
        """Give those of the whole model's ECE."""
        if not self.plan.gate.looks_often:
            return None
        whole, of_ece = Slice(model, code=model), key._replace(metric="ece")

        def again(name: str, bootstrap: Bootstrap) -> MetricValues:
            return compute.of_slice(self._summary.of(whole, bootstrap), calibrator, {name: ECE})

        value = again("ece", self.plan.bootstrap)[of_ece]
        units = self._summary.of(whole).sample.effective_units
        return self._looks(whole, units, of_ece, value, again)
