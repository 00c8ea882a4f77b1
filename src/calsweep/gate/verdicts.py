"""From a job's checks to its verdicts. Nothing here measures: see `Verdicts.doubts`.

"The gate on many slices" in docs/methods.md describes the correction for many checks.
"""

import collections
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep.core import limits
from calsweep.data.keys.slices import Slice
from calsweep.gate.advice import Advice
from calsweep.gate.check import RESOLVING, Check, pulled
from calsweep.gate.checks import Checks, PendingCheck, Subject
from calsweep.gate.pooled import Pooled
from calsweep.gate.rules import WORSE_BY, Rule, Ruling
from calsweep.io.results.schema import WHOLE
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.figures import key_columns
from calsweep.stats.metrics.detection import DETECTION
from calsweep.stats.metrics.estimate import Estimate, MetricKey, MetricValue
from calsweep.stats.summary.rows import Calibrator

_STATUSES = {"fail": 3, "inconclusive": 4}
# The columns that tell checks apart.
_CHECK = "model", "slice_by", "slice", "calibrator", "fixed_t", *MetricKey._fields, "rule", "bound"
_MANY_UNITS = 200  # from which Student's t is close to normal, even in the far tail
_REPLICATES_AT_ONCE = 10_000_000


class Doubt(NamedTuple):
    """A check that fails alone, and needs stricter draws to show that it does in its family."""

    number: int  # among the pending checks
    pending: PendingCheck
    chance: float  # its error rate, with Bonferroni's correction
    resamples: int


