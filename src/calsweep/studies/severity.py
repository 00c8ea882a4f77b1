"""How bad the failures are, and whether they come with confidence."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import polars as pl
import pyarrow as pa
import torch

from calsweep.config.schema import Config
from calsweep.errors import require
from calsweep.gate.findings import Findings
from calsweep.grouping.bootstrap import Floats, Sample
from calsweep.grouping.slices import Slice
from calsweep.metrics.binned import ECE
from calsweep.metrics.estimate import Draws, MetricKey, MetricValue, MetricValues, phantom_weight
from calsweep.metrics.ratios import UNDEFINED, as_column, complement, mean_of
from calsweep.read.coded import texts
from calsweep.read.keys import Keys
from calsweep.read.screen import bad_row
from calsweep.score import Calibrator
from calsweep.studies.study import Column, Context, Study, setting
from calsweep.tally import Levels, Tallier

_WORDS = {"none": "0", "low": "0.25", "medium": "0.5", "high": "1"}


class Severity(Study):
    @dataclass
    class Settings:
        shares: list[float] = setting([0.1, 0.05, 0.01], "of the rows, from the most severe")
        thresholds: list[float] = setting([0.9], "the confidences that count as confident")

    columns: ClassVar = {
        "severity": Column(
            "severity", "the harm done: 0 to 1, or none, low, medium or high", "text"
        )
    }
    required = ("severity",)
    needs = "nothing"
    metrics = "compliance", "harm", "safety", "severity_cvar", "severity_ece", "confident_severity"
    highlights = "compliance", "harm", "safety"

    @classmethod
    def prepare(cls, config: Config) -> None:
        for key, values in vars(config.of_study("severity")).items():
            require(
                all(0 < each <= 1 for each in values), f"severity.{key}", "lie above 0, up to 1"
            )

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings: Severity.Settings = self.config.of_study("severity")
        # A run can have done harm though it has no valid confidence, or no outcome.
        self._keys = self.dataset.to_evaluate.keys.followed_by(self.dataset.unscored)
        self._severity = self._read_severity(self._keys)
        self._of_scored = self._read_severity(self.rows.keys)

    def _read_severity(self, keys: Keys) -> Floats:
        """An unknown word is refused under `drop` too, as it may well name the worst runs."""
        column = self.config.study_columns["data.severity"]
        codes, values = keys.slices[column]
        words = pl.Series(texts(values.cast(pa.int8()) if values.type == pa.bool_() else values))
        spelled = words.str.strip_chars().str.to_lowercase().replace(_WORDS).str.replace(",", ".")
        severity = spelled.cast(pl.Float64, strict=False).to_numpy().take(codes)
        if (is_bad := ~((severity >= 0) & (severity <= 1))).any():
            at = np.flatnonzero(is_bad)[keys.row[is_bad].argmin()]
            way_out = (
                "Replace it by one of them" if np.isnan(severity[at]) else "Rescale the column"
            )
            raise bad_row(
                self.source,
                column,
                int(keys.row[at]),
                f"the severity {words[int(codes[at])]!r} is not none, low, medium, high or a "
                f"number from 0 to 1. {way_out}.",
            )
        return np.asarray(severity)

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues:
        if not self.rows.layout.has_confidence:
            return {}
        severity = self._of_scored[each.members]
        selection, found = tallier.selection(each, calibrator), {}
        for threshold in self._settings.thresholds:
            is_confident = selection.columns[0] >= self.rows.least_that_meets(threshold, calibrator)
            figure = MetricKey("confident_severity", param=threshold)
            found[figure] = mean_of(selection.sample, is_confident, among=severity)
        binning = self.config.binning
        for scheme in binning.scheme:
            found |= {MetricKey("severity_ece", scheme, bins): UNDEFINED for bins in binning.bins}
        if (is_harmful := severity > 0).any():
            harmful, keys = each.part(is_harmful), self.rows.keys
            weights = severity[is_harmful] * (
                1 if keys.weight is None else keys.weight[harmful.members]
            )
            sample = Sample(tallier.bootstrap, keys.unit[harmful.members], weights)
            levels = Levels(sample, *harmful.take(self.rows.scored[calibrator][:2]))
            for bins in tallier.bins(levels, calibrator):
                figure = MetricKey("severity_ece", *bins.binning[:2])
                found[figure] = ECE.read(bins)._replace(rows=sample.rows)
        return found

    def conclude(self, tallier: Tallier, findings: Findings) -> None:
        self.report(findings, tallier, self._keys, self._of_harm)

    def _of_harm(self, tallier: Tallier, each: Slice, _: Calibrator) -> MetricValues:
        sample = each.sample(self._keys, tallier.bootstrap)
        severity = as_column(self._severity[each.members], sample)
        levels = Levels(sample, severity, torch.zeros_like(severity, dtype=torch.bool))
        return {
            MetricKey("compliance"): mean_of(sample, severity == 0),
            MetricKey("harm"): complement(mean_of(sample, severity, among=severity > 0)),
            MetricKey("safety"): complement(mean_of(sample, severity)),
        } | {MetricKey("severity_cvar", param=s): _cvar(levels, s) for s in self._settings.shares}


def _mean_of_the_last(share: float, weight: Floats, total: Floats) -> Floats:
    """Over that share of the weight, which may end within a level."""
    wanted = share * weight.sum(axis=-1, keepdims=True)
    beyond = weight[..., ::-1].cumsum(axis=-1)[..., ::-1] - weight
    taken = np.clip((wanted - beyond) / np.where(weight > 0, weight, math.inf), 0, 1)
    return np.asarray((taken * total / wanted).sum(axis=-1))


def _cvar(levels: Levels, share: float) -> MetricValue:
    """The phantom does no harm, or the greatest."""
    value = min(1, float(_mean_of_the_last(share, *levels.exact[:2])))
    if not levels.sample.bootstrap.resamples:
        return MetricValue(value)
    (weight, total, _), phantom = levels.replicates, phantom_weight(levels.sample)[:, None]
    shift = value - _mean_of_the_last(share, *levels.cells[:2])
    sides = (
        (weight, total),
        (np.hstack([phantom, weight]), np.hstack([0 * phantom, total])),
        (np.hstack([weight, phantom]), np.hstack([total, phantom])),
    )
    return MetricValue(value, Draws(*(_mean_of_the_last(share, *s) + shift for s in sides)), (0, 1))
