"""Split conformal sets: how often they hold the label, and how large they are.

The methods are lac (Sadinle, Lei and Wasserman 2019) and aps (Romano, Sesia and Candès 2020).
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from calsweep.calibrate.best import fit_calibrators
from calsweep.calibrate.prediction_sets import METHODS, THRESHOLDS, Sets, threshold
from calsweep.calibrate.score import Scorer
from calsweep.core import machine
from calsweep.core.arrays import Codes, Floats, Indices, concatenate, send, take
from calsweep.core.errors import InputError, listing, require
from calsweep.core.lazy import Tensor
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, EVERY_CLASS, PLAIN_ANSWER, Needs, Traits
from calsweep.core.settings import Config
from calsweep.data.batch import Batch
from calsweep.data.keys.units import RandomFolds
from calsweep.data.passes import Passes
from calsweep.data.plan import Dataset
from calsweep.io.read.columns import rows_by_code
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues, draws_of_mean
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator, ScoredBatch
from calsweep.stats.summary.sums import on_host
from calsweep.studies.study import Fitting, Study, setting

_FIGURES = {
    "coverage": Traits(is_compared=True),
    "set_size": Traits(better="lower", is_compared=True),
}
_MOST_ALPHAS, _FOLDS = 20, 10
_COPIES = 3  # of the fit rows' scores, while their parts are joined and sorted


class _FitRows(NamedTuple):
    model: Codes
    fold: Any
    label: Codes | None  # if each class has a threshold
    weight: Floats | None
    scores: dict[tuple[Calibrator, str], Floats]


class _Learned(NamedTuple):
    classes: int
    # [α, models, 1 + folds, 1 or K]: from all fit rows, and then without each fold.
    thresholds: dict[tuple[Calibrator, str], Floats]


def _set_columns(
    plan: Plan,
    batch: Batch,
    scored: ScoredBatch,
    calibrator: Calibrator,
    learned: Mapping[str, Any],
) -> dict[str, Tensor]:
    keys, device, columns = batch.keys, batch.labels.device, {}
    settings: Conformal.Settings = plan.studies[Conformal.name]
    sets = Sets(scored.probabilities(calibrator), keys.row, plan.split.seed)
    found = learned[Conformal.name].thresholds
    column = 0 if keys.fold is None else keys.fold + 1
    fits = batch.send(keys.model.astype(np.int64) * (1 + len(plan.fold_names)) + column)
    for method, (at, alpha) in itertools.product(settings.methods, enumerate(settings.alphas)):
        thresholds = send(found[calibrator, method][at], device).flatten(0, 1)[fits]
        covers, sizes = sets.coverage_and_sizes(method, thresholds, batch.labels)
        sizes = sizes if batch.lengths is None else sizes.minimum(batch.lengths)
        columns[_column(MetricKey(f"{method}_coverage", param=alpha))] = covers
        columns[_column(MetricKey(f"{method}_set_size", param=alpha))] = sizes.double()
    return columns


class _SetSums(Statistic):
    """For each method and α, the sums of holding the label and of the set's size."""

    name = "conformal"
    per_row = _set_columns

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return tuple(map(_column, _keys(plan)))