class Verdicts:
    """The rows of the table `gates`."""

    def __init__(self, checks: Checks) -> None:
        self._checks, self._plan = checks, checks.plan
        self._advice = Advice(checks.plan, checks.account)
        self._least: dict[int, float] = {}  # by pending check: the corrected limit of its excess
        self._is_first_round = True
        self.rows: list[dict[str, Any]] = []

    def doubts(self) -> Iterator[Doubt]:
        """Correct the pending checks for their number, and yield those that their draws cannot
        settle. The caller measures each again, and hands the result to `resolve`."""
        usual, pending = self._plan.bootstrap, self._checks.pending
        pending.sort(key=lambda one: one.subject.order)
        sizes = collections.Counter(one.family for one in pending)
        for number, one in enumerate(pending):
            subject, check = one.subject, one.check
            if not (0 < check.limits[0] < math.inf and (sizes[one.family] > 1 or check.looks)):
                continue
            if check.looks:
                self._least[number] = check.least_excess_over_looks(sizes[one.family])
                if subject.again and self._plan.traits_of(one.key.metric).is_flag:
                    chance = check.looks.chance_of_a_test(sizes[one.family])
                    yield Doubt(number, one, chance, usual.resamples)
                continue
            chance = usual.tail / sizes[one.family]
            least = self._least[number] = check.least_excess(chance)
            units = subject.effective_units * check.rows / max(1, subject.rows)
            is_settled = least > 0 and units >= _MANY_UNITS and check.is_resampled
            if units and subject.again and not is_settled:
                most = min(limits.RESAMPLES, _REPLICATES_AT_ONCE // one.cells)
                resamples = min(math.ceil(RESOLVING / chance), most) if check.is_resampled else 0
                yield Doubt(number, one, chance, max(resamples, usual.resamples))

    def resolve(self, doubt: Doubt, value: MetricValue, strict: Bootstrap) -> None:
        """Take a doubted check's limit from its value under the stricter bootstrap."""
        rule, rows = doubt.pending.check[:2]
        check = Check.of(rule, value, self._plan.traits_of(rule.metric), rows, strict)
        self._least[doubt.number] = check.least_excess(doubt.chance)

    def settle(self) -> None:
        """Give the verdicts on all checks so far, once their doubts have been resolved."""
        checks = self._checks
        self.rows += map(self._outright_row, checks.outright)
        for number, pending in enumerate(checks.pending):
            row = self._row(pending, self._least.get(number, math.inf))
            self.rows.append(row)
            if row["binding"]:
                subject = pending.subject
                is_small = checks.is_small(subject)
                self._advice.see(subject.slice, pending.check, row["verdict"], is_small)
        self.rows += map(self._pooled_row, checks.pools.drain())
        if self._is_first_round:
            for where, rule in [*self._unjudged_rules(), *self._unjudged_slices()]:
                self.rows.append(self._outright_row(Ruling(where, rule, "inconclusive")))
        self._withdraw_rows_needed()
        checks.pending, checks.outright = [], []
        self._least, self._is_first_round = {}, False

    def _withdraw_rows_needed(self) -> None:
        """Give no `rows_needed` for a model whose log has raised an alarm.

        The estimate takes later periods to be like those so far. After a change they are not, and
        the spread between periods, which sets the interval's width, is the change itself.
        """
        if not self._plan.periods:
            return
        fitted = operator.itemgetter("model", "calibrator", "fixed_t")
        alarms = (row for row in self.rows if row["metric"] in self._checks.alarms)
        changed = {fitted(row) for row in alarms if row["verdict"] == "fail"}
        for row in self.rows:
            if fitted(row) in changed:
                row["rows_needed"] = None

    def make_advisory(self) -> set[int]:
        """Make the verdicts on single models non-binding. Returns the models that did not pass."""
        doubted = set()
        for row in self.rows:
            if row["model"] < self._plan.models.size:
                if row["binding"] and row["verdict"] in _STATUSES:
                    doubted.add(row["model"])
                row["binding"] = False
        return doubted

    def doubt_where_unlike(self, other: "Verdicts") -> bool:
        """Make inconclusive the checks on which another reading of the rows disagrees.

        Returns whether any of them binds.
        """
        theirs = {tuple(map(row.get, _CHECK)): row["verdict"] for row in other.rows}
        binds = False
        for row in self.rows:
            their_verdict = theirs.get(tuple(map(row.get, _CHECK)), row["verdict"])
            if row["verdict"] in ("pass", "fail") and their_verdict != row["verdict"]:
                row |= {"verdict": "inconclusive", "rows_needed": None}
                binds = binds or row["binding"]
        return binds

    def warnings(self) -> Iterator[str]:
        """Word what the binding verdicts do not show."""
        verdicts = collections.defaultdict(set)
        for row in self.rows:
            if row["binding"] and row["verdict"] != "skipped":
                verdicts[row["model"]].add(row["verdict"])
        return self._advice.warnings(verdicts, self._checks.uninformative)

    def _unjudged_rules(self) -> Iterator[tuple[Slice, Rule]]:
        """Find the rules that have judged nothing of a model, or not at another model's param."""
        checked = collections.defaultdict(set)
        for subject, key, check, only_fails, _ in self._checks.pending:
            if self._binds(subject) and not only_fails:
                for name in check.rule.names_for(subject.slice):
                    checked[subject.slice.model, check.rule, name].add(key.param)
        due: dict[object, set[Any]] = collections.defaultdict(set)
        for (_, rule, name), params in checked.items():
            due[rule, name] |= params if self._plan.owes_all else set()
        of_models = (r for r in self._checks.rules if not self._plan.traits_of(r.metric).is_joint)
        for model, rule in itertools.product(range(self._plan.models.size), of_models):
            if self._checks.spares(model, rule):
                continue
            for name in rule.slices or [None]:
                own = checked.get((model, rule, name))
                by, equals, value = (name or WHOLE).partition("=")
                for param in sorted(due[rule, name] - own - {None}) if own else [rule.param]:
                    yield Slice(model, by, value if equals else WHOLE), rule._replace(param=param)

    def _unjudged_slices(self) -> Iterator[tuple[Slice, Rule]]:
        """Find the slices with no row left to score, unless a study had figures for them."""
        checks = self._checks
        seen = {(one.subject.slice.name, one.check.rule) for one in checks.pending}
        empty = dict.fromkeys(checks.account.empty_slices())
        of_outside = [rule for rule in checks.rules if rule.metric in DETECTION]
        sources = (where for where in checks.account.absent_sources() if where not in empty)
        pairs = *itertools.product(empty, checks.rules), *itertools.product(sources, of_outside)
        for where, rule in pairs:
            if checks.is_due(rule, where) and (where.name, rule) not in seen:
                yield where, rule

    def _binds(self, subject: Subject) -> bool:
        is_chosen = subject.always_binds or subject.calibrator.name == self._plan.gate.calibrator
        return is_chosen and bool(self._checks.rules)

    def _undecided(self, pending: PendingCheck) -> str:
        """Name the verdict of a check that is neither shown to pass nor to fail."""
        rule, estimate = pending.check.rule, pending.check.estimate
        if pending.only_fails:
            return "skipped"
        if rule.metric in self._checks.alarms:
            return "pass"
        can_pool = rule.can_pool(pending.subject.slice, self._plan.traits_of(rule.metric))
        if self._plan.gate.is_pooled and can_pool and not math.isnan(estimate.value):
            return "pooled"
        return "inconclusive"

    def _row(self, pending: PendingCheck, corrected: float) -> dict[str, Any]:
        """Judge a check. `corrected` is the lower limit of its excess in its family, or inf."""
        subject, key, check, only_fails, _ = pending
        least, greatest = check.limits
        least, undecided = min(least, corrected), self._undecided(pending)
        if least > 0:
            verdict = "fail"
        elif greatest <= 0:
            verdict = "skipped" if only_fails else "pass"
        else:
            verdict = "inconclusive" if check.fails_at_worst else undecided
        can_settle = verdict == undecided == "inconclusive"
        is_margin = check.rule.side == WORSE_BY
        is_of_sizes = is_margin and self._plan.traits_of(key.metric).better == "zero"
        return _start_of_row(subject, key, check.rule, check.rows, check.estimate) | {
            "absolute": check.is_signed or is_of_sizes,
            "ci_strict": check.at_excess(least) if least > -math.inf else None,
            "verdict": verdict,
            "rows_needed": check.rows_to_settle(least) if can_settle else None,
            "binding": self._binds(subject) and verdict != "pooled",
        }

    def _pooled_row(self, pooled: Pooled) -> dict[str, Any]:
        """Judge a pool. It has no lower limit, so it cannot fail."""
        where, calibrator, key, rule, rows, estimate = pooled
        subject = Subject(where, calibrator)
        missing = self._checks.account.missing(Slice(where.model))
        estimate = estimate._replace(ci_high=pulled(estimate.ci_high, missing, 1))
        return _start_of_row(subject, key, rule, rows, estimate) | {
            "absolute": False,
            "verdict": "pass" if estimate.ci_high <= rule.bound else "inconclusive",
            "binding": self._binds(subject),
        }

    def _outright_row(self, outright: Ruling) -> dict[str, Any]:
        where, rule, verdict, value = outright
        subject = Subject(where, Calibrator(self._plan.gate.calibrator))
        key = MetricKey(rule.metric, param=rule.param)
        row = _start_of_row(subject, key, rule, 0, Estimate(value))
        return row | {"verdict": verdict, "binding": True}


def _start_of_row(
    subject: Subject, key: MetricKey, rule: Rule, rows: int, estimate: Estimate
) -> dict[str, Any]:
    columns = key_columns(subject.slice, subject.calibrator) | key._asdict() | estimate._asdict()
    return columns | {"n": rows, "rule": rule.side, "bound": rule.bound}


def exit_status(gates: pa.Table) -> int:
    verdicts = gates["verdict"].filter(gates["binding"]).unique().to_pylist()
    return min((_STATUSES[name] for name in verdicts if name in _STATUSES), default=0)
