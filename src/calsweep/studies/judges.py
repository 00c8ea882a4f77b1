"""A panel of the judges that pass the gate, which then votes on every item."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import polars as pl

from calsweep.calibrate.calibrators import Calibrators
from calsweep.core.errors import InputError, listing, require
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, PLAIN_ANSWER, STORED_PREDICTIONS, Keep, Needs, Traits
from calsweep.core.settings import BinningSettings, Config
from calsweep.data.batch import Batch
from calsweep.data.keys.slices import Slice, joined
from calsweep.data.kinds.kind import exact_edges
from calsweep.gate.rules import Rule, Ruling, rules_of
from calsweep.stats.binning import equal_width
from calsweep.stats.figures import Figures, OwnRows
from calsweep.stats.metrics.binned import ECE
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.ratios import UNDEFINED, mean_of
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.bins import tally_bins
from calsweep.stats.statistics.sample import RowSample
from calsweep.stats.statistics.view import SummaryView
from calsweep.stats.summary.rows import NONE, Calibrator
from calsweep.studies.study import AGENT, Measured, Study, agent_column, setting
from calsweep.studies.vote import answers_of, read_ballots, vote, with_measured_accuracy


class Judges(Study):
    name = "judges"

    @dataclass(frozen=True)
    class Settings:
        calibrator: str = setting("temperature", "whose log-odds weigh the votes")

    columns: ClassVar = {"agent": AGENT}
    metrics: ClassVar = {
        "panel_accuracy": Traits(better="higher", is_joint=True),
        "panel_gap": Traits(is_signed=True, is_joint=True),
        "panel_ece": Traits(is_joint=True, is_ece=True),
        "panel_brier": Traits(is_joint=True),
        "unscreened_ece": Traits(is_gated=False, is_ece=True),
        "unscreened_accuracy": Traits(better="higher", is_gated=False),
    }
    highlights = "panel_accuracy", "panel_gap", "unscreened_accuracy"

    @classmethod
    def needs(cls, config: Config) -> Needs:
        has_answers = bool(config.data.prediction)
        return Needs(
            offers=(*(() if has_answers else (CONFIDENCE,)), STORED_PREDICTIONS, *PLAIN_ANSWER),
            takes_bare_answers=has_answers,
            keep=Keep.ROWS,
            row_bytes=150,
            unit="item",
            screens=True,
            required=("agent",),
            reads=("id", "prediction", "label") if has_answers else ("id",),
            agents=agent_column(config),
            unlabelled=True,
            unlabelled_elsewhere=True,
        )

    @classmethod
    def check_settings(cls, config: Config) -> None:
        of_judges = [rule for rule in rules_of(config.gate) if rule.metric not in cls.metrics]
        if not of_judges:
            raise InputError("The study judges needs a gate to screen them by. Set gate.epsilon.")
        fitted = [name for name in config.calibrators if name != "fixed"]
        is_there = cls.settings_in(config).calibrator in fitted
        require(is_there, "judges.calibrator", f"be one of the calibrators, {listing(fitted)}")

    @classmethod
    def check(cls, plan: Plan) -> None:
        if not plan.kind.has_confidence:
            fault = f"the study judges needs {CONFIDENCE}, and {plan.kind.why_not(CONFIDENCE)}"
            raise InputError(f"{plan.source.name}: {fault}")
        if plan.evaluated.reader.gives_no_confidence.any() and len(plan.studies) > 1:
            raise InputError(
                f"{plan.source.name}: some judges give no confidence, which only the study judges "
                "allows for. Run the other studies apart."
            )

    @classmethod
    def annotate(cls, plan: Plan, fits: Calibrators | None, batch: Batch) -> dict[str, Any]:
        name = plan.studies[Judges.name].calibrator
        parameters = fits.by_group(name, plan.device) if fits and name != "none" else None
        return answers_of(batch, name, parameters, plan.fit_groups(batch.keys))

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        if not self.kind.has_classes and not self.plan.column("prediction"):
            raise InputError(
                f"{self.source.name}: the study judges needs each judge's answer beside its "
                "confidence. Set data.prediction to that column, and data.label to the reference. "
                "With data.top_logprobs, list the answers in data.classes instead."
            )

    @classmethod
    def judged_by(cls, plan: Plan, rules: list[Rule]) -> list[Rule]:
        """Hold the panel to the ceilings on ECE and the gap that its judges had to meet."""
        ceilings = (rule for rule in rules if rule.side == "max" and rule.metric in ("ece", "gap"))
        own = {rule.metric for rule in rules}
        of_panel = (Rule(f"panel_{rule.metric}", "max", rule.bound) for rule in ceilings)
        return [*rules, *(rule for rule in of_panel if rule.metric not in own)]

    def after_screening(self, left_out: set[int]) -> Iterator[Measured]:
        rows = self.summary.all_rows
        ballots, answers, classes = read_ballots(rows, self.plan)
        names = list(map(joined, self.plan.models.names()))
        if bare := np.flatnonzero(self.plan.evaluated.reader.gives_no_confidence).tolist():
            ballots = with_measured_accuracy(ballots, bare, classes, self.plan.fold_seed)
            self.monitor.notes.append(
                "Weighted by their measured accuracy, and spared the rules on calibration, as they "
                f"give no confidence: {listing(names[judge] for judge in bare)}."
            )
        for panel, judges in self.plan.panels.items():
            of_panel = ballots.filter(pl.col("judge").is_in(judges))
            passing = [judge for judge in judges if judge not in left_out]
            verdict = "pass" if passing else "fail"
            yield Ruling(Slice(panel), Rule("panel_size", "min", 1), verdict, len(passing))
            if silenced := [names[judge] for judge in judges if judge in left_out]:
                self.monitor.warn(f"No vote for judges that do not pass: {listing(silenced)}.")

            may_vote = pl.col("judge").is_in(passing) & pl.col("is_cast")
            screened = vote(of_panel, may_vote, "calibrated", classes, self.plan.fold_seed)
            unscreened = vote(of_panel, pl.col("is_cast"), "stated", classes, None)
            cast = int(of_panel["is_cast"].sum())
            size = {MetricKey("panel_size"): MetricValue(len(passing), rows=cast)}
            blank = rows.keys.is_blank & np.isin(rows.keys.model, judges)
            silent = len(np.setdiff1d(rows.keys.unit[blank], of_panel["unit"]))
            whole = Slice(panel)
            values = size | self._scores("panel", screened, silent)
            yield Figures(whole, Calibrator(self.settings.calibrator), values, always_binds=True)
            yield Figures(whole, NONE, self._scores("unscreened", unscreened, silent))

            items = screened if passing else screened.clear()
            words = pl.Series(answers, dtype=pl.String)
            listed = {
                "model": panel,
                "unit": self.ids(rows[items["row"].to_numpy()]),
                "n": items["votes"].to_numpy(),
                "verdict": words.gather(items["answer"]).to_numpy(),
                "confidence": items["confidence"].to_numpy(),
                "reference": words.gather(items["reference"]).to_numpy(),
            }
            yield OwnRows("panel", listed)

    def _scores(self, prefix: str, items: pl.DataFrame, silent: int) -> MetricValues:
        """Score the items that have a reference and a vote. A tie counts as wrong.

        A gate takes those with no vote at their worst, and the `silent` ones, with no prediction.
        """
        labelled = items.filter(pl.col("reference").is_not_null())
        known, counts = labelled.filter(pl.col("votes") > 0), self.plan.binning.bins
        keys = [MetricKey(f"{prefix}_{name}") for name in ("accuracy", "gap", "brier")]
        keys += [MetricKey(f"{prefix}_ece", "width", count) for count in counts]
        if known.is_empty():
            return dict.fromkeys(keys, UNDEFINED)
        sample = RowSample.of(known, self.plan.bootstrap)
        sure = known["confidence"].to_numpy(writable=True)
        is_right = (known["answer"] == known["reference"]).fill_null(False)
        right = is_right.cast(pl.Float64).to_numpy(writable=True)
        unvoted = float(np.average(labelled["votes"] == 0, weights=labelled["weight"]))
        unvoted += (1 - unvoted) * silent / (silent + len(labelled))
        # On the scale of the judges' own: summed over the classes of a vector.
        brier = known["brier"] if self.kind.is_vector else (sure - right) ** 2
        settings = BinningSettings(counts, ["width"], self.plan.binning.closed)
        by_binning = tally_bins(
            sample,
            equal_width(settings, exact_edges),
            lambda cuts: sample.sum([sure, right], cuts.searchsorted(sure), len(cuts) + 1),
        )
        values = [
            mean_of(sample, right).exposed(beside=unvoted),
            mean_of(sample, sure - right, (-1, 1)),
            mean_of(sample, brier, (0, self.kind.worst_brier)).exposed(beside=unvoted),
            *(ECE.compute(bins)._replace(rows=len(known)) for bins in by_binning),
        ]
        return dict(zip(keys, values, strict=True))
