"""Whether an agent does the same again: pass^k, pass@k, and HAL's profile of reliability."""

import dataclasses
import math
from collections.abc import Callable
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
from calsweep.studies.study import Column, Study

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
            codes, self._baseline = find_conditions(
                rows.column(condition), rows.is_scored, self.plan, self.settings
            )
            self._runs = self._runs.with_columns(condition=codes)
            self._by_condition = {one.by for one in self.plan.slicings if condition in one.columns}

    def _resource(self, name: str, rows: Rows) -> Floats:
        used = self.numbers(rows, "data.resources", name)
        for at in np.flatnonzero((used < 0) | np.isinf(used))[:1]:
            complaint = f"a run cannot use {used[at]:g} of a resource. Write null if it is unknown."
            raise self.source.bad_row(name, rows.keys.row[at], complaint)
        return np.where(used == 0, np.nan, used)  # HAL takes 0 for a cost that was not recorded

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        """Runs under other conditions are no repeats. They count towards robustness alone."""
        usual, robustness = part, {}
        attempts = Attempts(part, calibrator)
        runs = self._runs[self._run_of[attempts.places]].with_columns(
            correct=attempts.success.astype(bool)
        )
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
            """Undefined unless every part is there, as leaving out a low one would raise it."""
            parts = [(named | more).get(name, UNDEFINED) for name in names]
            return UNDEFINED if any(math.isnan(part.value) for part in parts) else average(parts)

        named["trajectory"] = mean(*_TRAJECTORY)
        more["consistency"] = mean("outcome_consistency", "trajectory", "resource_consistency")
        more["reliability"] = mean("consistency", "predictability", "robustness")
        return values | {MetricKey(name): value for name, value in more.items()}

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
        all_pass, all_fail = (
            _AllAlike(tasks, count) for count in (successes, tasks.runs - successes)
        )
        for k in range(1, int(tasks.runs.max()) + 1):
            values[MetricKey("pass_hat_k", param=k)] = all_pass.in_one_more_run().exposed(k)
            values[MetricKey("pass_at_k", param=k)] = complement(
                all_fail.in_one_more_run()
            ).exposed(k)
        values = dict(sorted(values.items(), key=lambda item: item[0].metric, reverse=True))
        agreement = np.where(tasks.runs > 1, (2 * successes / tasks.runs - 1) ** 2, np.nan)
        values[MetricKey("outcome_consistency")] = tasks.mean(agreement).exposed(4)
        if self._actions:
            values |= _trajectories(runs, self._actions, bootstrap)
        if self._costs:
            spreads = [_relative_spread(name) for name in self._costs]
            is_costed = pl.any_horizontal(pl.col(self._costs).is_not_null())
            values[MetricKey("resource_consistency")] = tasks.mean(
                np.exp(-tasks.of(pl.mean_horizontal(spreads))), tasks.of(is_costed.sum())
            )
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
        units, weights, self.runs = (
            column.to_numpy(writable=True)
            for column in self._grouped.agg(pl.mean("weight"), pl.len())
        )
        self._sample = RowSample(bootstrap, units, weights)

    def of(self, summary: pl.Expr) -> Floats:
        return self._grouped.agg(value=summary)["value"].cast(pl.Float64).to_numpy()

    def mean(self, values: Floats, runs: Floats | None = None) -> MetricValue:
        """Over the tasks whose value is not NaN. Its rows are their runs."""
        counts = ~np.isnan(values)
        mean = mean_of(self._sample, values, among=None if counts.all() else counts)
        return mean._replace(rows=int((self.runs if runs is None else runs)[counts].sum()))


class _AllAlike:
    """The chance that k runs of a task all have one outcome, for k = 1, 2 and so on.

    A task with fewer runs stays in, as its outcomes may be why it has no more. If its runs so far
    are all alike, the estimate goes by the longer tasks, and the interval allows for either case.
    """

    def __init__(self, tasks: _Tasks, alike: Floats) -> None:
        self._tasks, self._alike, self._chance = tasks, alike, np.ones(len(alike))
        self._estimate, self._k = self._chance.copy(), 0

    def in_one_more_run(self) -> MetricValue:
        tasks, done = self._tasks, self._k
        self._k += 1
        is_long = tasks.runs > done
        before = self._chance[is_long].sum()
        self._chance[is_long] *= (self._alike - done)[is_long].clip(0) / (tasks.runs - done)[
            is_long
        ]
        goes_on = self._chance[is_long].sum() / before if before else 0
        self._estimate = np.where(is_long, self._chance, self._estimate * goes_on)
        value = tasks.mean(self._estimate)
        if value.draws is None or not self._chance[~is_long].any():
            return value
        least, most = (
            tasks.mean(chances).draws for chances in (self._chance * is_long, self._chance)
        )
        assert least
        assert most
        return value._replace(draws=Draws(value.draws.plain, least.low, most.high))


def _hals_bins(rounded_edges: Callable[[int], Tensor]) -> Binning:
    """Left-closed, on the edges of numpy.linspace. Three of those lie just above their tenth."""
    left, right = (
        equal_width(BinningSettings([10], ["width"], side), rounded_edges)[0]
        for side in ("left", "right")
    )
    is_above = (np.linspace(0, 1, 11) > left.edges)[1:-1]
    return left._replace(cuts=np.where(is_above, right.cuts, left.cuts))


def _relative_spread(column: str) -> pl.Expr:
    """sd/mean, which is null with fewer than two values, or nothing but zeros."""
    return (pl.col(column).std() / pl.col(column).mean()).fill_nan(None)


def _trajectories(runs: pl.DataFrame, actions: Actions, bootstrap: Bootstrap) -> MetricValues:
    rows = runs["row"].to_numpy()
    paired = (
        runs.with_columns(start=actions.bounds[rows], stop=actions.bounds[rows + 1])
        .filter("correct", pl.col("stop") > pl.col("start"))
        .filter(pl.len().over("unit") > 1)
        .sort("unit", "row")
    )
    if paired.is_empty():
        return {MetricKey(name): UNDEFINED for name in _TRAJECTORY}
    tasks = _Tasks(paired, bootstrap)
    spans = (paired[name].to_numpy(writable=True) for name in ("start", "stop"))
    bounds = np.append(0, tasks.runs.cumsum(dtype=int))
    likenesses = cpu.likeness(actions.codes, next(spans), next(spans), bounds, actions.kinds)
    return {
        MetricKey(name): tasks.mean(of_task)
        for name, of_task in zip(_TRAJECTORY, likenesses, strict=True)
    }
