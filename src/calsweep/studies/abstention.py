"""Scores under which "I don't know" beats a confident error, and when to call a person."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl
from torch import Tensor

from calsweep.config.schema import Config
from calsweep.errors import InputError, counted, require
from calsweep.gate.findings import Findings
from calsweep.grouping.bootstrap import Sample
from calsweep.grouping.slices import Slice
from calsweep.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.metrics.ratios import mean_of
from calsweep.read.keys import Keys
from calsweep.read.screen import Mask
from calsweep.score import NONE, Calibrator
from calsweep.studies.escalation import Candidates
from calsweep.studies.stated import read_stated
from calsweep.studies.study import Column, Context, Study, setting
from calsweep.tally import Tallier, of_answer


class Abstention(Study):
    @dataclass
    class Settings:
        thresholds: list[float] = setting(
            [0.0, 0.5, 0.75, 0.9], "each t, at which an error costs t/(1 - t)"
        )
        error_rates: list[float] = setting(
            [0.05, 0.1], "the most errors allowed in answers that go to no person"
        )

    columns: ClassVar = {
        "abstained": Column("auto", "whether the run held back; null simulates that by confidence")
    }
    optional = ("abstained",)
    needs = "outcome"
    metrics = (
        *("penalised_score", "coverage", "selective_accuracy", "abstention_rate"),
        *("hallucination_rate", "attempt_f", "abstention_precision", "abstention_recall"),
        *("escalation_share", "escalation_error"),
    )
    highlights = "penalised_score", "escalation_threshold"

    @classmethod
    def prepare(cls, config: Config) -> None:
        thresholds, rates = vars(config.of_study("abstention")).values()
        is_valid = thresholds and all(0 <= each < 1 for each in thresholds)
        require(is_valid, "abstention.thresholds", "list numbers from 0 to below 1")
        require(
            all(0 < each < 1 for each in rates), "abstention.error_rates", "lie between 0 and 1"
        )
        config.study_fits |= bool(rates)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings: Abstention.Settings = self.config.of_study("abstention")
        scored, blank = self.rows.keys, self.dataset.unscored
        self._is_logged = scored.abstained is not None
        if blank is not None and blank.abstained is not None:
            unverified, blank = not blank.abstained.all(), blank.where(blank.abstained)
            if unverified:
                raise InputError(
                    f"{self.source.name}: some answers have no outcome, so their abstention cannot "
                    "be scored. Run the study abstention apart, on rows that were all verified."
                )
        self._keys = scored.followed_by(blank if self._is_logged else None)
        self._is_known = self._padded(np.full(len(scored), self.rows.layout.content != "nothing"))
        if self._is_logged:
            self.replaces = ("accuracy",)
            if len(self._keys) > len(scored):
                self.monitor.warn(
                    f"{counted(len(self._keys) - len(scored), 'abstention')} with no outcome or "
                    "confidence count as not right in accuracy and repeats, and in no other study."
                )
        elif self.rows.layout.has_confidence:
            self.monitor.warn("Abstention is simulated: at each threshold t, rows below t abstain.")
        else:
            raise InputError(
                f"{self.source.name}: the study abstention needs a column that says which rows "
                "abstained, or a confidence to simulate that by. Set data.abstained."
            )

    def _padded(self, of_scored: Mask | Tensor) -> Mask:
        """With False for the rows that were not scored."""
        own = of_scored.cpu().numpy() if isinstance(of_scored, Tensor) else of_scored
        return np.append(own, np.zeros(len(self._keys) - len(own), np.bool_))

    def conclude(self, tallier: Tallier, findings: Findings) -> None:
        by_calibrator = {}
        for calibrator, scored in self.rows.scored.items():
            confidence = of_answer(scored.confidence, self.rows, calibrator).cpu().numpy()
            by_calibrator[calibrator] = confidence, self._padded(scored.correct)

        def read(tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues:
            sample, rows = each.sample(self._keys, tallier.bootstrap), each.members
            confidence, correct = by_calibrator[calibrator]
            right, known, found = correct[rows], self._is_known[rows], {}
            if self._keys.abstained is not None:
                answered = ~self._keys.abstained[rows]
                found = {MetricKey("accuracy"): mean_of(sample, right & answered)}
                found |= _rates(sample, answered, right, known, None)
            for threshold in self._settings.thresholds:
                if not self._is_logged:
                    answered = confidence[rows] >= self.rows.least_that_meets(threshold, calibrator)
                    found |= _rates(sample, answered, right, known, threshold)
                found |= _scores(sample, answered, right, threshold)
            order = "accuracy", *self.metrics
            return dict(sorted(found.items(), key=lambda item: order.index(item[0].metric)))

        self.report(findings, tallier, self._keys, read)
        if self._settings.error_rates and self.dataset.to_fit:
            self._escalate(tallier, findings)

    def _escalate(self, tallier: Tallier, findings: Findings) -> None:
        """On the stated confidence, so that a threshold can be used as it is."""
        assert self.dataset.to_fit
        scored = self.rows.keys
        plain = self.rows.uncalibrated, self.rows.correct_as_stated
        evaluated = self._answers(scored, *plain)
        to_fit = evaluated
        if self.dataset.method != "folds":
            predictions, keys, _ = self.dataset.to_fit
            to_fit = self._answers(*read_stated(predictions, keys, self.monitor, "thresholds"))
        limits = self._thresholds(to_fit.filter("answered"), findings)
        folds = 0 if scored.fold is None else scored.fold + 1
        is_wrong, confidence = self._padded(~plain[1]), evaluated["confidence"].to_numpy()
        trusted = {
            rate: self._padded(
                (confidence >= table[scored.model, folds]) & evaluated["answered"].to_numpy()
            )
            for rate, table in limits.items()
        }

        def read(tallier: Tallier, each: Slice, _: Calibrator) -> MetricValues:
            sample, rows, found = each.sample(self._keys, tallier.bootstrap), each.members, {}
            for rate, is_trusted in trusted.items():
                own = is_trusted[rows]
                found[MetricKey("escalation_share", param=rate)] = mean_of(sample, ~own)
                errors = mean_of(sample, is_wrong[rows], among=own)
                found[MetricKey("escalation_error", param=rate)] = errors
            return found

        self.report(findings, tallier, self._keys, read, only=NONE)

    def _answers(self, keys: Keys, confidence: Tensor, correct: Tensor) -> pl.DataFrame:
        return pl.DataFrame(
            {
                "model": keys.model,
                "fold": 0 if keys.fold is None else keys.fold,
                "unit": keys.unit,
                "weight": 1.0 if keys.weight is None else keys.weight,
                "answered": True if keys.abstained is None else ~keys.abstained,
                "confidence": of_answer(confidence, self.rows, NONE).cpu().numpy(),
                "wrong": ~correct.cpu().numpy(),
            }
        )

    def _thresholds(self, answers: pl.DataFrame, findings: Findings) -> dict[float, np.ndarray]:
        """By error rate, [models, 1 + folds]: from all fit rows, and from all but each fold."""
        rates, chance = self._settings.error_rates, (1 - self.config.bootstrap.level) / 2
        shape = self.rows.models.size, 1 + len(self.dataset.fold_names)
        found = {rate: np.full(shape, math.inf) for rate in rates}
        by_model = answers.partition_by("model", as_dict=True)
        for model in np.unique(self._keys.model).tolist():
            own = by_model.get((model,), answers.clear())
            for column in range(shape[1]):
                candidates = Candidates(own.filter(pl.col("fold") != column - 1))
                for rate in rates:
                    found[rate][model, column] = candidates.lowest(rate, chance)
            readings = {}
            for rate, table in found.items():
                level = float(table[model, 0]) if table[model, 0] <= 1 else math.nan
                readings[MetricKey("escalation_threshold", param=rate)] = MetricValue(
                    level, rows=len(own)
                )
            findings.add(Slice.whole(model), NONE, readings)
        return found


def _scores(sample: Sample, answered: Mask, right: Mask, threshold: float) -> MetricValues:
    cost = threshold / (1 - threshold)
    score = mean_of(sample, answered * np.where(right, 1, -cost), (-cost, 1))
    return {
        # With bounds of -1 and 1, the gate would take the score's absolute value.
        MetricKey("penalised_score", param=threshold): score._replace(bounds=(-math.inf, 1)),
        MetricKey("coverage", param=threshold): mean_of(sample, answered),
        MetricKey("selective_accuracy", param=threshold): mean_of(sample, right, among=answered),
    }


def _rates(
    sample: Sample, answered: Mask, right: Mask, known: Mask, threshold: float | None
) -> MetricValues:
    """`known` is where a row is right or wrong, whether or not it was answered."""
    scores = right & answered
    found = {
        "abstention_rate": mean_of(sample, ~answered),
        "hallucination_rate": mean_of(sample, answered, among=~scores),
        "attempt_f": mean_of(sample, scores, among=1 + answered)._replace(rows=sample.rows),
    }
    if (known & ~answered).any() or known.all():
        found["abstention_precision"] = mean_of(sample, ~right, among=known & ~answered)
    if known.all():
        found["abstention_recall"] = mean_of(sample, ~answered, among=~right)
    return {MetricKey(name, param=threshold): reading for name, reading in found.items()}
