"""Warnings about what a job's binding verdicts do not show."""

import collections
import math
import operator
from collections.abc import Iterator, Mapping, Sequence

from calsweep.errors import counted, listing
from calsweep.gate.check import Check
from calsweep.gate.rules import WORSE_BY, Rule
from calsweep.gate.wording import place_of, rule_of
from calsweep.keys.slices import Slice, joined
from calsweep.metrics.estimate import MetricKey, MetricValues
from calsweep.plan import Plan
from calsweep.results.text import Row
from calsweep.summary.rows import Calibrator


class Advice:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._settings = plan, plan.config.gate
        self._unsettled: dict[tuple[int, Rule, bool], None] = {}  # on slices; whether it can pool
        self._skipped: dict[Slice, list[Check]] = collections.defaultdict(list)
        self._left_out: dict[int, float] = {}
        self._uninformative: list[int] = []

    def note(self, where: Slice, calibrator: Calibrator, values: MetricValues) -> None:
        is_judged = where.is_whole and calibrator.name == self._settings.calibrator
        separation = values.get(MetricKey("separation")) if is_judged else None
        if separation and separation.estimate(self._plan.bootstrap.level).ci_low <= 0:
            self._uninformative.append(where.model)

    def see(
        self, where: Slice, check: Check, verdict: str, is_small: bool, left_out: float
    ) -> None:
        if is_small:
            self._skipped[where].append(check)
        if verdict == "inconclusive" and not where.is_whole:
            if math.isnan(check.estimate.value):  # pooling would not settle it
                return
            self._unsettled[where.model, check.rule, check.rule.can_pool(where)] = None
        elif verdict == "inconclusive" and left_out:
            self._left_out[where.model] = left_out

    def warnings(self, verdicts: Mapping[int, set[str]]) -> Iterator[str]:
        """`verdicts` has those that bind each model."""
        yield from self._of_pooling({model for model in verdicts if "fail" in verdicts[model]})
        yield from self._of_skipped()
        for model, share in self._left_out.items():
            yield (
                f"The rows{self._plan.models.describe(model)} lack {100 * share:.2g}% of the "
                f"baseline's. To pass {WORSE_BY}, a model must do so even if those went as badly "
                "as they can, so the gate's interval is wider than the difference's. Score every "
                "row."
            )
        if passed := [model for model in self._uninformative if verdicts.get(model) == {"pass"}]:
            names = [joined(name) for name in self._plan.models.names()]
            whose = f" of {listing((names[m] for m in dict.fromkeys(passed)), 5)}" * (
                len(names) > 1
            )
            yield (
                f"The confidence{whose} passes, but is not shown to tell one outcome from the "
                "other: the interval of `separation` reaches down to 0. A constant can be "
                "calibrated. To rule that out, add a rule such as {metric: auroc, min: 0.6}."
            )

    def of_absent_checks(
        self, verdicts: Mapping[int, set[str]], checks: Sequence[Row]
    ) -> Iterator[str]:
        """Of models that pass without the slice or the k on which another one fails."""
        name_of = operator.itemgetter("metric", "param", "slice_by", "slice")
        made = {(check["model"], name_of(check)) for check in checks}
        models = range(self._plan.models.size)
        failed = {name_of(c): c for c in checks if c["verdict"] == "fail" and c["model"] in models}
        for model in (model for model in models if verdicts.get(model) == {"pass"}):
            if absent := [check for name, check in failed.items() if (model, name) not in made]:
                yield (
                    f"The rows{self._plan.models.describe(model)} pass, but give no result for "
                    f"{counted(len(absent), 'check')} that another model fails, such as "
                    f"{rule_of(absent[0])} on {place_of(absent[0])}. To require a check, name its "
                    "slice or param in the rule."
                )

    def _of_pooling(self, failed: set[int]) -> Iterator[str]:
        unsettled = [(rule, pools) for model, rule, pools in self._unsettled if model not in failed]
        poolable = [rule for rule, can_pool in unsettled if can_pool]
        if self._settings.slices == "each" and poolable:
            mean = ", that the slices' mean ECE does" * any(r.is_ece_ceiling for r in poolable)
            yield (
                "Some slices are inconclusive, as small ones mostly are. gate.slices=pooled asks "
                f"less: that the overall result passes{mean} and that no slice is shown to fail. "
                "It would not prove that each slice is within the bound: a small one can be far "
                "off unseen."
            )
        apart = dict.fromkeys(str(rule) for rule, can_pool in unsettled if not can_pool)
        if self._settings.slices == "pooled" and apart:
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
            chance = self._plan.bootstrap.tail / len(slices)
            rows = sum(max(check.rows for check in self._skipped[where]) for where in skipped)
            failing = sum(
                any(c.limits[0] > 0 and c.least_excess(chance) > 0 for c in self._skipped[where])
                for where in skipped
            )
            yield (
                f"gate.min_units={self._settings.min_units} skipped {len(skipped):,} of "
                f"{counted(len(slices), 'slice')} by {skipped[0].by}"
                f"{self._plan.models.describe(model)}, with {counted(rows, 'row')}, and a pass "
                "says nothing of them." + f" {failing:,} of them would fail." * bool(failing)
            )
