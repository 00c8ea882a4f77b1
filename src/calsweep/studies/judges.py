"""A panel of the judges that pass the gate, which then votes on every item."""

from dataclasses import dataclass
from typing import Any, ClassVar

import polars as pl

from calsweep.batch import Batch
from calsweep.bootstrap import Bootstrap
from calsweep.config.schema import Config
from calsweep.errors import InputError, listing, require
from calsweep.fit.calibrators import Calibrators
from calsweep.gate.findings import Findings
from calsweep.gate.rules import Rule, rules_of
from calsweep.keys import Role
from calsweep.keys.slices import Slice, joined
from calsweep.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.metrics.ratios import UNDEFINED, mean_of
from calsweep.monitor import Monitor
from calsweep.plan import Plan
from calsweep.read.source import Source
from calsweep.studies.ballots import answers_of, read_ballots
from calsweep.studies.panels import AGENT, panels_of
from calsweep.studies.study import Study, setting
from calsweep.summary.rows import NONE, Calibrator
from calsweep.tally.sample import RowSample
from calsweep.tally.view import SummaryView

_SUREST = 1 - 1e-6  # so that judges who are certain can still be outvoted
_TIE = 1e-9


class Judges(Study):
    @dataclass
    class Settings:
        calibrator: str = setting("temperature", "whose log-odds weigh the votes")

    columns: ClassVar = {"agent": AGENT}
    required = ("agent",)
    reads, unlabelled = ("id", "prediction"), (Role.UNSCORED, Role.UNLABELLED)
    unit, row_bytes = "item", 150
    metrics = joint = "panel_accuracy", "panel_gap", "panel_brier"
    higher_is_better = "panel_accuracy", "unscreened_accuracy"
    highlights = "panel_accuracy", "panel_gap", "unscreened_accuracy"

    @classmethod
    def prepare(cls, config: Config) -> None:
        of_judges = [rule for rule in rules_of(config.gate) if rule.metric not in cls.metrics]
        if not of_judges:
            raise InputError("The study judges needs a gate to screen them by. Set gate.epsilon.")
        fitted = [name for name in config.calibrators if name != "fixed"]
        is_there = config.of_study("judges").calibrator in fitted
        require(is_there, "judges.calibrator", f"be one of the calibrators, {listing(fitted)}")
        config.data.by.append(config.study_columns["data.agent"])
        config.keeps_unlabelled = True

    @classmethod
    def columns_read(cls, source: Source, config: Config) -> list[str]:
        label = [config.data.label] if config.data.prediction else []
        return super().columns_read(source, config) + label

    @classmethod
    def annotate(cls, plan: Plan, fits: Calibrators | None, batch: Batch) -> dict[str, Any]:
        name = plan.config.of_study("judges").calibrator
        parameters = fits.by_group(name, plan.device) if fits and name != "none" else None
        return answers_of(batch, name, parameters, plan.fit_groups(batch.keys))

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        if not self.kind.has_classes and not self.config.data.prediction:
            raise InputError(
                f"{self.source.name}: the study judges needs each judge's answer beside its "
                "confidence. Set data.prediction to that column, and data.label to the reference. "
                "With data.top_logprobs, list the answers in data.classes instead."
            )

    def conclude(self, findings: Findings) -> None:
        findings.gate.settle()
        left_out = findings.gate.make_advisory()
        calibrator = self.config.of_study("judges").calibrator
        ballots, answers, classes = read_ballots(rows := self.summary.all_rows, self.plan)
        names = list(map(joined, self.plan.models.names()))
        for judges, panel in panels_of(self.plan.models, self.config, findings.tables):
            of_panel = ballots.filter(pl.col("judge").is_in(judges))
            passing = [judge for judge in judges if judge not in left_out]
            verdict = "pass" if passing else "fail"
            findings.gate.record_verdict(
                Slice(panel), Rule("panel_size", "min", 1), len(passing), verdict
            )
            if silenced := [names[judge] for judge in judges if judge in left_out]:
                self.monitor.warn(f"No vote for judges that do not pass: {listing(silenced)}.")

            screened = _vote(of_panel, pl.col("judge").is_in(passing), "calibrated", classes)
            unscreened = _vote(of_panel, pl.lit(True), "stated", classes)
            size = {MetricKey("panel_size"): MetricValue(len(passing), rows=len(of_panel))}
            whole = Slice(panel)
            values = size | _scores("panel", screened, self.plan.bootstrap)
            findings.add(whole, Calibrator(calibrator), values, always_binds=True)
            self._warn_of_gap(values[MetricKey("panel_gap")].value)
            findings.add(whole, NONE, _scores("unscreened", unscreened, self.plan.bootstrap))

            items = screened if passing else screened.clear()
            words = pl.Series(answers, dtype=pl.String)
            findings.tables.own("panel").add(
                model=panel,
                unit=self.ids(rows[items["row"].to_numpy()]),
                n=items["votes"].to_numpy(),
                verdict=words.gather(items["answer"]).to_numpy(),
                confidence=items["confidence"].to_numpy(),
                reference=words.gather(items["reference"]).to_numpy(),
            )

    def _warn_of_gap(self, gap: float) -> None:
        rules = rules_of(self.config.gate)
        ceilings = [r.bound for r in rules if r.side == "max" and r.metric in ("ece", "gap")]
        if ceilings and abs(gap) > (bound := min(ceilings)):
            self.monitor.warn(
                f"The judges pass at {bound:g}, but their panel's own gap is {gap:.3f}: its vote "
                "takes their errors as independent. To hold the panel to that bound too, add the "
                f"rule {{metric: panel_gap, max: {bound:g}}}."
            )


