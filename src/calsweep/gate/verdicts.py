"""A job's gate: it gathers checks while figures are read, and then gives the verdicts."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep.core import limits
from calsweep.core.errors import InputError
from calsweep.data.keys.slices import Slice
from calsweep.gate.advice import Advice
from calsweep.gate.check import RESOLVING, Check
from calsweep.gate.missing import pull_of, pulled, worst_difference
from calsweep.gate.pooled import Pooled, Pools
from calsweep.gate.rules import WORSE_BY, Rule, has_margins
from calsweep.io.results.schema import WHOLE
from calsweep.io.results.tables import TableRows
from calsweep.stats.account import Fate
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics.estimate import Better, MetricKey, MetricValue, MetricValues
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.tally.view import SummaryView

# Computes a slice's metric from the same summary again, under a stricter bootstrap.
Recompute = Callable[[Slice, str, Bootstrap], MetricValues]

_STATUSES = {"fail": 3, "inconclusive": 4}
# The columns that tell checks apart.
_CHECK = "model", "slice_by", "slice", "calibrator", "fixed_t", *MetricKey._fields, "rule", "bound"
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
    # If they say how much worse than the baseline it is: by metric, the share that either lacks.
    unpaired: Callable[[str], float] | None = None

    @property
    def columns(self) -> dict[str, Any]:
        where, (name, fixed_t) = self.slice, self.calibrator
        columns = {"model": where.model, "slice_by": where.by, "slice": where.value}
        return columns | {"calibrator": name, "fixed_t": fixed_t}


class _Pending(NamedTuple):
    subject: Subject
    key: MetricKey
    check: Check
    only_fails: bool  # as where its slice is small
    cells: int  # the size of one replicate, if it is computed again

    @property
    def family(self) -> tuple[object, ...]:
        """Checks under one Bonferroni correction: a rule's on the whole, or on the slices."""
        where = self.subject.slice
        return where.model, where.is_whole, self.subject.calibrator, self.check.rule


class Catalogue(NamedTuple):
    """What the gate must know of metrics."""

    better: Mapping[str, Better]
    joint: Collection[str]  # they belong to several models together
    of_calibration: Collection[str]
    fates_counted: Callable[[str], Collection[Fate]]


