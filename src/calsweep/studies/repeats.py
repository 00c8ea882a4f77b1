"""Whether an agent does the same again: pass^k, pass@k, and HAL's profile of reliability."""

import math
from typing import ClassVar

import numpy as np
import polars as pl

from calsweep import limits
from calsweep.config import schema
from calsweep.errors import listing
from calsweep.grouping.binning import equal_width, exact_edges
from calsweep.grouping.bootstrap import Floats, Sample
from calsweep.grouping.slices import Slice, SliceName, each_slice, joined
from calsweep.kernels.cpu.trajectories import likeness
from calsweep.metrics import by_cell
from calsweep.metrics.binned import ECE
from calsweep.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.metrics.ranking import AUROC
from calsweep.metrics.ratios import UNDEFINED, as_column, average, complement, mean_of
from calsweep.read.actions import Actions, read_actions
from calsweep.read.coded import Codes
from calsweep.read.layout import optional_column
from calsweep.read.screen import bad_row
from calsweep.score import Calibrator
from calsweep.studies.conditions import find_conditions, kept_share
from calsweep.studies.study import Column, Context, Study
from calsweep.tally import Tallier
from calsweep.tally.bins import tally_bins
from calsweep.tally.cells import Cells
from calsweep.tally.ranks import Ranking

_HALS_BINS = schema.Binning([10], ["width"], "left")
_TRAJECTORY = "trajectory_distribution", "trajectory_sequence"
_PARTS = "outcome_consistency", *_TRAJECTORY, "resource_consistency", "predictability", "robustness"


