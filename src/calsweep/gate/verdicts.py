"""A job's gate: it gathers checks while figures are read, and then gives the verdicts."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep import limits
from calsweep.bootstrap import Bootstrap
from calsweep.errors import InputError
from calsweep.gate.advice import Advice
from calsweep.gate.check import RESOLVING, Check
from calsweep.gate.pooled import Pooled, Pools
from calsweep.gate.rules import MEANS, WORSE_BY, Rule, has_margins, rules_of
from calsweep.keys.slices import Slice
from calsweep.metrics.estimate import Better, MetricKey, MetricValues
from calsweep.plan import Plan
from calsweep.results.schema import WHOLE
from calsweep.results.tables import TableRows
from calsweep.summary.rows import Calibrator

# Computes a slice's metric from the same summary again, under a stricter bootstrap.
Recompute = Callable[[Slice, str, Bootstrap], MetricValues]

_STATUSES = {"fail": 3, "inconclusive": 4}
_MANY_UNITS = 200  # from which Student's t is close to normal, even in the far tail
_REPLICATES_AT_ONCE = 10_000_000


class Subject(NamedTuple):
    """What some figures are about."""

    slice: Slice
    calibrator: Calibrator
    recompute: Recompute | None = None
    always_binds: bool = False
    order: float = math.inf  # in the tables
    rows: int = 0  # like the next two, 0 if the figures come without their sample
    units: int = 0
    effective_units: float = 0
    is_worsening: bool = False  # whether they say how much worse than the baseline it is
    left_out: float = 0  # then the share of the baseline's weight that it has no rows for

    @property
    def columns(self) -> dict[str, Any]:
        where, (name, fixed_t) = self.slice, self.calibrator
        columns = {"model": where.model, "slice_by": where.by, "slice": where.value}
        return columns | {"calibrator": name, "fixed_t": fixed_t}


class _Pending(NamedTuple):
    subject: Subject
    key: MetricKey
    check: Check
    is_skipped: bool
    cells: int  # the size of one replicate, if it is computed again

    @property
    def family(self) -> tuple[object, ...]:
        """Checks under one Bonferroni correction: a rule's on the whole, or on the slices."""
        where = self.subject.slice
        return where.model, where.is_whole, self.subject.calibrator, self.check.rule


