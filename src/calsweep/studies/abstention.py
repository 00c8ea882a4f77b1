"""Scores under which "I don't know" beats a confident error, and when to call a person."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl

from calsweep.config.schema import Config
from calsweep.errors import InputError, counted, require
from calsweep.gate.findings import Findings
from calsweep.gate.rules import WORSE_BY, rules_of
from calsweep.keys import Floats, Role
from calsweep.keys.slices import Slice
from calsweep.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.metrics.ratios import mean_of
from calsweep.monitor import Monitor
from calsweep.read.columns import Mask
from calsweep.studies.escalation import Candidates
from calsweep.studies.study import Column, Study, setting
from calsweep.summary.rows import NONE, Calibrator, Rows
from calsweep.tally.ranks import answer_confidence
from calsweep.tally.sample import RowSample
from calsweep.tally.view import SliceView, SummaryView


class Abstention(Study):
    @dataclass
    class Settings:
        thresholds: list[float] = setting(
            [0.0, 0.5, 0.75, 0.9], "each t, at which an error costs t/(1 - t)"
        )
        error_rates: list[float] = setting(
            [0.05, 0.1], "the most errors allowed in answers that go to no person"
        )
        credit_handoffs: bool = setting(
            False, "whether an abstention with a successful outcome was the right action"
        )

    columns: ClassVar = {
        "abstained": Column("auto", "whether the run held back; null simulates that by confidence")
    }
    optional = ("abstained",)
    content, row_bytes = "outcome", 50
    metrics = (
        *("penalised_score", "coverage", "selective_accuracy", "abstention_rate"),
        *("hallucination_rate", "attempt_f", "abstention_precision", "abstention_recall"),
        *("escalation_share", "escalation_error"),
    )
    higher_is_better = (
        *("penalised_score", "coverage", "selective_accuracy", "attempt_f"),
        *("abstention_precision", "abstention_recall"),
    )
    highlights = "penalised_score", "escalation_threshold"

    @classmethod
    def prepare(cls, config: Config) -> None:
        settings = config.of_study("abstention")
        thresholds, rates = settings.thresholds, settings.error_rates
        is_valid = thresholds and all(0 <= threshold < 1 for threshold in thresholds)
        require(is_valid, "abstention.thresholds", "list numbers from 0 to below 1")
        require(
            all(0 < rate < 1 for rate in rates), "abstention.error_rates", "lie between 0 and 1"
        )
        config.study_fits |= bool(rates)
        config.keeps_fit_rows |= bool(rates)

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        self._settings: Abstention.Settings = self.config.of_study("abstention")
        rows = summary.all_rows
        self._is_logged, is_blank = rows.keys.abstained is not None, np.zeros(len(rows), np.bool_)
        if rows.keys.abstained is not None:
            is_blank, self.replaces = rows.keys.has_role(Role.UNSCORED), ("accuracy",)
            if not rows.keys.abstained[is_blank].all():
                raise InputError(
                    f"{self.source.name}: some answers have no outcome, so their abstention cannot "
                    "be scored. Run the study abstention apart, on rows that were all verified."
                )
            if ("accuracy", WORSE_BY) in (rule[:2] for rule in rules_of(self.config.gate)):
                raise InputError(
                    f"{self.source.name}: with logged abstentions, accuracy is not compared "
                    f"between models, so it takes no {WORSE_BY}. Give it a min."
                )
            if blanks := int(is_blank.sum()):
                self.monitor.warn(
                    f"{counted(blanks, 'abstention')} with no outcome or "
                    "confidence count as not right in accuracy, repeats and robustness, and are "
                    "left out of the other metrics."
                )
            right = rows.scores[NONE].correct & rows.is_scored & self.kind.has_outcome
            successes = int((right & rows.keys.abstained).sum())
            if successes and not self._settings.credit_handoffs:
                self.monitor.warn(
                    f"{counted(successes, 'abstention')} with a successful outcome count as not "
                    "right. If that outcome says that handing off was the right action, and not "
                    "that an answer would have been right, set abstention.credit_handoffs=true."
                )
            if (
                self._settings.credit_handoffs
                and self.kind.has_confidence
                and (rows.is_scored & rows.keys.abstained).any()
            ):
                self.monitor.warn(
                    "ECE and the gap hold a hand-off's confidence against whether handing off was "
                    "right. If that confidence is of the answer, measure the answers alone: add "
                    f"{self.source.optional(self.config, 'abstained')} to slices."
                )
        elif self._settings.credit_handoffs:
            raise InputError(
                f"{self.source.name}: abstention.credit_handoffs needs a column that says which "
                "rows were handed off. Set data.abstained."
            )
        elif self.kind.has_confidence:
            self.monitor.warn("Abstention is simulated: at each threshold t, rows below t abstain.")
        else:
            raise InputError(
                f"{self.source.name}: the study abstention needs a column that says which rows "
                "abstained, or a confidence to simulate that by. Set data.abstained."
            )
        self._rows = rows.renumbered(rows.is_scored | is_blank)

    def conclude(self, findings: Findings) -> None:
        self.report(findings, self._rows, self._of_answers)
        if self._settings.error_rates and self.plan.fitted:
            self._escalate(findings)

    def _of_answers(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        sample, rows, scored, values = part.row_sample, part.rows, part.scored(calibrator), {}
        right, known = scored.correct & rows.is_scored, rows.is_scored & self.kind.has_outcome
        credited = np.zeros_like(right)
        if rows.keys.abstained is not None:
            answered = ~rows.keys.abstained
            if self._settings.credit_handoffs:  # so an outcome is not that of the answer withheld
                credited, known = right & ~answered, known & answered
            values = {MetricKey("accuracy"): mean_of(sample, right & answered | credited)}
            values |= _rates(sample, answered, right, credited, known, None)
        for threshold in self._settings.thresholds:
            if not self._is_logged:
                confidence = answer_confidence(scored.confidence, self.kind, calibrator)
                answered = confidence >= self.plan.least_that_meets(threshold, calibrator)
                values |= _rates(sample, answered, right, credited, known, threshold)
            values |= _scores(sample, answered, right, credited, threshold)
        order = "accuracy", *self.metrics
        return dict(sorted(values.items(), key=lambda item: order.index(item[0].metric)))

    def _escalate(self, findings: Findings) -> None:
        """On the stated confidence, so that a threshold can be used as it is."""
        answers, keys = self._answers(self._rows), self._rows.keys
        to_fit = answers if self.summary.fit_rows is None else self._answers(self.summary.fit_rows)
        limits = self._thresholds(to_fit.filter("answered"), findings)
        confidence, answered, is_wrong = (
            answers[name].to_numpy() for name in ("confidence", "answered", "wrong")
        )
        folds = 0 if keys.fold is None else keys.fold + 1
        trusted = {
            rate: (confidence >= limits[rate][keys.model, folds]) & answered for rate in limits
        }

        def compute(part: SliceView, _: Calibrator) -> MetricValues:
            sample, rows, values = part.row_sample, part.rows.index, {}
            for rate, is_trusted in trusted.items():
                errors = mean_of(sample, is_wrong[rows], among=is_trusted[rows])
                values[MetricKey("escalation_share", param=rate)] = mean_of(
                    sample, ~is_trusted[rows]
                )
                values[MetricKey("escalation_error", param=rate)] = errors
            return values

        self.report(findings, self._rows, compute, only=NONE)

    def _answers(self, rows: Rows) -> pl.DataFrame:
        keys, stated = rows.keys, rows.scores[NONE]
        return pl.DataFrame(
            {
                "model": keys.model,
                "fold": 0 if keys.fold is None else keys.fold,
                "unit": keys.unit,
                "weight": rows.weights,
                "answered": rows.is_valid & keys.answered,
                "confidence": answer_confidence(stated.confidence, self.kind, NONE),
                "wrong": ~stated.correct,
            }
        )

    def _thresholds(self, answers: pl.DataFrame, findings: Findings) -> dict[float, Floats]:
        """By error rate, [models, 1 + folds]: from all fit rows, and from all but each fold."""
        rates, chance = self._settings.error_rates, self.plan.bootstrap.tail
        shape = self.plan.models.size, 1 + len(self.plan.fold_names)
        limits = {rate: np.full(shape, math.inf) for rate in rates}
        by_model = answers.partition_by("model", as_dict=True)
        for model in np.unique(self._rows.keys.model).tolist():
            rows, values = by_model.get((model,), answers.clear()), {}
            for column in range(shape[1]):
                candidates = Candidates(rows.filter(pl.col("fold") != column - 1))
                for rate in rates:
                    limits[rate][model, column] = candidates.lowest(rate, chance)
            for rate, table in limits.items():
                level = float(table[model, 0]) if table[model, 0] <= 1 else math.nan
                values[MetricKey("escalation_threshold", param=rate)] = MetricValue(
                    level, rows=len(rows)
                )
            findings.add(Slice(model), NONE, values)
        return limits


def _scores(
    sample: RowSample, answered: Mask, right: Mask, credited: Mask, threshold: float
) -> MetricValues:
    cost = threshold / (1 - threshold)
    score = mean_of(sample, answered * np.where(right, 1, -cost) + credited, (-cost, 1))
    return {
        # With bounds of -1 and 1, the gate would take the score's absolute value.
        MetricKey("penalised_score", param=threshold): score._replace(bounds=(-math.inf, 1)),
        MetricKey("coverage", param=threshold): mean_of(sample, answered),
        MetricKey("selective_accuracy", param=threshold): mean_of(sample, right, among=answered),
    }


def _rates(
    sample: RowSample,
    answered: Mask,
    right: Mask,
    credited: Mask,
    known: Mask,
    threshold: float | None,
) -> MetricValues:
    """`known` is where a row is right or wrong, whether or not it was answered."""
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
    return {MetricKey(name, param=threshold): value for name, value in rates.items()}
