"""A job's gate: it gathers checks while figures are read, and then gives the verdicts."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep import limits
from calsweep.config import schema
from calsweep.errors import InputError
from calsweep.gate.check import RESOLVING, Check
from calsweep.gate.rules import Rule, rules_of
from calsweep.grouping.bootstrap import Sample
from calsweep.grouping.slices import Slice
from calsweep.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.results.schema import WHOLE
from calsweep.results.tables import TableRows
from calsweep.score import Calibrator

# Reads a metric of the same rows again, under other bootstrap settings.
Reread = Callable[[str, schema.Bootstrap], MetricValues]

_STATUSES = {"fail": 3, "inconclusive": 4}
_MANY_UNITS = 200  # from which Student's t is as good as normal, also far out
_REPLICATES_AT_ONCE = 10_000_000


class Subject(NamedTuple):
    """What some figures are about."""

    slice: Slice
    calibrator: Calibrator
    sample: Sample | None = None
    reread: Reread | None = None
    always_binds: bool = False

    @property
    def columns(self) -> dict[str, Any]:
        each, (name, fixed_t) = self.slice, self.calibrator
        where = {"model": each.model, "slice_by": each.by, "slice": each.value}
        return where | {"calibrator": name, "fixed_t": fixed_t}

    def rows_of(self, reading: MetricValue) -> int:
        return self.sample.rows if self.sample and reading.rows is None else reading.rows or 0


class _Pending(NamedTuple):
    subject: Subject  # without its sample, which is large
    figure: MetricKey
    check: Check
    is_skipped: bool
    units: float  # in effect; 0 if it cannot be read again
    cells: int  # that reading it again takes

    @property
    def family(self) -> tuple[object, ...]:
        """Checks that share one chance of a false fail: those of the whole, or of the slices."""
        each = self.subject.slice
        return each.model, each.is_whole, self.subject.calibrator, self.check.rule


class Gate:
    def __init__(
        self, config: schema.Config, models: int, alarms: Sequence[Rule], joint: Collection[str]
    ) -> None:
        """An alarm fails or passes, and is never inconclusive. It binds only beside rules, and a
        rule on its metric takes its place. `joint` metrics belong to several models together."""
        self._config, self._joint, self._rules = config, joint, rules_of(config.gate)
        self._alarms, ruled = {each.metric for each in alarms}, {r.metric for r in self._rules}
        self._checked = self._rules + [each for each in alarms if each.metric not in ruled]
        self._models, self._unsettled = models, range(models)
        self._unmet = {(rule, name) for rule in self._rules for name in rule.slices or [None]}
        self._pending: list[_Pending] = []
        self._lost: list[Slice] = []
        self._rows: list[dict[str, Any]] = []

    def check(self, subject: Subject, readings: MetricValues) -> None:
        each, sample, settings = subject.slice, subject.sample, self._config
        cells = max(len(readings), *settings.binning.bins)
        for rule in self._checked:
            if not (names := rule.names_for(each)):
                continue
            for figure in filter(rule.covers, readings):
                if (reading := readings[figure]).is_trivial:
                    continue
                self._unmet -= {(rule, name) for name in names}
                if reading.is_signed and rule.bound <= 0:
                    raise InputError(
                        f"gate.rules: {rule} makes no sense, as a metric with a sign is gated on "
                        "its absolute value. Give it a max above 0."
                    )
                check = Check.of(rule, reading, subject.rows_of(reading), settings.bootstrap.level)
                is_small = sample is not None and sample.has_fewer(settings.gate.min_units)
                units = sample.effective_units * check.rows / sample.rows if sample else 0
                light = subject._replace(sample=None)
                self._pending.append(
                    _Pending(light, figure, check, is_small and not each.is_whole, units, cells)
                )

    def settle(self) -> None:
        """Give the verdicts so far. No model passes a rule that has judged nothing of it."""
        judged = [each for each in self._pending if not each.is_skipped]
        sizes = collections.Counter(each.family for each in judged)
        self._rows += [self._row(each, sizes[each.family]) for each in self._pending]
        heard = {
            (subject.slice.model, check.rule, name)
            for subject, _, check, *_ in judged
            if self._binds(subject)
            for name in check.rule.names_for(subject.slice)
        }
        for model, rule in itertools.product(self._unsettled, self._rules):
            for name in rule.slices or [None]:
                if rule.metric not in self._joint and (model, rule, name) not in heard:
                    by, equals, value = (name or WHOLE).partition("=")
                    unheard = Slice(model, by, value if equals else WHOLE, None)
                    self.state(unheard, rule, None, "inconclusive")
        seen = {(each.subject.slice.name, each.check.rule) for each in self._pending}
        for each, rule in itertools.product(self._lost, self._rules):
            if rule.names_for(each) & {None, each.by} and (each.name, rule) not in seen:
                self.state(each, rule, None, "inconclusive")
        self._pending, self._lost, self._unsettled = [], [], range(0)

    def lose(self, each: Slice) -> None:
        """A slice with no row left to score. A study may yet have figures for it."""
        self._lost.append(each)

    def state(self, each: Slice, rule: Rule, value: float | None, verdict: str) -> None:
        """A binding verdict that needs no interval."""
        self._rows.append(
            Subject(each, Calibrator(self._config.gate.calibrator)).columns
            | {"metric": rule.metric, "param": rule.param, "n": 0, "value": value}
            | {"rule": rule.side, "bound": rule.bound, "verdict": verdict, "binding": True}
        )

    def excuse(self) -> set[int]:
        """Make single models' verdicts so far bind nothing. Gives those that would not pass."""
        own = [row for row in self._rows if row["model"] < self._models]
        doubted = {row["model"] for row in own if row["binding"] and row["verdict"] in _STATUSES}
        for row in own:
            row["binding"] = False
        return doubted

    def write(self, table: TableRows, source: str) -> None:
        for rule, name in sorted(self._unmet, key=str):
            raise InputError(
                f"{source}: the rule {rule} meets no figure{f' on {name}' if name else ''}. Check "
                "its param and slices against the table `metrics` of a run without it."
            )
        self.settle()
        for row in self._rows:
            table.add(**row)

    def _binds(self, subject: Subject) -> bool:
        is_chosen = subject.always_binds or subject.calibrator.name == self._config.gate.calibrator
        return is_chosen and bool(self._rules)

    def _row(self, pending: _Pending, family: int) -> dict[str, Any]:
        subject, figure, check, is_skipped, *_ = pending
        (least, greatest), rule = check.limits, check.rule
        if 0 < least < math.inf and family > 1 and not is_skipped:
            least = min(least, self._strict_excess(pending, family))
        is_clear = greatest <= 0 or figure.metric in self._alarms
        verdict = "fail" if least > 0 else "pass" if is_clear else "inconclusive"
        verdict = "skipped" if is_skipped else verdict
        return {
            **subject.columns,
            **figure._asdict(),
            "n": check.rows,
            **check.estimate._asdict(),
            "rule": rule.side,
            "bound": rule.bound,
            "absolute": check.is_signed,
            "ci_strict": check.at_excess(least) if least > -math.inf else None,
            "verdict": verdict,
            "rows_needed": check.rows_to_settle(least) if verdict == "inconclusive" else None,
            "binding": self._binds(subject),
        }

    def _strict_excess(self, pending: _Pending, family: int) -> float:
        """The least excess at 1/family of the tail's chance."""
        subject, figure, check, _, units, cells = pending
        settings = self._config.bootstrap
        chance = (1 - settings.level) / 2 / family
        least = check.least_excess(chance)
        if not (units and subject.reread) or (
            least > 0 and units >= _MANY_UNITS and check.is_resampled
        ):
            return least
        most = min(limits.RESAMPLES, _REPLICATES_AT_ONCE // cells)
        resamples = min(math.ceil(RESOLVING / chance), most) if check.is_resampled else 0
        strict = dataclasses.replace(
            settings, level=1 - 2 * chance, resamples=max(resamples, settings.resamples)
        )
        again = subject.reread(figure.metric, strict)[figure]
        return Check.of(check.rule, again, check.rows, strict.level).least_excess(chance)


def exit_status(gates: pa.Table) -> int:
    verdicts = gates["verdict"].filter(gates["binding"]).unique().to_pylist()
    return min((_STATUSES[each] for each in verdicts if each in _STATUSES), default=0)
