"""Whether a model's uncertainty tells the rows from outside its distribution from its own."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calsweep.calibrate.score import Scorer
from calsweep.core.arrays import Floats, Mask, fetch, map_arrays
from calsweep.core.errors import InputError, counted, listing, require
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, EVERY_CLASS, MEMBERS, ONE_LABEL, ORDER, Keep, Needs
from calsweep.core.settings import Config
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.io.read.columns import floats
from calsweep.io.read.types import is_number
from calsweep.kernels.rows import MOST_ROUNDING
from calsweep.stats.metrics.detection import DETECTION
from calsweep.stats.metrics.estimate import MetricValues
from calsweep.stats.metrics.ranking import Ranking, Selection
from calsweep.stats.metrics.ratios import UNDEFINED
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.levels import Levels
from calsweep.stats.statistics.outside import WithOutside, keeping_rows
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.levels import level_of_score
from calsweep.stats.summary.rows import Calibrator, Rows, ScoredBatch
from calsweep.stats.summary.sums import on_host
from calsweep.studies.study import Column, Fitting, Study, keyed, setting

# What each score needs of the input.
_SCORES = {
    "confidence": (ORDER,),
    "entropy": (CONFIDENCE, EVERY_CLASS),
    "mutual_information": (CONFIDENCE, MEMBERS),
    "energy": (CONFIDENCE, EVERY_CLASS),
}
_ROW_BYTES = 200  # of its own copy of each row, at the peak


class Ood(Study):
    name = "ood"

    @dataclass(frozen=True)
    class Settings:
        score: str = setting(
            "confidence", "or entropy, mutual_information, energy; data.uncertainty replaces it"
        )

    columns: ClassVar = {
        "ood_score": Column(None, "in place of ood.score; higher is further outside", "number")
    }
    metrics: ClassVar = dict(DETECTION)
    highlights = tuple(DETECTION)

    @classmethod
    def needs(cls, config: Config) -> Needs:
        offers = _SCORES.get(_score_in(config), ())
        reads = ("ood_score",)
        return Needs(
            offers=(*offers, ONE_LABEL),
            keep=Keep.ROWS,
            row_bytes=_ROW_BYTES,
            reads=reads,
            outside=True,
        )

    @classmethod
    def settings_in(cls, config: Config) -> Ood.Settings:
        return cls.Settings(_score_in(config))

    @classmethod
    def check_settings(cls, config: Config) -> None:
        score = getattr(config, cls.name).score
        way_out = "Name a column of your own with data.ood_score"
        require(score in _SCORES, "ood.score", f"be one of {listing(_SCORES)}. {way_out}")

    @classmethod
    def check(cls, plan: Plan) -> None:
        kind, source, score = plan.kind, plan.source, plan.studies[cls.name].score
        kind.require(f"ood.score={score}", _SCORES.get(score, ()))
        if score == "energy" and (source.members or not (kind.stores_logits and kind.is_vector)):
            raise InputError(_no_energy(plan))
        if (column := plan.column("ood_score")) and not is_number(source.type_of(column)):
            raise source.wrong_type(column, "data.ood_score", "a number")
        if not plan.evaluated.census.rows[Role.OUTSIDE]:
            split = plan.evaluated.reader.split_column
            among = f" among those whose {split!r} is {plan.split.eval!r} or null" if split else ""
            raise InputError(
                f"{source.name}: the study ood needs rows from outside, and column "
                f"{kind.data.ood!r} marks none{among}, but for any with a weight of 0 or in "
                "padding (data.ignore_label). Add some, or leave it out of `studies`."
            )

    @classmethod
    def learn(cls, fitting: Fitting) -> Rows | None:
        """Score the rows of both sides, each with the level of its score; on the first rank."""
        plan, passes, _, fits, _ = fitting
        scorer, score = Scorer(keeping_rows(plan), fits), plan.studies[cls.name].score

        def of_batch(batch: Batch) -> list[Rows]:
            on_device = scorer.score(batch)
            scored, keys = fetch(on_device), batch.keys
            is_due = keys.has_answer | keys.has_role(Role.EVALUATED)
            is_valid, notes = batch.valid_rows(scored.invalid, is_due), {}
            if keys.unanswered is not None:
                is_valid &= ~keys.unanswered
            if score == "confidence":
                scored = scorer.with_levels(scored)
            else:
                for calibrator, own in scored.scores.items():
                    notes[score] = _uncertainty(plan, batch, on_device, calibrator)
                    level = level_of_score(-notes[score])
                    scored.scores[calibrator] = dataclasses.replace(own, level=level)
                _require_scores(plan, batch, np.isnan(notes[score]) & is_valid)
            scores = map_arrays(on_host, scored.scores)
            return [Rows(keys, scores, is_valid, notes, np.arange(len(keys)))]

        roles = Role.EVALUATED, Role.OUTSIDE
        parts = passes.fold(roles, of_batch, "ood scores", again=True, everywhere=False)
        return Rows.joined(parts) if parts else None

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        rows: Rows = self.learned
        is_outside = rows.keys.has_role(Role.OUTSIDE)
        if "energy" in rows.notes:
            is_raw = rows.is_valid & (np.abs(rows.notes["energy"]) > MOST_ROUNDING)
            if not np.isin(rows.keys.model[rows.is_valid], rows.keys.model[is_raw]).all():
                raise InputError(_no_energy(self.plan))
        if dropped := int(np.count_nonzero(is_outside & ~rows.is_valid)):
            monitor.warn(f"The study ood has no score for {counted(dropped, 'row')} from outside.")
        self.view = WithOutside(summary, rows)

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        if not isinstance(part.summary, WithOutside):
            return {}
        is_inside = part.rows.keys.has_role(Role.EVALUATED)
        if is_inside.all() or not is_inside.any():
            return keyed(dict.fromkeys(DETECTION, UNDEFINED))
        order = Selection if self.settings.score == "confidence" else Levels
        points = dataclasses.replace(order.of(part, calibrator).points, outcome=is_inside)
        levels, missing = Ranking(part.row_sample, points), part.summary.missing(part.slice)
        values = {name: metric.compute(levels) for name, metric in DETECTION.items()}
        return keyed({name: value.exposed(beside=missing) for name, value in values.items()})


def _score_in(config: Config) -> str:
    """Name the score: "column" for data.ood_score. An uncertainty's order is a confidence's."""
    if getattr(config.data, "ood_score", None):
        return "column"
    return "confidence" if config.data.uncertainty else str(getattr(config, Ood.name).score)


def _uncertainty(plan: Plan, batch: Batch, scored: ScoredBatch, calibrator: Calibrator) -> Floats:
    """Give the score [n], in which higher is further outside. Only entropy is calibrated."""
    score = plan.studies[Ood.name].score
    if score == "column":
        return floats(batch.columns()[str(plan.column("ood_score"))])
    if score == "entropy":
        return on_host(scored.entropy(calibrator))
    if score == "energy":
        return -on_host(batch.prepared.double().logsumexp(1))
    return on_host(batch.information)


def _require_scores(plan: Plan, batch: Batch, lacks: Mask) -> None:
    if lacks.any():
        row = batch.compact.rows[int(lacks.argmax())]
        complaint = "the score is null or NaN. Give every row one."
        raise plan.source.bad_row(str(plan.column("ood_score")), row, complaint)


def _no_energy(plan: Plan) -> str:
    return (
        f"{plan.source.name}: ood.score=energy needs one model's raw logits, and those of column "
        f"{plan.kind.columns[0]!r} are normalised, so every row has the same. Choose another score."
    )
