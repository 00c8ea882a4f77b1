"""Scores under which "I don't know" beats a confident error, and when to call a person."""

import dataclasses
import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from calsweep.core.arrays import Floats, Mask
from calsweep.core.errors import InputError, require
from calsweep.core.lazy import cpu
from calsweep.core.monitor import Monitor
from calsweep.core.needs import OUTCOME, PLAIN_ANSWER, Fate, Keep, Needs, Traits
from calsweep.core.settings import Config
from calsweep.data.keys import Role
from calsweep.data.keys.slices import Slice
from calsweep.stats.figures import Figures
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.ranking import answer_confidence
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.statistics.sample import RowSample
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import NONE, Calibrator, Rows
from calsweep.studies.escalation import Candidates
from calsweep.studies.propensities import Propensities
from calsweep.studies.study import Measured, Study, keyed, reweighted, setting

_PLAIN = Traits(counts=(Fate.UNANSWERED, Fate.UNLABELLED))
_HIGHER = dataclasses.replace(_PLAIN, better="higher")


class Abstention(Study):
    name = "abstention"

    @dataclass(frozen=True)
    class Settings:
        thresholds: list[float] = setting(
            [0.0, 0.5, 0.75, 0.9], "each t, at which an error costs t/(1 - t)"
        )
        error_rates: list[float] = setting(
            [0.05, 0.1], "the most errors allowed in answers that go to no person"
        )
        credit_handoffs: bool | None = setting(
            None, "whether an abstention with a successful outcome was the right action"
        )

    metrics: ClassVar = {
        **dict.fromkeys(("penalised_score", "coverage", "selective_accuracy"), _HIGHER),
        **dict.fromkeys(("abstention_rate", "hallucination_rate"), _PLAIN),
        **dict.fromkeys(("attempt_f", "abstention_precision", "abstention_recall"), _HIGHER),
        **dict.fromkeys(("escalation_share", "escalation_error"), _PLAIN),
    }
    highlights = "penalised_score", "escalation_threshold"

    @classmethod
    def needs(cls, config: Config) -> Needs:
        escalates = bool(cls.settings_in(config).error_rates)
        return Needs(
            offers=(OUTCOME, *PLAIN_ANSWER),
            keep=Keep.ROWS,
            row_bytes=50,
            fit=escalates,
            kept_fit_rows=escalates,
            all_may_abstain=True,
        )

    @classmethod
    def needs_in_any_job(cls, config: Config) -> Needs:
        return Needs(credits_handoffs=cls.settings_in(config).credit_handoffs)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        settings = cls.settings_in(config)
        thresholds, rates = settings.thresholds, settings.error_rates
        is_valid = thresholds and all(0 <= threshold < 1 for threshold in thresholds)
        require(is_valid, "abstention.thresholds", "list numbers from 0 to below 1")
        are_shares = all(0 < rate < 1 for rate in rates)
        require(are_shares, "abstention.error_rates", "lie between 0 and 1")

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        rows = summary.all_rows
        self._is_logged = rows.keys.abstained is not None
        if self.plan.credits_handoffs and not self._is_logged:
            raise InputError(
                f"{self.source.name}: abstention.credit_handoffs needs a column that says which "
                "rows were handed off. Set data.abstained."
            )
        if not (self._is_logged or self.kind.has_confidence):
            raise InputError(
                f"{self.source.name}: the study abstention needs a column that says which rows "
                "abstained, or a confidence to simulate that by. Set data.abstained."
            )
        if not self._is_logged:
            monitor.notes.append("Abstention is simulated: at each t, the rows below t abstain.")
        is_counted = rows.is_scored | rows.keys.is_blank
        if self.plan.needs.propensity_bins:
            # Verified rows stand for the others. Where none was verified, all count as wrong.
            found, weights = Propensities(self), rows.weights.copy()
            weights[found.is_chosen] = found.weights
            is_counted[found.is_chosen] |= found.is_unseen
            rows = reweighted(rows, weights)
        elif (rows.keys.has_role(Role.UNSCORED) & ~is_counted).any():
            raise InputError(
                f"{self.source.name}: some answers have no outcome, so their abstention cannot be "
                "scored. Add verification to `studies`."
            )
        self._rows = rows.renumbered(is_counted)

    def conclude(self) -> Iterator[Measured]:
        yield from self.by_slice(self._rows, self._of_answers)
        if self.settings.error_rates and self.plan.fitted:
            yield from self._escalate()

    def _of_answers(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        sample, rows, scored = part.row_sample, part.rows, part.scored(calibrator)
        values: MetricValues = {}
        keys, credits = rows.keys, self.plan.credits_handoffs
        unscored_right = keys.successes_without_scores(self.kind.has_classes, credits)
        right = scored.correct & rows.is_scored | unscored_right
        known = (rows.is_scored | keys.answered) & self.kind.has_outcome
        credited = np.zeros_like(right)
        if self._is_logged:
            answered = keys.answered
            if credits:  # so an outcome is not that of the answer withheld
                credited, known = right & ~answered, known & answered
            values |= keyed(_rates(sample, answered, right, credited, known))
            if not self.kind.has_outcome:  # every row abstained, and so the job has no accuracy
                values[MetricKey("accuracy")] = mean_of(sample, right)
        for threshold in self.settings.thresholds:
            if not self._is_logged:
                confidence = answer_confidence(scored.confidence, self.kind, calibrator)
                answered = confidence >= self.plan.least_that_meets(threshold, calibrator)
                answered |= ~rows.is_valid  # an unanswered row did not choose to abstain
                values |= keyed(_rates(sample, answered, right, credited, known), threshold)
            cost = threshold / (1 - threshold)
            points = answered * np.where(right, 1, -cost) + credited
            scores = {
                "penalised_score": mean_of(sample, points, (-cost, 1)),
                "coverage": mean_of(sample, answered),
                "selective_accuracy": mean_of(sample, right, among=answered),
            }
            values |= keyed(scores, threshold)
        order = "accuracy", *self.metrics
        return dict(sorted(values.items(), key=lambda item: order.index(item[0].metric)))

    def _escalate(self) -> Iterator[Figures]:
        """Find thresholds on the stated confidence, which can be used as they are, and try them."""
        answers, keys, fit_rows = self._answers(self._rows), self._rows.keys, self.summary.fit_rows
        count = len(self.plan.fold_names)
        if self.plan.needs.propensity_bins:  # only the evaluated rows have propensities
            count, fit_rows = self.plan.split.folds, None
            hashed = cpu.hash_into(keys.unit, self.plan.fold_seed, count)
            answers = answers.with_columns(fold=hashed)
        to_fit = answers if fit_rows is None else self._answers(fit_rows)
        limits = yield from self._thresholds(to_fit.filter("answered"), count)
        confidence, answered = answers["confidence"].to_numpy(), answers["answered"].to_numpy()
        is_wrong = answers["wrong"].to_numpy()
        folds = answers["fold"].to_numpy() + 1 if count else 0
        trusted = {
            rate: (confidence >= limits[rate][keys.model, folds]) & answered for rate in limits
        }

        def compute(part: SliceView, _: Calibrator) -> MetricValues:
            sample, rows = part.row_sample, part.rows.index
            values: MetricValues = {}
            for rate, is_trusted in trusted.items():
                errors = mean_of(sample, is_wrong[rows], among=is_trusted[rows])
                escalated = mean_of(sample, ~is_trusted[rows])
                values |= keyed({"escalation_share": escalated, "escalation_error": errors}, rate)
            return values

        yield from self.by_slice(self._rows, compute, only=NONE)

    def _answers(self, rows: Rows) -> pl.DataFrame:
        keys, stated = rows.keys, rows.scores[NONE]
        columns = {
            "model": keys.model,
            "fold": 0 if keys.fold is None else keys.fold,
            "unit": keys.unit,
            "weight": rows.weights,
            "answered": rows.is_valid & keys.answered,
            "confidence": answer_confidence(stated.confidence, self.kind, NONE),
            "wrong": ~stated.correct | keys.has_role(Role.UNSCORED),
        }
        return pl.DataFrame(columns)

    def _thresholds(
        self, answers: pl.DataFrame, folds: int
    ) -> Generator[Figures, None, dict[float, Floats]]:
        """Yield each model's thresholds. Return them by error rate, [models, 1 + folds]: from all
        fit rows, and from all but each fold."""
        rates, chance = self.settings.error_rates, self.plan.bootstrap.tail
        shape = self.plan.models.size, 1 + folds
        limits = {rate: np.full(shape, math.inf) for rate in rates}
        by_model = answers.partition_by("model", as_dict=True)
        for model in np.unique(self._rows.keys.model).tolist():
            rows = by_model.get((model,), answers.clear())
            values: MetricValues = {}
            for column in range(shape[1]):
                candidates = Candidates(rows.filter(pl.col("fold") != column - 1))
                for rate in rates:
                    limits[rate][model, column] = candidates.lowest(rate, chance)
            for rate, table in limits.items():
                lowest = float(table[model, 0]) if table[model, 0] <= 1 else math.nan
                values |= keyed({"escalation_threshold": MetricValue(lowest, rows=len(rows))}, rate)
            yield Figures(Slice(model), NONE, values)
        return limits


def _rates(
    sample: RowSample, answered: Mask, right: Mask, credited: Mask, known: Mask
) -> dict[str, MetricValue]:
    """Rate the abstentions. `known` is where a row is right or wrong, answered or not."""
    scores = right & answered
    rates = {
        "abstention_rate": mean_of(sample, ~answered),
        "hallucination_rate": mean_of(sample, answered, among=~(scores | credited)),
        "attempt_f": mean_of(sample, scores, among=1 + answered)._replace(rows=sample.rows),
    }
    if (known & ~answered).any() or known.all():
        rates["abstention_precision"] = mean_of(sample, ~right, among=known & ~answered)
    if known.all():
        rates["abstention_recall"] = mean_of(sample, ~answered, among=~right)
    return rates
