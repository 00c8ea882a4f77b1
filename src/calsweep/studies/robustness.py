"""What a model keeps of its accuracy under other conditions, and whether its confidence follows."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from calsweep.config.schema import Config
from calsweep.errors import require
from calsweep.grouping.slices import Slice, each_slice, joined
from calsweep.metrics import by_cell
from calsweep.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.metrics.means import ACCURACY
from calsweep.read.coded import text_of
from calsweep.score import Calibrator
from calsweep.studies.conditions import CONDITION, find_conditions, kept_share
from calsweep.studies.study import Context, Study, setting
from calsweep.tally import Tallier
from calsweep.tally.cells import Cells


class Robustness(Study):
    @dataclass
    class Settings:
        baseline: Any = setting(
            None, "the condition that the others are held against; null is `baseline`, or the first"
        )
        order: Any = setting(
            "auto", "conditions from mild to severe; auto orders numbers, and null nothing"
        )

    columns: ClassVar = {"condition": CONDITION}
    required = ("condition",)
    needs = "outcome"
    metrics = "robustness", "accuracy_slope", "confidence_slope", "gap_slope"
    highlights = "accuracy_slope", "gap_slope"

    @classmethod
    def prepare(cls, config: Config) -> None:
        baseline, order = vars(config.of_study("robustness")).values()
        require(not isinstance(baseline, list), "robustness.baseline", "be one value")
        is_list = isinstance(order, list) and len(set(map(text_of, order))) == len(order) > 1
        demand = "be auto, null, or a list of two or more conditions, each once"
        require(is_list or order in ("auto", None), "robustness.order", demand)
        config.slices.append([config.study_columns["data.condition"]])

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._column, keys = self.config.study_columns["data.condition"], self.rows.keys
        codes, baseline, places = find_conditions(self.rows, self.config)
        self._levels = None if places is None else self.in_order("condition", places)
        self._slicings = {joined(each): each for each in self.config.slices if self._column in each}
        slices = each_slice(keys, self.rows.models.size, list(self._slicings.values()))
        self._baselines = {
            self._siblings(each): each
            for each in slices
            if not each.is_whole and codes[each.first] == baseline
        }
        for model in set(np.unique(keys.model).tolist()) - {key[0] for key in self._baselines}:
            self.monitor.warn(
                f"No rows{self.rows.models.describe(model)} have the baseline condition."
            )

    def _siblings(self, each: Slice) -> tuple[Any, ...]:
        """The same for slices that differ only in their condition."""
        others = [name for name in self._slicings[each.by] if name != self._column]
        return (
            each.model,
            each.by,
            *(self.rows.keys.slices[name].codes[each.first] for name in others),
        )

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValues:
        if not each.is_whole and each.by in self._slicings:
            return {MetricKey("robustness"): self._kept(tallier, each, calibrator)}
        if self._levels is None:
            return {}
        (levels, codes), sample = self._levels, tallier.sample(each)
        (codes,), scored = each.take([codes]), tallier.scored(each, calibrator)
        moving = {
            "accuracy": scored.correct,
            "confidence": scored.confidence,
            "gap": scored.residual,
        }
        return {
            MetricKey(f"{name}_slope"): by_cell.trend(
                Cells(sample, codes, len(levels), values), levels, 1
            )
            for name, values in moving.items()
            if name == "accuracy" or self.rows.layout.has_confidence
        }

    def _kept(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> MetricValue:
        """min(accuracy / the baseline's, 1). Units that both have are paired by their draws."""
        if (baseline := self._baselines.get(self._siblings(each))) is None:
            return MetricValue(math.nan)
        theirs, ours = (ACCURACY.read(tallier.means(one, calibrator)) for one in (baseline, each))
        if theirs.value and baseline.name == each.name:
            return MetricValue(1, is_trivial=True)
        return kept_share(ours, theirs)
