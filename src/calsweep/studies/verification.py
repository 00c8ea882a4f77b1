"""Whether checking depends on confidence, and the metrics corrected for who was checked."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calsweep.config import schema
from calsweep.config.schema import Config
from calsweep.errors import counted, require
from calsweep.gate.findings import Findings
from calsweep.grouping.binning import equal_width
from calsweep.grouping.bootstrap import Floats
from calsweep.grouping.slices import Slice, each_slice
from calsweep.metrics import by_cell
from calsweep.metrics.dependence import independence_p
from calsweep.metrics.estimate import Draws, MetricKey, MetricValue, MetricValues
from calsweep.metrics.gauge import Gauge
from calsweep.metrics.ratios import UNDEFINED, as_column, mean_of
from calsweep.read.layout import optional_column
from calsweep.read.screen import bad_row
from calsweep.score import NONE, Calibrator
from calsweep.studies.stated import read_stated
from calsweep.studies.study import Column, Context, Study, setting
from calsweep.tally import Tallier
from calsweep.tally.cells import Cells

# The least and the most that a share of unseen rows can add to each, for each of their weight.
_UNSEEN = {
    "accuracy": (0, 1),
    "confidence": (0, 1),
    "gap": (-1, 1),
    "brier": (0, 2),
    "ece": (-1, 1),
}
_MOST_BINS = 100


class Verification(Study):
    @dataclass
    class Settings:
        bins: int = setting(20, "equal-width bins of confidence, for shares and propensities")

    columns: ClassVar = {
        "propensity": Column(
            "auto", "each row's chance of being verified; null estimates it", "number"
        )
    }
    metrics = (
        *("verified_share", "verification_bias", "never_verified_share"),
        *(f"weighted_{name}" for name in _UNSEEN),
    )
    highlights = "verification_p", "weighted_accuracy", "weighted_gap", "weighted_ece"

    @classmethod
    def prepare(cls, config: Config) -> None:
        bins = config.of_study("verification").bins
        require(1 <= bins <= _MOST_BINS, "verification.bins", f"be from 1 to {_MOST_BINS}")
        config.keeps_unlabelled = True
        # On rows that were picked by their confidence, plain ECE could pass a bad model.
        rule = {"metric": "weighted_ece", "max": config.gate.epsilon}
        if config.gate.epsilon is not None and rule not in config.gate.rules:
            config.gate.rules.append(rule)
        for name in _UNSEEN:
            if any(f"weighted_{name}" in str(each) for each in config.gate.rules):
                config.metrics.append(name)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        verified = self.rows.keys
        self._keys, self._confidence = verified, self.rows.uncalibrated.cpu().numpy()
        if others := self.dataset.unscored:
            answers = others if others.abstained is None else others.where(~others.abstained)
            predictions = self.dataset.to_evaluate.predictions
            valid, confidence, _ = read_stated(predictions, answers, self.monitor, "unverified")
            if dropped := len(answers) - len(valid):
                self.monitor.warn(f"Dropped {counted(dropped, 'invalid row')} without a label.")
            self._keys = verified.followed_by(valid)
            self._confidence = np.append(self._confidence, confidence.numpy())
        keys = self._keys
        self._is_verified = np.arange(len(keys)) < len(verified)
        count = self.config.of_study("verification").bins
        settings = schema.Binning([count], ["width"], self.config.binning.closed)
        (self._binning,) = equal_width(settings, self.rows.stored_edges)
        self._bins = self._binning.cuts.searchsorted(self._confidence)

        weight = np.ones(len(keys)) if keys.weight is None else keys.weight
        cells, shape = keys.model * count + self._bins, (self.rows.models.size, count)
        totals, checked = (
            np.bincount(cells, each, math.prod(shape))
            for each in (weight, weight * self._is_verified)
        )
        chance = self._given_propensities()
        chance = checked[cells] / totals[cells] if chance is None else chance
        self._is_unseen = (checked[cells] == 0) | (chance == 0)
        self._name_unseen(
            np.bincount(cells, weight * self._is_unseen, len(totals)).reshape(shape),
            totals.reshape(shape),
        )
        self._unseen = {
            each.name: np.average(self._is_unseen[each.members], weights=weight[each.members])
            for each in each_slice(keys, shape[0], self.config.slices)
        }
        corrected = weight[: len(verified)] / chance[: len(verified)]
        self._weighted = dataclasses.replace(
            self.rows, keys=dataclasses.replace(verified, weight=corrected)
        )
        self._gauge: tuple[Tallier, Gauge] | None = None

    def _given_propensities(self) -> Floats | None:
        if (column := optional_column(self.source, self.config, "propensity")) is None:
            return None
        rows = self._keys.row
        chance = self.numbers("data.propensity", column)[rows]
        is_bad = (chance < 0) | (chance > 1) | (self._is_verified & ~(chance > 1e-12))
        for at in np.flatnonzero(is_bad)[:1]:
            raise bad_row(
                self.source,
                column,
                int(rows[at]),
                f"the propensity {chance[at]:g} is not a chance up to 1, which is above 0 for a "
                "verified row. Mend it, or estimate them all with data.propensity=null.",
            )
        return chance

    def _name_unseen(self, unseen: Floats, totals: Floats) -> None:
        edges = self._binning.edges
        for model in np.flatnonzero(unseen.any(axis=1)).tolist():
            # Empty bins between two unseen ones do not part them.
            filled = np.flatnonzero(totals[model])
            changes = np.diff(unseen[model, filled] > 0, prepend=False, append=False)
            ranges = " and ".join(
                f"{edges[filled[first]]:g} to {edges[filled[stop - 1] + 1]:g}"
                for first, stop in np.flatnonzero(changes).reshape(-1, 2)
            )
            self.monitor.warn(
                f"{unseen[model].sum() / totals[model].sum():.1%} of the rows"
                f"{self.rows.models.describe(model)}, with a confidence from {ranges}, were never "
                "verified. Weighted figures are of the rest. `calsweep audit` draws a fair sample."
            )

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues:
        if self._gauge is None or self._gauge[0] is not tallier:
            metrics = [name for name in self.config.metrics if name != "classwise_ece"]
            ungated = schema.Gate(None, [], NONE.name, 0)
            config = dataclasses.replace(
                self.config, metrics=metrics, bootstrap=tallier.bootstrap.settings, gate=ungated
            )
            self._gauge = tallier, Gauge(self._weighted, config, tallier.bootstrap.device)
        return {
            figure._replace(metric=f"weighted_{figure.metric}"): _allowing_for(
                self._unseen[each.name], figure.metric, reading
            )
            for figure, reading in self._gauge[1].read(each, calibrator).items()
        }

    def conclude(self, tallier: Tallier, findings: Findings) -> None:
        self.report(findings, tallier, self._keys, self._of_checking, only=NONE)

    def _of_checking(self, tallier: Tallier, each: Slice, _: Calibrator) -> MetricValues:
        sample, rows = each.sample(self._keys, tallier.bootstrap), each.members
        is_verified, confidence = self._is_verified[rows], self._confidence[rows]
        bias = UNDEFINED
        if is_verified.any():
            bias = mean_of(sample, confidence, among=is_verified).minus(mean_of(sample, confidence))
        units, weights = self._keys.unit[rows], sample.host_weights
        found = {
            MetricKey("verified_share"): mean_of(sample, is_verified),
            MetricKey("verification_p"): MetricValue(
                independence_p(is_verified, confidence, units, weights)
            ),
            MetricKey("verification_bias"): bias,
            MetricKey("never_verified_share"): mean_of(
                sample, self._is_unseen[rows] | ~is_verified.any()
            ),
        }
        (scheme, count, edges), bins = self._binning[:3], as_column(self._bins[rows], sample)
        cells = Cells(sample, bins, count, as_column(is_verified, sample))
        for at, share in by_cell.means(cells, (0, 1)).items():
            found[MetricKey("verified_share", scheme, count, float(edges[at + 1]))] = share
        return found


def _allowing_for(unseen: float, metric: str, reading: MetricValue) -> MetricValue:
    """With an interval that holds whatever the rows that were never verified would have shown."""
    if not unseen or metric not in _UNSEEN or reading.draws is None:
        return reading
    (plain, low, high), (least, most) = reading.draws, _UNSEEN[metric]
    ends = ((1 - unseen) * draws + unseen * end for draws, end in ((low, least), (high, most)))
    return reading._replace(draws=Draws(plain, *ends))
