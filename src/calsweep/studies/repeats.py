"""Whether an agent does the same again: pass^k (τ-bench), pass@k (Chen and others 2021), and the
reliability profile of the Holistic Agent Leaderboard (HAL, arXiv 2602.16666)."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import polars as pl

from calsweep.core import limits
from calsweep.core.arrays import Floats, Indices
from calsweep.core.errors import listing
from calsweep.core.lazy import Tensor, cpu
from calsweep.core.monitor import Monitor
from calsweep.core.needs import OUTCOME, PLAIN_ANSWER, Fate, Keep, Needs, Traits
from calsweep.core.settings import BinningSettings, Config
from calsweep.stats.binning import Binning, equal_width
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics import by_cell
from calsweep.stats.metrics.attempts import Attempts
from calsweep.stats.metrics.binned import ECE
from calsweep.stats.metrics.by_cell import CellMeans
from calsweep.stats.metrics.estimate import Draws, MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.ranking import AUROC, Selection, answer_levels
from calsweep.stats.metrics.ratios import UNDEFINED, average, complement, mean_of
from calsweep.stats.statistics.sample import RowSample
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator, Rows
from calsweep.studies.actions import Actions, read_actions
from calsweep.studies.conditions import ROBUSTNESS, find_conditions, relative_accuracy
from calsweep.studies.robustness import Robustness
from calsweep.studies.study import Column, Study, keyed

_FAR_ABOVE_SUCCESS = 0.5
_BY_K = "pass_hat_k", "pass_at_k"
_TRAJECTORY = "trajectory_distribution", "trajectory_sequence"
_PARTS = "outcome_consistency", *_TRAJECTORY, "resource_consistency", "predictability", "robustness"
_COMPARED = Traits(better="higher", is_compared=True)
_OF_ATTEMPTS = dataclasses.replace(_COMPARED, counts=(Fate.UNANSWERED,))


class Repeats(Study):
    name = "repeats"

    columns: ClassVar = {
        "actions": Column(
            "auto", "each run's list of actions, such as the tools that it called", "other"
        ),
        "resources": Column([], "columns of what each run used: cost, tokens, seconds", "number"),
    }
    metrics: ClassVar = {
        **dict.fromkeys(_BY_K, _OF_ATTEMPTS),
        "confidence_consistency": _COMPARED,
        "outcome_consistency": _OF_ATTEMPTS,
        **dict.fromkeys((*_TRAJECTORY, "resource_consistency", "predictability"), _COMPARED),
        "robustness": ROBUSTNESS,
        "consistency": _COMPARED,
        "predictability_calibration": dataclasses.replace(_COMPARED, of_calibration=True),
        **dict.fromkeys(("predictability_auroc", "reliability"), _COMPARED),
    }
    highlights = "pass_hat_k", "consistency", "reliability"

    @classmethod
    def settings_in(cls, config: Config) -> Any:
        return Robustness.settings_in(config)  # which name the baseline condition

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(
            offers=(OUTCOME, *PLAIN_ANSWER),
            keep=Keep.ROWS,
            row_bytes=400,
            unit="task",
            optional=("condition",),
            reads=("actions", "resources", "condition"),
        )

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        is_run = summary.all_rows.is_scored | summary.all_rows.keys.is_blank
        rows, self._run_of = summary.all_rows.renumbered(is_run), is_run.cumsum() - 1
        keys, column = rows.keys, self.plan.column("actions")
        self._actions = read_actions(rows, self.source, column) if column else None
        costs = {
            f"cost_{place}": self._resource(name, rows)
            for place, name in enumerate(dict.fromkeys(self.plan.columns["resources"]))
        }
        runs = {"row": rows.index, "unit": keys.unit, "weight": rows.weights, **costs}
        self._runs, self._costs = pl.DataFrame(runs, nan_to_null=True), list(costs)
        if not pl.DataFrame([keys.model, keys.unit]).is_duplicated().any():
            self.monitor.warn(
                "No task has a second run. If each run is a file, join them by a capture that a "
                "setting names, as in 'runs/{run}.csv' slices=run. The files must have no column "
                "of that name."
            )
        self._baseline: int | None = None
        self._by_condition: set[str | None] = set()
        if condition := self.plan.column("condition"):
            values, is_scored = rows.column(condition), rows.is_scored
            codes, self._baseline = find_conditions(values, is_scored, self.plan, self.settings)
            self._runs = self._runs.with_columns(condition=codes)
            self._by_condition = {one.by for one in self.plan.slicings if condition in one.columns}

    def _resource(self, name: str, rows: Rows) -> Floats:
        used = self.numbers(rows, "data.resources", name)
        is_bad = (used < 0) | np.isinf(used)
        if is_bad.any():
            at = is_bad.argmax()
            complaint = f"a run cannot use {used[at]:g} of a resource. Write null if it is unknown."
            raise self.source.bad_row(name, rows.keys.row[at], complaint)
        return np.where(used == 0, np.nan, used)  # HAL takes 0 for a cost that was not recorded

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        """Measure the baseline's runs. Those under other conditions count for robustness alone."""
        usual, robustness = part, {}
        attempts = Attempts(part, calibrator)
        runs = self._runs[self._run_of[attempts.places]]
        runs = runs.with_columns(correct=attempts.success.astype(bool))
        if self._baseline is not None and part.slice.by not in self._by_condition:
            robustness = {"robustness": self._robustness(attempts.sample, runs)}
            usual = part.subset((self._scored_runs(part)["condition"] == self._baseline).to_numpy())
            runs = runs.filter(condition=self._baseline)
            if not len(usual.rows):
                return {MetricKey(name): UNDEFINED for name in self.metrics if name not in _BY_K}
        asked = "repeats", runs["correct"].to_numpy().tobytes()  # few calibrators change it
        if asked not in part.cache:
            part.cache[asked] = self._of_outcomes(runs, part.bootstrap)
        values: MetricValues = part.cache[asked]
        named = {key.metric: value for key, value in values.items()} | robustness
        more = self._of_confidence(usual, calibrator) | robustness

        def mean(*names: str) -> MetricValue:
            """Average the parts if all are there, as leaving out a low one would raise the mean."""
            parts = [(named | more).get(name, UNDEFINED) for name in names]
            return UNDEFINED if any(math.isnan(part.value) for part in parts) else average(parts)

        named["trajectory"] = mean(*_TRAJECTORY)
        more["consistency"] = mean("outcome_consistency", "trajectory", "resource_consistency")
        more["reliability"] = mean("consistency", "predictability", "robustness")
        return values | keyed(more)

    def note(self, part: SliceView, calibrator: Calibrator, values: MetricValues) -> None:
        if part.slice.is_whole and calibrator == self.summary.calibrators_of(part.slice.model)[0]:
            lacking = [n for n in _PARTS if math.isnan(values.get(MetricKey(n), UNDEFINED).value)]
            whose = self.plan.models.describe(part.slice.model)
            if lacking:
                self.monitor.notes.append(f"reliability is null without {listing(lacking)}.")
            reliability = values[MetricKey("reliability")].value
            success = values.get(MetricKey("pass_hat_k", param=1), UNDEFINED).value
            if reliability - success > _FAR_ABOVE_SUCCESS:
                self.monitor.warn(
                    f"The reliability{whose} is {reliability:.2f}, but only {success:.0%} of runs "
                    "succeed. It rewards failing alike each time, so read it beside pass_hat_k."
                )

    def _of_outcomes(self, runs: pl.DataFrame, bootstrap: Bootstrap) -> MetricValues:
        tasks = _Tasks(runs, bootstrap)
        what = f"{self.source.name}: runs of one task"
        limits.enforce(int(tasks.runs.max()), limits.LEVELS, what, "Check data.id.")
        successes, values = tasks.of(pl.sum("correct")), {}
        for k, all_pass in enumerate(_all_alike(tasks, successes), 1):
            values[MetricKey("pass_hat_k", param=k)] = all_pass.exposed(k)
        for k, all_fail in enumerate(_all_alike(tasks, tasks.runs - successes), 1):
            values[MetricKey("pass_at_k", param=k)] = complement(all_fail).exposed(k)
        agreement = np.where(tasks.runs > 1, (2 * successes / tasks.runs - 1) ** 2, np.nan)
        values[MetricKey("outcome_consistency")] = tasks.mean(agreement).exposed(4)
        if self._actions:
            values |= _trajectories(runs, self._actions, bootstrap)
        if self._costs:
            spreads = [_relative_spread(name) for name in self._costs]
            is_costed = pl.any_horizontal(pl.col(self._costs).is_not_null())
            steadiness = np.exp(-tasks.of(pl.mean_horizontal(spreads)))
            costed_runs = tasks.of(is_costed.sum())
            values[MetricKey("resource_consistency")] = tasks.mean(steadiness, costed_runs)
        return values

    def _of_confidence(self, part: SliceView, calibrator: Calibrator) -> dict[str, MetricValue]:
        if not self.kind.has_confidence:
            return {}
        levels, sample = answer_levels(part, calibrator), part.row_sample
        confidence, correct = levels.points.confidence, levels.points.outcome
        runs = self._scored_runs(part).with_columns(confidence=confidence)
        tasks = _Tasks(runs, part.bootstrap)
        (bins,) = levels.bins([_hals_bins(self.plan.rounded_edges(calibrator))], [])
        ranking = Selection.of(part, calibrator)
        return {
            "confidence_consistency": tasks.mean(np.exp(-tasks.of(_relative_spread("confidence")))),
            "predictability": mean_of(sample, 1 - (confidence - correct) ** 2),
            "predictability_calibration": complement(ECE.compute(bins))._replace(rows=sample.rows),
            "predictability_auroc": AUROC.compute(ranking)._replace(rows=sample.rows),
        }

    def _scored_runs(self, part: SliceView) -> pl.DataFrame:
        runs: Indices = self._run_of[self.summary.places[part.rows.index]]
        return self._runs[runs]

    def _robustness(self, sample: RowSample, runs: pl.DataFrame) -> MetricValue:
        present, places = np.unique(runs["condition"].to_numpy(), return_inverse=True)
        what = f"{self.source.name}: conditions"
        limits.enforce(len(present), limits.LEVELS, what, "Group them into fewer.")
        cells = CellMeans.of(sample, places, len(present), runs["correct"].to_numpy())
        accuracies = dict(zip(present, by_cell.means(cells, (0, 1)).values(), strict=True))
        usual = accuracies.pop(self._baseline, UNDEFINED)
        kept = average([relative_accuracy(accuracy, usual) for accuracy in accuracies.values()])
        return kept if math.isnan(kept.value) else kept._replace(rows=sample.rows)