class Gate:
    def __init__(
        self, summary: SummaryView, rules: list[Rule], alarms: Sequence[Rule], catalogue: Catalogue
    ) -> None:
        """An alarm fails or passes, and needs no more rows. It binds only beside rules, and a rule
        on its metric takes its place."""
        plan = self._plan = summary.plan
        self._settings, self._bootstrap = plan.config.gate, plan.bootstrap
        self._account, self._catalogue = summary.account, catalogue
        self._rules = [rule for rule in rules if not rule.only_fails]
        self._alarms, ruled = {rule.metric for rule in alarms}, {r.metric for r in rules}
        self._checked = rules + [rule for rule in alarms if rule.metric not in ruled]
        self._models, self._unsettled = plan.models.size, range(plan.models.size)
        self._unmet = {(rule, name) for rule in self._rules for name in rule.slices or [None]}
        self._pending: list[_Pending] = []
        self._lost: list[Slice] = []
        self._rows: list[dict[str, Any]] = []
        self.is_pooled = self._settings.slices == "pooled"
        self.pools = Pools(self._rules if self.is_pooled else [])
        self.advice = Advice(plan, summary.account)
        # The checks of a family share their stricter draws, and those of a slice their values.
        self._stricter = functools.lru_cache(1)(plan.bootstrap.stricter)
        self._recomputed = functools.lru_cache(1)(lambda recompute, *given: recompute(*given))
        for rule, name in self._unmet:
            if name and not self._judges(rule, Slice(0, name.partition("=")[0])):
                raise InputError(
                    f"gate.rules: {rule} is on rows that are picked by the truth, where even a "
                    "calibrated model has a gap. Gate their accuracy instead."
                )

    @property
    def has_margins(self) -> bool:
        return has_margins(self._rules)

    def covers(self, key: MetricKey, side: str | None = None) -> bool:
        return any(rule.covers(key) and side in (None, rule.side) for rule in self._checked)

    def check(self, subject: Subject, values: MetricValues, figures: int) -> None:
        """`figures` is how many the subject has in all."""
        where, cells = subject.slice, max(figures, *self._plan.config.binning.bins)
        is_small = self._is_small(where, subject.units)
        for rule in self._checked:
            names = rule.names_for(where) if self._judges(rule, where) else None
            if not names or (rule.side == WORSE_BY) != bool(subject.unpaired):
                continue
            for key in filter(rule.covers, values):
                if (value := values[key]).is_trivial:
                    continue
                self._unmet -= {(rule, name) for name in names}
                cannot_fire = rule not in self._rules and value.bounds[1] <= rule.bound
                only_fails = is_small or rule.only_fails or cannot_fire
                check = self._check_of(rule, subject, key.metric, value)
                self._pending.append(_Pending(subject, key, check, only_fails, cells))

    def _check_of(self, rule: Rule, subject: Subject, metric: str, value: MetricValue) -> Check:
        """With the rows that are missing at their worst."""
        rows = subject.rows if value.rows is None else value.rows
        check = Check.of(rule, value, rows, self._bootstrap)
        if check.is_signed and rule.bound <= 0:
            raise InputError(
                f"gate.rules: {rule} makes no sense, as a metric with a sign is gated on its "
                "absolute value. Give it a max above 0."
            )
        if subject.unpaired:
            missing, worst = subject.unpaired(metric), worst_difference(metric, value)
        else:
            missing = self._account.missing(subject.slice, self._catalogue.fates_counted(metric))
            least = 0 if check.is_signed else value.bounds[0]
            worst = least if rule.side == "min" else value.bounds[1]
        pull = pull_of(missing, value, self._account.scored(subject.slice))
        return check.allowing_for(pull, worst) if pull else check

    def _judges(self, rule: Rule, where: Slice) -> bool:
        is_by_truth = where.by in self._plan.slicings_by_truth
        return not (is_by_truth and rule.metric in self._catalogue.of_calibration)

    def settle(self) -> None:
        """Give the verdicts so far."""
        self._pending.sort(key=lambda pending: pending.subject.order)
        sizes = collections.Counter(pending.family for pending in self._pending)
        for pending in self._pending:
            self._rows.append(row := self._row(pending, sizes[pending.family]))
            if row["binding"]:
                where = pending.subject.slice
                is_small = self._is_small(where, pending.subject.units)
                self.advice.see(where, pending.check, row["verdict"], is_small)
        self._rows += map(self._pooled_row, self.pools.drain())
        for where, rule in [*self._unjudged_rules(), *self._unjudged_slices()]:
            self.record_verdict(where, rule, None, "inconclusive")
        self._pending, self._lost, self._unsettled = [], [], range(0)

    def _unjudged_rules(self) -> Iterator[tuple[Slice, Rule]]:
        """No model passes a rule that has judged nothing of it, or not at another model's param."""
        checked = collections.defaultdict(set)
        for subject, key, check, only_fails, _ in self._pending:
            if self._binds(subject) and not only_fails:
                for name in check.rule.names_for(subject.slice):
                    checked[subject.slice.model, check.rule, name].add(key.param)
        due: dict[object, set[Any]] = collections.defaultdict(set)
        for (_, rule, name), params in checked.items():
            due[rule, name] |= params if self._plan.config.data.due == "all" else set()
        of_models = (rule for rule in self._rules if rule.metric not in self._catalogue.joint)
        for model, rule in itertools.product(self._unsettled, of_models):
            for name in rule.slices or [None]:
                own = checked.get((model, rule, name))
                by, equals, value = (name or WHOLE).partition("=")
                for param in sorted(due[rule, name] - own - {None}) if own else [rule.param]:
                    yield Slice(model, by, value if equals else WHOLE), rule._replace(param=param)

    def _unjudged_slices(self) -> Iterator[tuple[Slice, Rule]]:
        seen = {(subject.slice.name, check.rule) for subject, _, check, *_ in self._pending}
        for where, rule in itertools.product(dict.fromkeys(self._lost), self._rules):
            is_due = rule.names_for(where) & {None, where.by} and self._judges(rule, where)
            if is_due and (where.name, rule) not in seen:
                yield where, rule

    def note_empty_slice(self, where: Slice) -> None:
        """Note a slice with no row left to score. A study may still have figures for it."""
        self._lost.append(where)

    def note_missing_slice(self, where: Slice) -> None:
        """Note a slice that only the baseline has."""
        if where.name in self._account.absences:  # then it is an empty slice, for every rule
            return
        for rule in self._rules:
            is_due = rule.side == WORSE_BY and rule.names_for(where) & {None, where.by}
            if is_due and self._judges(rule, where):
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
        yield from self.advice.warnings(verdicts)

    def write(self, table: TableRows, source: str) -> None:
        for rule, name in sorted(self._unmet, key=str):
            raise InputError(
                f"{source}: the rule {rule} matches no result{f' on {name}' if name else ''}. "
                "Check its param and slices against the table `metrics` of a run without it."
            )
        self.settle()
        for row in self._rows:
            table.add(**row)

    def doubt_where_unlike(self, other: "Gate") -> bool:
        """Make inconclusive the checks on which another reading of the rows disagrees, if any."""
        self.settle()
        theirs = {tuple(map(row.get, _CHECK)): row["verdict"] for row in other._rows}
        unlike = [
            row
            for row in self._rows
            if row["verdict"] in ("pass", "fail")
            and theirs.get(tuple(map(row.get, _CHECK)), row["verdict"]) != row["verdict"]
        ]
        for row in unlike:
            row |= {"verdict": "inconclusive", "rows_needed": None}
        return any(row["binding"] for row in unlike)

    def _is_small(self, where: Slice, units: int) -> bool:
        return 0 < units < self._settings.min_units and not where.is_whole

    def _binds(self, subject: Subject) -> bool:
        is_chosen = subject.always_binds or subject.calibrator.name == self._settings.calibrator
        return is_chosen and bool(self._rules)

    def _row(self, pending: _Pending, family: int) -> dict[str, Any]:
        subject, key, check, only_fails, _ = pending
        (least, greatest), rule = check.limits, check.rule
        if 0 < least < math.inf and family > 1:
            least = min(least, self._strict_excess(pending, family))
        may_pool = self.is_pooled and rule.can_pool(subject.slice)
        # What a check is called that is neither shown to pass nor to fail.
        open_verdict = (
            "pooled" if may_pool and not math.isnan(check.estimate.value) else "inconclusive"
        )
        open_verdict = (
            "skipped" if only_fails else "pass" if key.metric in self._alarms else open_verdict
        )
        if least > 0:
            verdict = "fail"
        elif greatest <= 0:
            verdict = "skipped" if only_fails else "pass"
        else:
            verdict = "inconclusive" if check.fails_at_worst else open_verdict
        can_settle = verdict == open_verdict == "inconclusive"
        is_absolute = bool(subject.unpaired) and self._catalogue.better[key.metric] is None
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
        missing = self._account.missing(Slice(where.model))
        estimate = estimate._replace(ci_high=pulled(estimate.ci_high, missing, 1))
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
