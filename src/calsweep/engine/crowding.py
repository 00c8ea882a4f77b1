"""`binning.add_logit`: bins of log-odds, where most rows share an outer equal-width bin.

Errors within a bin cancel, so a model of rare events could be far off with an ECE of 0. Most rows
of any good classifier are in the last bin, so there they are added only if they show a higher ECE.

The sums of all rows decide. The first rows only say whether to sum in both kinds of bin from the
start, which saves a second pass.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from calsweep.core.lazy import Tensor
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, STORED_PREDICTIONS
from calsweep.engine.planner import with_schemes
from calsweep.stats.metrics import METRICS
from calsweep.stats.metrics.binned import ECE, ece
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.bins import Bins, equal_width_bins
from calsweep.stats.statistics.view import SummaryView

_MOST = 0.5  # of the weight
_MAYBE_MOST = 0.4  # of the first rows
_FEWEST_BINS = 3  # of two, one always has most


def may_add(plan: Plan) -> bool:
    return bool(plan.binning.add_logit) and "width" in plan.binning.scheme and "ece" in plan.metrics


def with_log_odds(plan: Plan) -> Plan:
    return with_schemes(plan, [*plan.binning.scheme, "logit"])


def looks_crowded(plan: Plan, first_rows: Mapping[int, Tensor]) -> bool:
    """Guess from each model's first predictions whether a bin at an end may hold most rows."""
    kind = plan.kind
    if not {CONFIDENCE, STORED_PREDICTIONS} <= kind.offers:
        return False
    for values in first_rows.values():
        top = kind.probabilities(kind.prepare(values)).amax(1)
        if (top > 1 - 1 / min(plan.binning.bins)).double().mean() > _MAYBE_MOST:
            return True
    return False


@dataclasses.dataclass
class _Crowding:
    """What the sums show of any model, as it is or under the gate's calibrator."""

    is_rare: bool = False  # most of its weight is in the first bin
    hides_errors: bool = False  # most is in the last, and log-odds show a higher ECE, or may
    rate: float = 0  # of the rare events, as predicted or as seen, whichever is higher

    @classmethod
    def of(cls, summary: SummaryView) -> _Crowding:
        plan, found = summary.plan, cls()
        for run in itertools.takewhile(lambda run: run[0].is_whole, summary.runs()):
            part, model = summary.of(run if len(run) > 1 else run[0]), run[0].model
            for calibrator in summary.calibrators_of(model):
                is_judged = calibrator.is_identity or calibrator.name == plan.gate.calibrator
                if is_judged and CONFIDENCE not in plan.lacks(model, calibrator):
                    found._see(list(equal_width_bins(part, calibrator)))
        return found

    def _see(self, binnings: list[Bins]) -> None:
        """Look at the finest binnings of one model, or of several at once."""
        count = max(bins.binning.bins for bins in binnings)
        finest = {bins.binning.scheme: bins for bins in binnings if bins.binning.bins == count}
        widths, log_odds = finest["width"], finest.get("logit")
        if count < _FEWEST_BINS:
            return
        weight, confidence, outcome = np.sum(widths.observed, axis=-1)
        is_crowded = widths.observed.weight.max(axis=-1) > _MOST * weight
        fullest = widths.numbers[widths.observed.weight.argmax(axis=-1)]
        is_rare, is_sure = is_crowded & (fullest == 0), is_crowded & (fullest == count - 1)
        if is_rare.any():
            rates = np.maximum(confidence, outcome) / weight
            self.is_rare, self.rate = True, max(self.rate, float(np.max(rates * is_rare)))
        if is_sure.any() and widths.sample.bootstrap.resamples and not self.hides_errors:
            level = widths.sample.bootstrap.level
            least = ECE.compute(log_odds).estimate(level).ci_low if log_odds else math.inf
            self.hides_errors = bool(np.any(is_sure & (least > ece(widths.observed))))

    def __bool__(self) -> bool:
        return self.is_rare or self.hides_errors


def score_in_fitting_bins(
    plan: Plan, score: Callable[[Plan], SummaryView | None], monitor: Monitor
) -> tuple[Plan, SummaryView | None]:
    """Score the rows, and again if they need bins of log-odds and were not summed in those.

    It gives the plan with the binnings to be measured, and on the first rank the summary.
    """
    summary = score(plan)
    if not may_add(plan):
        return plan, summary

    crowding = _on_all_ranks(plan, summary)
    if crowding and "logit" not in plan.binning.scheme:
        plan, summary = with_log_odds(plan), None  # two summaries may not fit
        summary = score(plan)
        crowding = _on_all_ranks(plan, summary)
    if summary and summary.summary.lacks_log_odds:
        if crowding.is_rare:
            summary.may_hide_errors = True
            monitor.warn(
                "Most rows share one bin, in which errors may cancel, and this state was summed "
                "without bins of log-odds. So no bound on ECE passes. Give all batches to a new "
                "Accumulator."
            )
        crowding = _Crowding()
    plan = _as_needed(plan, crowding, monitor)
    if summary:
        summary.plan = plan
    return plan, summary


def _on_all_ranks(plan: Plan, summary: SummaryView | None) -> _Crowding:
    ours = [_Crowding.of(summary)] if summary else []
    return plan.source.ranks.total(ours, "whether a bin is crowded")[0]


def _as_needed(plan: Plan, crowding: _Crowding, monitor: Monitor) -> Plan:
    """Settle a plan whose sums have been made: with the added binnings, or without them."""
    schemes = [scheme for scheme in plan.binning.scheme if crowding or scheme != "logit"]
    binning = dataclasses.replace(plan.binning, scheme=schemes, add_logit=False)
    more = {}
    if crowding.is_rare and "gap" in plan.metrics:
        more["observed_expected"] = METRICS["observed_expected"]
    if crowding:
        monitor.notes.append(
            "Most rows share one bin, so ECE is also measured in bins of log-odds. To leave those "
            "out, set binning.scheme=width."
        )
    if crowding.is_rare:
        _warn_of_a_high_ceiling(plan, crowding.rate, monitor)
    metrics, of_wholes = {**plan.metrics, **more}, {**plan.whole_metrics, **more}
    return dataclasses.replace(plan, binning=binning, metrics=metrics, whole_metrics=of_wholes)


def _warn_of_a_high_ceiling(plan: Plan, rate: float, monitor: Monitor) -> None:
    ceiling = min((rule.bound for rule in plan.gate.rules if rule.is_ece_ceiling), default=0)
    has_ratio = any(rule.metric == "observed_expected" for rule in plan.gate.rules)
    if ceiling > rate and not has_ratio:
        monitor.warn(
            f"Events have a rate of about {rate:.2g}, so even a model that never predicts one has "
            f"an ECE within {ceiling:g}. Set a ceiling well below that rate, or add a rule such "
            "as {metric: observed_expected, min: 0.8, max: 1.25}."
        )