class _Tasks:
    """Runs by task. A task weighs what its runs do on average, however many they are."""

    def __init__(self, runs: pl.DataFrame, bootstrap: Bootstrap) -> None:
        self._grouped = runs.group_by("unit", maintain_order=True)
        tasks = self._grouped.agg(pl.mean("weight"), pl.len())
        self.runs = tasks["len"].to_numpy(writable=True)
        self._sample = RowSample.of(tasks, bootstrap)

    def of(self, summary: pl.Expr) -> Floats:
        return self._grouped.agg(value=summary)["value"].cast(pl.Float64).to_numpy()

    def mean(self, values: Floats, runs: Floats | None = None) -> MetricValue:
        """Average over the tasks whose value is not NaN. Its rows are their runs."""
        counts = ~np.isnan(values)
        mean = mean_of(self._sample, values, among=None if counts.all() else counts)
        return mean._replace(rows=int((self.runs if runs is None else runs)[counts].sum()))


def _all_alike(tasks: _Tasks, alike: Floats) -> Iterator[MetricValue]:
    """Yield the chance that k runs of a task all have one outcome, for k = 1, 2 and so on.

    A task with fewer runs stays in, as its outcomes may be why it has no more. If its runs so far
    are all alike, the estimate goes by the longer tasks, and the interval allows for either case.
    """
    chance, estimate = np.ones((2, len(alike)))
    for done in range(int(tasks.runs.max())):
        is_long = tasks.runs > done
        before = chance[is_long].sum()
        chance[is_long] *= (alike - done)[is_long].clip(0) / (tasks.runs - done)[is_long]
        goes_on = chance[is_long].sum() / before if before else 0
        estimate = np.where(is_long, chance, estimate * goes_on)
        value = tasks.mean(estimate)
        if value.draws is not None and chance[~is_long].any():
            least, most = tasks.mean(chance * is_long).draws, tasks.mean(chance).draws
            assert least
            assert most
            value = value._replace(draws=Draws(value.draws.plain, least.low, most.high))
        yield value