def _vote(ballots: pl.DataFrame, may_vote: pl.Expr, chance: str, classes: int) -> pl.DataFrame:
    """A row for each item, by naive Bayes: judges err independently, and evenly over classes."""
    sure = pl.col(chance).clip(1 - _SUREST, _SUREST)
    odds = (sure / (1 - sure) * (classes - 1)).log() / pl.len().over("unit", "judge")
    votes = ballots.filter(may_vote).with_columns(score=odds)
    if classes == 2:  # a vote against one answer is a vote for the other
        side = pl.when((pl.col("score") < 0) & (pl.col("answer") < 2))
        votes = votes.with_columns(
            answer=side.then(1 - pl.col("answer")).otherwise("answer"),
            score=side.then(-pl.col("score")).otherwise("score"),
        )
    score = pl.col("score")
    behind = score - score.max()
    unnamed = classes - (pl.col("answer") < classes).sum().cast(pl.Int64)
    is_tied = ((behind > -_TIE).sum() > 1) | ((unnamed > 0) & (score.max().abs() < _TIE))
    verdicts = (
        votes.group_by("unit", "answer", maintain_order=True)
        .agg(score.sum())
        .group_by("unit", maintain_order=True)
        .agg(
            answer=pl.when(~is_tied).then(pl.col("answer").get(score.arg_max())),
            confidence=1 / (behind.exp().sum() + unnamed * (-score.max()).exp()),
        )
    )
    voters = votes.group_by("unit").agg(votes=pl.n_unique("judge"))
    items = ballots.group_by("unit", maintain_order=True).agg(
        pl.first("row"), pl.col("reference").drop_nulls().first(), pl.mean("weight")
    )
    decided = items.join(verdicts, "unit", "left", maintain_order="left")
    return decided.join(voters, "unit", "left", maintain_order="left").with_columns(
        pl.col("votes").fill_null(0)
    )


def _scores(prefix: str, items: pl.DataFrame, bootstrap: Bootstrap) -> MetricValues:
    """On the items that have a reference and a vote. A tie counts as wrong."""
    known = items.filter(pl.col("reference").is_not_null(), pl.col("votes") > 0)
    right, sure = (known["answer"] == known["reference"]).fill_null(False), known["confidence"]
    figures = {
        "accuracy": (right, (0, 1)),
        "gap": (sure - right, (-1, 1)),
        "brier": ((sure - right) ** 2, (0, 1)),
    }
    if known.is_empty():
        return {MetricKey(f"{prefix}_{name}"): UNDEFINED for name in figures}
    sample = RowSample.of(known, bootstrap)
    return {MetricKey(f"{prefix}_{name}"): mean_of(sample, *figures[name]) for name in figures}