class Conformal(Study):
    name = "conformal"

    @dataclass(frozen=True)
    class Settings:
        alphas: list[float] = setting(
            [0.1], "the shares of rows whose set may miss the label", distinct=True
        )
        methods: list[str] = setting(
            list(METHODS), "lac gives the smallest sets, and aps adapts", distinct=True
        )
        by_class: bool = setting(False, "give each class a threshold, so that each is covered")

    metrics: ClassVar = {f"{m}_{name}": _FIGURES[name] for m in METHODS for name in _FIGURES}
    statistics = (_SetSums,)
    highlights = tuple(metrics)

    @classmethod
    def needs(cls, config: Config) -> Needs:
        return Needs(offers=(CONFIDENCE, EVERY_CLASS, *PLAIN_ANSWER), whole_source=True, fit=True)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        settings: Conformal.Settings = cls.settings_in(config)
        alphas, methods = settings.alphas, settings.methods
        are_shares = 0 < len(alphas) <= _MOST_ALPHAS and all(0 < alpha < 1 for alpha in alphas)
        require(are_shares, "conformal.alphas", f"have 1 to {_MOST_ALPHAS} values between 0 and 1")
        are_known = methods and set(methods) <= set(METHODS)
        require(are_known, "conformal.methods", "be lac, aps or both")

    @classmethod
    def check(cls, plan: Plan) -> None:
        assert plan.fitted
        rows, columns = plan.fitted.census.rows[plan.fit_role], len(_scorings(plan)) + 2
        size, free = 8 * _COPIES * rows * columns, machine.available_memory()
        if size > free:
            raise InputError(
                f"{plan.source.name}: the conformal scores of {rows:,} fit rows need about "
                f"{size / 1e9:.2g} GB of memory, over the limit of the {free / 1e9:.2g} GB that "
                "are free. Fit on fewer rows, with split.fit_path or a column `split`."
            )

    @classmethod
    def learn(cls, fitting: Fitting) -> _Learned:
        plan, _, passes, fits, monitor = fitting
        assert passes
        scorer, scorings, seed = Scorer(plan, fits), _scorings(plan), plan.split.seed
        by_class = plan.studies[cls.name].by_class
        flexible = [one for one in plan.scored_calibrators if one.is_fitted and not one.is_scaling]
        unseen = _scorer_of_folds(plan) if flexible and not plan.fold_names else None

        def of_batch(batch: Batch) -> list[_FitRows]:
            scored, keys = scorer.score(batch), batch.keys
            held_out = unseen.score(batch.within(unseen.plan)) if unseen else scored
            scores: dict[tuple[Calibrator, str], Floats] = {}
            for calibrator, some in itertools.groupby(scorings, lambda scoring: scoring[0]):
                chances = (held_out if calibrator in flexible else scored).probabilities(calibrator)
                sets = Sets(chances, keys.row, seed, plan.method == "path")
                scores |= {one: on_host(sets.scores(one[1], batch.labels)) for one in some}
            rows = _FitRows(
                keys.model, keys.fold, keys.label if by_class else None, keys.weight, scores
            )
            return [take(rows, batch.valid_rows(scored.invalid))]

        rows = concatenate(passes.fold([plan.fit_role], of_batch, "conformal scores", again=True))
        thresholds = _thresholds(plan, rows, passes.classes if by_class else 1)
        for at, alpha in enumerate(plan.studies[cls.name].alphas):
            is_open = np.isinf(thresholds[scorings[0]][at]).any(axis=1)
            for model in np.intersect1d(rows.model, np.flatnonzero(is_open.any(axis=1))).tolist():
                classes = np.flatnonzero(is_open[model]) if by_class else None
                monitor.warn(_too_few(alpha, plan.models.describe(model), classes))
        return _Learned(passes.classes, thresholds)

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        tally, sample, values = _SetSums(part, calibrator).tally, part.sample, {}
        weight, *totals = tally.totals[:, 0]
        replicates = tally.resample()[:, 0] if part.bootstrap.resamples else None
        keys = zip(_keys(self.plan), itertools.cycle(_FIGURES), totals, strict=False)
        for at, (key, figure, total) in enumerate(keys, 1):
            most = max(self.learned.classes, total / weight) if figure == "set_size" else 1
            draws = None
            if replicates is not None:
                weights = replicates[0]
                draws = draws_of_mean(replicates[at] / weights, weights, (0, most), sample)
            values[key] = MetricValue(min(total / weight, most), draws, (0, most))
        return values

    def stored(self) -> dict[tuple[str, int, int], dict[str, Any]]:
        alphas = self.settings.alphas
        stored: dict[tuple[str, int, int], dict[str, Any]] = {}
        for (calibrator, method), table in self.learned.thresholds.items():
            if calibrator not in self.plan.calibrators or calibrator.name == "fixed":
                continue
            for model, column in np.ndindex(table.shape[1:3]):
                own = table[:, model, column, slice(None) if self.settings.by_class else 0]
                found = np.where(np.isinf(own), np.array(None), own).tolist()
                of_fit = stored.setdefault((calibrator.name, model, column), {THRESHOLDS: {}})
                of_fit[THRESHOLDS][method] = dict(zip(map(repr, alphas), found, strict=True))
        return stored


def _thresholds(plan: Plan, rows: _FitRows, classes: int) -> dict[tuple[Calibrator, str], Floats]:
    """Find the thresholds of each model and class, as `_Learned` has them."""
    alphas, models = plan.studies[Conformal.name].alphas, plan.models.size
    shape = len(alphas), models, 1 + len(plan.fold_names), classes
    thresholds = {scoring: np.full(shape, np.inf) for scoring in rows.scores}
    groups = rows.model if rows.label is None else rows.model * classes + rows.label
    for group, members in enumerate(rows_by_code(groups, models * classes)):
        model, label = divmod(group, classes)
        of_group = rows if models * classes == 1 else take(rows, members)
        for column in range(shape[2]) if len(members) else ():
            own = take(of_group, of_group.fold != column - 1) if column else of_group
            for scoring, (at, alpha) in itertools.product(rows.scores, enumerate(alphas)):
                found = threshold(own.scores[scoring], own.weight, alpha)
                thresholds[scoring][at, model, column, label] = found
    return thresholds


def _scorer_of_folds(plan: Plan) -> Scorer:
    """Cross-fit on the fit rows, as a flexible calibrator flatters the rows that it has seen."""
    assert plan.fitted
    reader, census = plan.fitted
    folds = RandomFolds.by_hash_alone((plan.models.size, _FOLDS), plan.fold_seed)
    fitted = Dataset(reader, dataclasses.replace(census, random_folds=folds))
    inner = dataclasses.replace(plan, fitted=fitted, fold_names=list(map(str, range(_FOLDS))))
    passes = Passes(inner, fitted, Monitor())
    fits = fit_calibrators(inner, passes, Monitor())
    passes.release()
    return Scorer(inner, fits)


def _too_few(alpha: float, whose: str, classes: Indices | None) -> str:
    fewest = math.ceil(round(1 / alpha, 9)) - 1
    held = "every class" if classes is None else f"the classes {listing(classes.tolist(), 5)}"
    return f"At α = {alpha:g}, sets{whose} hold {held}: a threshold needs {fewest:,} fit rows."


def _scorings(plan: Plan) -> list[tuple[Calibrator, str]]:
    methods = plan.studies[Conformal.name].methods
    return list(itertools.product(plan.scored_calibrators, methods))


def _keys(plan: Plan) -> list[MetricKey]:
    settings = plan.studies[Conformal.name]
    every = itertools.product(settings.methods, settings.alphas, _FIGURES)
    return [MetricKey(f"{method}_{figure}", param=alpha) for method, alpha, figure in every]


def _column(key: MetricKey) -> str:
    return f"{key.metric} at {key.param!r}"