def _hals_bins(rounded_edges: Callable[[int], Tensor]) -> Binning:
    """Make left-closed bins on the edges of numpy.linspace, of which three exceed their tenth."""
    (left,) = equal_width(BinningSettings([10], ["width"], "left"), rounded_edges)
    (right,) = equal_width(BinningSettings([10], ["width"], "right"), rounded_edges)
    is_above = (np.linspace(0, 1, 11) > left.edges)[1:-1]
    return left._replace(cuts=np.where(is_above, right.cuts, left.cuts))


def _relative_spread(column: str) -> pl.Expr:
    """Express sd/mean, which is null with fewer than two values, or nothing but zeros."""
    return (pl.col(column).std() / pl.col(column).mean()).fill_nan(None)


def _trajectories(runs: pl.DataFrame, actions: Actions, bootstrap: Bootstrap) -> MetricValues:
    rows = runs["row"].to_numpy()
    runs = runs.with_columns(start=actions.bounds[rows], stop=actions.bounds[rows + 1])
    successful = runs.filter("correct", pl.col("stop") > pl.col("start"))
    paired = successful.filter(pl.len().over("unit") > 1).sort("unit", "row")
    if paired.is_empty():
        return {MetricKey(name): UNDEFINED for name in _TRAJECTORY}
    tasks = _Tasks(paired, bootstrap)
    starts, stops = paired["start"].to_numpy(writable=True), paired["stop"].to_numpy(writable=True)
    bounds = np.append(0, tasks.runs.cumsum(dtype=int))
    likenesses = cpu.likeness(actions.codes, starts, stops, bounds, actions.kinds)
    return keyed(dict(zip(_TRAJECTORY, map(tasks.mean, likenesses), strict=True)))
