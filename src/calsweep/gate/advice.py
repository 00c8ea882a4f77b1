"""Warnings about what a job's binding verdicts do not show."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence

from calsweep.core.errors import counted, listing
from calsweep.data.keys.slices import Slice, joined
from calsweep.gate.check import Check
from calsweep.gate.looks import ENOUGH_PERIODS
from calsweep.gate.rules import Rule
from calsweep.stats.account import Account, owes_even_repeats
from calsweep.stats.plan import Plan


class Advice:
    def __init__(self, plan: Plan, account: Account) -> None:
        self._plan, self._gate, self._account = plan, plan.gate, account
        self._unsettled: dict[tuple[int, Rule, bool], None] = {}  # on slices; whether it can pool
        self._skipped: dict[Slice, list[Check]] = collections.defaultdict(list)
        self._short: dict[int, None] = {}  # the models that missing rows may have kept from a pass
        self._young: set[int] = set()  # those that too few periods may have

    def see(self, where: Slice, check: Check, verdict: str, is_small: bool) -> None:
        if is_small and verdict == "skipped":
            self._skipped[where].append(check)
        if verdict != "inconclusive":
            return
        if check.looks and check.looks.has_few_periods and where.is_whole:
            self._young.add(where.model)
        if check.pull:
            self._short[where.model] = None
        elif not (where.is_whole or math.isnan(check.estimate.value)):
            can_pool = check.rule.can_pool(where, self._plan.traits_of(check.rule.metric))
            self._unsettled[where.model, check.rule, can_pool] = None

    def warnings(
        self, verdicts: Mapping[int, set[str]], uninformative: Sequence[int]
    ) -> Iterator[str]:
        """Word the warnings, given each model's binding verdicts. See `Checks.uninformative`."""
        yield from self._of_pooling({model for model in verdicts if "fail" in verdicts[model]})
        yield from self._of_skipped()
        for model in sorted(self._young):
            yield (
                f"The rows{self._plan.models.describe(model)} weigh as under {ENOUGH_PERIODS} even "
                "periods, which say little of how periods differ, so the gate's intervals are "
                "wide. They narrow as the log grows."
            )
        absent = (where.model for where in self._account.absent_slices())
        yield from map(self._of_missing, dict.fromkeys([*self._short, *absent]))
        if passed := [model for model in uninformative if verdicts.get(model) == {"pass"}]:
            names = [joined(name) for name in self._plan.models.names()]
            listed = listing((names[model] for model in dict.fromkeys(passed)), 5)
            whose = f" of {listed}" if len(names) > 1 else ""
            yield (
                f"The confidence{whose} passes, but is not shown to tell one outcome from the "
                "other: the interval of `separation` reaches down to 0. A constant can be "
                "calibrated. To rule that out, add a rule such as {metric: auroc, min: 0.6}."
            )

    def _of_missing(self, model: int) -> str:
        is_own = model < self._plan.models.size
        counts = self._account.counts(Slice(model)) if is_own else {}
        fates = "unanswered", "unlabelled", "invalid", "absent"
        said = ", ".join(f"{counts[fate]:,} {fate}" for fate in fates if counts.get(fate))
        whose = self._plan.models.describe(model) if is_own else ""
        detail = f": {said}, of {counts['due']:,}" if said else ""
        advice = "Score every row that was due."
        if owes_even_repeats(self._plan):
            advice += (
                " Each row of the file of labels is due as often as the most repeated one. If "
                "uneven repeats are meant, set data.due=own."
            )
        elif any(name[0] == model for name in self._account.absences):
            advice += " If the models are on different test sets, set data.due=own."
        return f"The gate takes missing rows{whose} at their worst{detail}. {advice}"

    def _of_pooling(self, failed: set[int]) -> Iterator[str]:
        unsettled = [(rule, pools) for model, rule, pools in self._unsettled if model not in failed]
        poolable = [rule for rule, can_pool in unsettled if can_pool]
        if not self._gate.is_pooled and poolable:
            has_ece = any(rule.is_ece_ceiling for rule in poolable)
            mean = ", that the slices' mean ECE does" if has_ece else ""
            yield (
                "Some slices are inconclusive, as small ones mostly are. gate.slices=pooled asks "
                f"less: that the overall result passes{mean} and that no slice is shown to fail. "
                "It would not prove that each slice is within the bound: a small one can be far "
                "off unseen."
            )
        apart = dict.fromkeys(str(rule) for rule, can_pool in unsettled if not can_pool)
        if self._gate.is_pooled and apart:
            yield (
                f"Under {listing(apart, 3)}, slices must still pass one by one. Only a ceiling on "
                "ece, or a rule on accuracy, confidence, nll or brier that applies overall too, "
                "can be pooled, and not for a slice that it names."
            )

    def _of_skipped(self) -> Iterator[str]:
        by_slicing = collections.defaultdict(list)
        for where in self._skipped:
            by_slicing[where.slicing, where.model].append(where)
        for (slicing, model), skipped in by_slicing.items():
            slices = [one for one in self._plan.slicings[slicing].slices if one.model == model]
            rows = sum(max(check.rows for check in self._skipped[where]) for where in skipped)
            yield (
                f"gate.min_units={self._gate.min_units} skipped {len(skipped):,} of "
                f"{counted(len(slices), 'slice')} by {skipped[0].by}"
                f"{self._plan.models.describe(model)}, with {counted(rows, 'row')}, and a pass "
                "says only that they are not shown to fail."
            )