class Gate:
    def __init__(
        self,
        plan: Plan,
        alarms: Sequence[Rule],
        joint: Collection[str],
        better: Mapping[str, Better],
    ) -> None:
        """An alarm fails or passes, and is never inconclusive. It binds only beside rules, and a
        rule on its metric takes its place. `joint` metrics belong to several models together."""
        self._settings, self._bootstrap, self._joint = plan.config.gate, plan.bootstrap, joint
        self._rules, self._most_bins = rules_of(self._settings), max(plan.config.binning.bins)
        self._alarms, ruled = {rule.metric for rule in alarms}, {r.metric for r in self._rules}
        self._checked = self._rules + [rule for rule in alarms if rule.metric not in ruled]
        self._models, self._unsettled = plan.models.size, range(plan.models.size)
        self._unmet = {(rule, name) for rule in self._rules for name in rule.slices or [None]}
        self._pending: list[_Pending] = []
        self._lost: list[Slice] = []
        self._rows: list[dict[str, Any]] = []
        self._better, self.is_pooled = better, self._settings.slices == "pooled"
        self.pools = Pools(self._rules if self.is_pooled else [])
        self.advice = Advice(plan)
        # The checks of a family share their stricter draws, and those of a slice their values.
        self._stricter = functools.lru_cache(1)(plan.bootstrap.stricter)
        self._recomputed = functools.lru_cache(1)(lambda recompute, *given: recompute(*given))

    @property
    def has_margins(self) -> bool:
        return has_margins(self._rules)

    def covers(self, key: MetricKey, side: str | None = None) -> bool:
        return any(rule.covers(key) and side in (None, rule.side) for rule in self._checked)

    def check(self, subject: Subject, values: MetricValues, figures: int) -> None:
        """`figures` is how many the subject has in all."""
        where, cells = subject.slice, max(figures, self._most_bins)
        is_small = self._is_small(where, subject.units)
        for rule in self._checked:
            names = rule.names_for(where)
            if not names or (rule.side == WORSE_BY) != subject.is_worsening:
                continue
            for key in filter(rule.covers, values):
                if (value := values[key]).is_trivial:
                    continue
                self._unmet -= {(rule, name) for name in names}
                rows = subject.rows if value.rows is None else value.rows
                check = Check.of(rule, value, rows, self._bootstrap)
                if check.is_signed and rule.bound <= 0:
                    raise InputError(
                        f"gate.rules: {rule} makes no sense, as a metric with a sign is gated on "
                        "its absolute value. Give it a max above 0."
                    )
                if subject.left_out:
                    # Except in a mean, a row can also cancel or add to the other rows' error.
                    worst = value.bounds[1] * (1 if key.metric in MEANS else 2)
                    check = check.allowing_for(subject.left_out, worst)
                cannot_fire = rule not in self._rules and value.bounds[1] <= rule.bound
                self._pending.append(_Pending(subject, key, check, is_small or cannot_fire, cells))

    def settle(self) -> None:
        """Give the verdicts so far. No model passes a rule that has judged nothing of it."""
        self._pending.sort(key=lambda pending: pending.subject.order)
        judged = [pending for pending in self._pending if not pending.is_skipped]
        sizes = collections.Counter(pending.family for pending in judged)
        for pending in self._pending:
            self._rows.append(row := self._row(pending, sizes[pending.family]))
            if row["binding"]:
                where, units = pending.subject.slice, pending.subject.units
                is_small, left_out = self._is_small(where, units), pending.subject.left_out
                self.advice.see(where, pending.check, row["verdict"], is_small, left_out)
        self._rows += map(self._pooled_row, self.pools.drain())
        checked = {
            (subject.slice.model, check.rule, name)
            for subject, _, check, *_ in judged
            if self._binds(subject)
            for name in check.rule.names_for(subject.slice)
        }
        for model, rule in itertools.product(self._unsettled, self._rules):
            for name in rule.slices or [None]:
                if rule.metric not in self._joint and (model, rule, name) not in checked:
                    by, equals, value = (name or WHOLE).partition("=")
                    unchecked = Slice(model, by, value if equals else WHOLE)
                    self.record_verdict(unchecked, rule, None, "inconclusive")
        seen = {(subject.slice.name, check.rule) for subject, _, check, *_ in self._pending}
        for where, rule in itertools.product(self._lost, self._rules):
            if rule.names_for(where) & {None, where.by} and (where.name, rule) not in seen:
                self.record_verdict(where, rule, None, "inconclusive")
        self._pending, self._lost, self._unsettled = [], [], range(0)

    def note_empty_slice(self, where: Slice) -> None:
        """Note a slice with no row left to score. A study may still have figures for it."""
        self._lost.append(where)

    def note_missing_slice(self, where: Slice, units: int) -> None:
        """Note a slice that only the baseline has."""
        for rule in self._rules:
            is_due = rule.side == WORSE_BY and rule.names_for(where) & {None, where.by}
            if is_due and not self._is_small(where, units):
                self.record_verdict(where, rule, None, "inconclusive")

    def record_verdict(self, where: Slice, rule: Rule, value: float | None, verdict: str) -> None:
        """Record a binding verdict that needs no interval."""
        self._rows.append(
            Subject(where, Calibrator(self._settings.calibrator)).columns
            | {"metric": rule.metric, "param": rule.param, "n": 0, "value": value}
            | {"rule": rule.side, "bound": rule.bound, "verdict": verdict, "binding": True}
        )

    def make_advisory(self) -> set[int]:
        """Make the verdicts on single models non-binding. Returns the models that did not pass."""
        of_models = [row for row in self._rows if row["model"] < self._models]
        doubted = {
            row["model"] for row in of_models if row["binding"] and row["verdict"] in _STATUSES
        }
        for row in of_models:
            row["binding"] = False
        return doubted

    def warnings(self) -> Iterator[str]:
        """Call it after `settle`."""
        verdicts = collections.defaultdict(set)
        binding = [row for row in self._rows if row["binding"]]
        for row in binding:
            if row["verdict"] != "skipped":
                verdicts[row["model"]].add(row["verdict"])
        ruled = [row for row in binding if row["metric"] not in self._alarms]
        yield from self.advice.warnings(verdicts)
        yield from self.advice.of_absent_checks(verdicts, ruled)

    def write(self, table: TableRows, source: str) -> None:
        for rule, name in sorted(self._unmet, key=str):
            raise InputError(
                f"{source}: the rule {rule} matches no result{f' on {name}' if name else ''}. "
                "Check its param and slices against the table `metrics` of a run without it."
            )
        self.settle()
        for row in self._rows:
            table.add(**row)

    def _is_small(self, where: Slice, units: int) -> bool:
        return 0 < units < self._settings.min_units and not where.is_whole

    def _binds(self, subject: Subject) -> bool:
        is_chosen = subject.always_binds or subject.calibrator.name == self._settings.calibrator
        return is_chosen and bool(self._rules)

    def _row(self, pending: _Pending, family: int) -> dict[str, Any]:
        subject, key, check, is_skipped, *_ = pending
        (least, greatest), rule = check.limits, check.rule
        if 0 < least < math.inf and family > 1 and not is_skipped:
            least = min(least, self._strict_excess(pending, family))
        is_clear = greatest <= 0 or key.metric in self._alarms
        verdict = "fail" if least > 0 else "pass" if is_clear else "inconclusive"
        verdict = "skipped" if is_skipped else verdict
        may_pool = self.is_pooled and rule.can_pool(subject.slice)
        if verdict == "inconclusive" and may_pool and not math.isnan(check.estimate.value):
            verdict = "pooled"
        # More rows make up for none that the baseline has and this model lacks.
        can_settle = verdict == "inconclusive" and not subject.left_out
        is_absolute = subject.is_worsening and self._better[key.metric] is None
        return {
            **subject.columns,
            **key._asdict(),
            "n": check.rows,
            **check.estimate._asdict(),
            "rule": rule.side,
            "bound": rule.bound,
            "absolute": check.is_signed or is_absolute,
            "ci_strict": check.at_excess(least) if least > -math.inf else None,
            "verdict": verdict,
            "rows_needed": check.rows_to_settle(least) if can_settle else None,
            "binding": self._binds(subject) and verdict != "pooled",
        }

    def _pooled_row(self, pooled: Pooled) -> dict[str, Any]:
        """It has no lower limit, so it cannot fail."""
        where, calibrator, key, rule, rows, estimate = pooled
        subject = Subject(where, calibrator)
        return {
            **subject.columns,
            **key._asdict(),
            "n": rows,
            **estimate._asdict(),
            "rule": rule.side,
            "bound": rule.bound,
            "absolute": False,
            "verdict": "pass" if estimate.ci_high <= rule.bound else "inconclusive",
            "binding": self._binds(subject),
        }

    def _strict_excess(self, pending: _Pending, family: int) -> float:
        """The lower limit of the excess, with Bonferroni's correction for `family` checks."""
        subject, key, check, _, cells = pending
        chance = self._bootstrap.tail / family
        least = check.least_excess(chance)
        units = subject.effective_units * check.rows / max(1, subject.rows)
        is_settled = least > 0 and units >= _MANY_UNITS and check.is_resampled
        if is_settled or not (units and subject.recompute):
            return least
        most = min(limits.RESAMPLES, _REPLICATES_AT_ONCE // cells)
        resamples = min(math.ceil(RESOLVING / chance), most) if check.is_resampled else 0
        strict = self._stricter(1 - 2 * chance, max(resamples, self._bootstrap.resamples))
        again = self._recomputed(subject.recompute, subject.slice, key.metric, strict)[key]
        return Check.of(check.rule, again, check.rows, strict).least_excess(chance)


def exit_status(gates: pa.Table) -> int:
    verdicts = gates["verdict"].filter(gates["binding"]).unique().to_pylist()
    return min((_STATUSES[name] for name in verdicts if name in _STATUSES), default=0)