class Repeats(Study):
    columns: ClassVar = {
        "actions": Column(
            "auto", "each run's list of actions, such as the tools that it called", "other"
        ),
        "resources": Column([], "columns of what each run used: cost, tokens, seconds", "number"),
    }
    optional = ("condition",)
    needs = "outcome"
    unit = "task"
    metrics = (
        *("pass_hat_k", "pass_at_k", "confidence_consistency", *_PARTS),
        *("consistency", "predictability_calibration", "predictability_auroc", "reliability"),
    )
    compared: ClassVar = dict.fromkeys(set(metrics) - {"robustness"}, "higher")
    highlights = "pass_hat_k", "consistency", "reliability"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # An abstention is a run that did not succeed, even if it has nothing to score.
        blank, config = self.dataset.unscored, self.config
        blank = blank.where(blank.abstained) if blank and blank.abstained is not None else None
        keys = self.rows.keys.followed_by(blank)
        column = optional_column(self.source, config, "actions")
        self._actions = read_actions(self.source, column) if column else None
        costs = {
            f"cost_{place}": self._resource(name, keys.row)
            for place, name in enumerate(dict.fromkeys(getattr(config.data, "resources", [])))
        }
        weight = np.ones(len(keys)) if keys.weight is None else keys.weight
        runs = {"row": keys.row, "unit": keys.unit, "weight": weight, **costs}
        every = pl.DataFrame(runs, nan_to_null=True).with_columns(
            answered=True if keys.abstained is None else ~keys.abstained
        )
        self._runs, self._costs = every[: len(self.rows.keys)], list(costs)
        condition = config.study_columns.get("data.condition")
        self._conditions = find_conditions(self.rows, config) if condition else None
        self._by_condition = {joined(each) for each in config.slices if condition in each}
        self._blanks: dict[SliceName, pl.DataFrame] = {}
        for each in each_slice(blank, self.rows.models.size, config.slices) if blank else []:
            own = every[len(self._runs) :][each.members]
            if blank and condition and self._conditions and each.by not in self._by_condition:
                own = own.filter(
                    blank.slices[condition].codes[each.members] == self._conditions.baseline
                )
            self._blanks[each.name] = own.with_columns(correct=False)
        self._last: tuple[tuple[object, ...], MetricValues] = (), {}

    def _resource(self, name: str, rows: Codes) -> Floats:
        used = self.numbers("data.resources", name)[rows]
        for at in np.flatnonzero((used < 0) | np.isinf(used))[:1]:
            complaint = f"a run cannot use {used[at]:g} of a resource. Write null if it is unknown."
            raise bad_row(self.source, name, int(rows[at]), complaint)
        return used

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues:
        """Runs under other conditions are no repeats. They count towards robustness alone."""
        own, robustness = each, {}
        if self._conditions and each.by not in self._by_condition:
            robustness = {"robustness": self._robustness(tallier, each, calibrator)}
            codes, baseline, _ = self._conditions
            own = each.part(codes[each.members] == baseline)
            if not own.size(self.rows.keys):
                return {MetricKey(name): UNDEFINED for name in self.metrics if "pass_" not in name}
        found = self._of_outcomes(tallier, own, calibrator, each.is_partial)
        named = {figure.metric: reading for figure, reading in found.items()} | robustness
        more = self._of_confidence(tallier, own, calibrator) | robustness

        def mean(*names: str) -> MetricValue:
            return average([(named | more).get(name, UNDEFINED) for name in names])

        named["trajectory"] = mean(*_TRAJECTORY)
        more["consistency"] = mean("outcome_consistency", "trajectory", "resource_consistency")
        more["reliability"] = mean("consistency", "predictability", "robustness")
        return found | {MetricKey(name): reading for name, reading in more.items()}

    def note(
        self, tallier: Tallier, each: Slice, calibrator: Calibrator, found: MetricValues
    ) -> None:
        if each.is_whole and calibrator == self.rows.calibrators_of(each.model)[0]:
            lacking = [n for n in _PARTS if math.isnan(found.get(MetricKey(n), UNDEFINED).value)]
            if lacking:
                whose = self.rows.models.describe(each.model)
                self.monitor.warn(f"The reliability{whose} goes without {listing(lacking)}.")

    def _of_outcomes(
        self, tallier: Tallier, each: Slice, calibrator: Calibrator, is_paired: bool
    ) -> MetricValues:
        """The last are kept, as few calibrators change an answer."""
        correct = tallier.scored(each, calibrator).correct.cpu().numpy()
        asked = tallier, each.name, np.asarray(each.rows).tobytes(), correct.tobytes()
        if asked == self._last[0]:
            return self._last[1]
        runs = self._runs[each.members].with_columns(
            correct=pl.col("answered") & pl.Series(correct)
        )
        if (blanks := self._blanks.get(each.name)) is not None:
            runs = pl.concat([runs, blanks.join(runs, "unit", "semi") if is_paired else blanks])
        tasks = _Tasks(runs, tallier)
        what = f"{self.source.name}: runs of one task"
        limits.enforce(int(tasks.runs.max()), limits.LEVELS, what, "Check data.id.")
        successes, found = tasks.of(pl.sum("correct")), {}
        all_pass, all_fail = np.ones((2, len(successes)))
        for k in range(1, int(tasks.runs.max()) + 1):
            left = np.where(tasks.runs >= k, tasks.runs - k + 1, np.nan)
            all_pass *= np.maximum(successes - k + 1, 0) / left
            all_fail *= np.maximum(left - successes, 0) / left
            found[MetricKey("pass_hat_k", param=k)] = tasks.mean(all_pass)
            found[MetricKey("pass_at_k", param=k)] = tasks.mean(1 - all_fail)
        found = dict(sorted(found.items(), key=lambda item: item[0].metric, reverse=True))
        agreement = np.where(tasks.runs > 1, (2 * successes / tasks.runs - 1) ** 2, np.nan)
        found[MetricKey("outcome_consistency")] = tasks.mean(agreement)
        if self._actions:
            found |= _trajectories(runs, self._actions, tallier)
        if self._costs:
            spreads = [_relative_spread(name) for name in self._costs]
            is_costed = pl.any_horizontal(pl.col(self._costs).is_not_null())
            found[MetricKey("resource_consistency")] = tasks.mean(
                np.exp(-tasks.of(pl.mean_horizontal(spreads))), tasks.of(is_costed.sum())
            )
        self._last = asked, found
        return found

    def _of_confidence(
        self, tallier: Tallier, each: Slice, calibrator: Calibrator
    ) -> dict[str, MetricValue]:
        if not self.rows.layout.has_confidence:
            return {}
        levels = tallier.selection(each, calibrator)
        (confidence, correct), sample = levels.columns, levels.sample
        runs = self._runs[each.members].with_columns(confidence=confidence.cpu().numpy())
        tasks = _Tasks(runs, tallier)
        edges = self.rows.stored_edges if calibrator.is_identity else exact_edges
        (bins,) = tally_bins(levels, equal_width(_HALS_BINS, edges))
        ranking = Ranking(tallier.ranked(levels, each, calibrator, of_top_class=True))
        return {
            "confidence_consistency": tasks.mean(np.exp(-tasks.of(_relative_spread("confidence")))),
            "predictability": mean_of(sample, 1 - (confidence - correct.double()) ** 2),
            "predictability_calibration": complement(ECE.read(bins))._replace(rows=sample.rows),
            "predictability_auroc": AUROC.read(ranking)._replace(rows=sample.rows),
        }

    def _robustness(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValue:
        assert self._conditions
        (codes, baseline, _), sample = self._conditions, tallier.sample(each)
        present, places = np.unique(codes[each.members], return_inverse=True)
        what = f"{self.source.name}: conditions"
        limits.enforce(len(present), limits.LEVELS, what, "Group them into fewer.")
        correct = tallier.scored(each, calibrator).correct
        cells = Cells(sample, as_column(places, sample), len(present), correct)
        accuracies = dict(zip(present, by_cell.means(cells, (0, 1)).values(), strict=True))
        usual = accuracies.pop(baseline, UNDEFINED)
        kept = average([kept_share(accuracy, usual) for accuracy in accuracies.values()])
        return kept if math.isnan(kept.value) else kept._replace(rows=sample.rows)


class _Tasks:
    """Runs by task. A task weighs what its runs do on average, however many they are."""

    def __init__(self, runs: pl.DataFrame, tallier: Tallier) -> None:
        self._grouped = runs.group_by("unit", maintain_order=True)
        units, weights, self.runs = (
            column.to_numpy(writable=True)
            for column in self._grouped.agg(pl.mean("weight"), pl.len())
        )
        self._sample = Sample(tallier.bootstrap, units, weights)

    def of(self, summary: pl.Expr) -> Floats:
        return self._grouped.agg(value=summary)["value"].cast(pl.Float64).to_numpy()

    def mean(self, values: Floats, runs: Floats | None = None) -> MetricValue:
        """Over the tasks whose value is not NaN. Its rows are their runs."""
        counts = ~np.isnan(values)
        found = mean_of(self._sample, values, among=None if counts.all() else counts)
        return found._replace(rows=int((self.runs if runs is None else runs)[counts].sum()))


def _relative_spread(column: str) -> pl.Expr:
    """sd/mean, which is null with fewer than two values, or nothing but zeros."""
    return (pl.col(column).std() / pl.col(column).mean()).fill_nan(None)


def _trajectories(runs: pl.DataFrame, actions: Actions, tallier: Tallier) -> MetricValues:
    rows = runs["row"].to_numpy()
    paired = (
        runs.with_columns(start=actions.bounds[rows], stop=actions.bounds[rows + 1])
        .filter("correct", pl.col("stop") > pl.col("start"))
        .filter(pl.len().over("unit") > 1)
        .sort("unit", "row")
    )
    if paired.is_empty():
        return {MetricKey(name): UNDEFINED for name in _TRAJECTORY}
    tasks = _Tasks(paired, tallier)
    spans = (paired[name].to_numpy(writable=True) for name in ("start", "stop"))
    bounds = np.append(0, tasks.runs.cumsum(dtype=int))
    found = likeness(actions.codes, next(spans), next(spans), bounds, actions.kinds)
    return {
        MetricKey(name): tasks.mean(values) for name, values in zip(_TRAJECTORY, found, strict=True)
    }
