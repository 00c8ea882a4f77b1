"""What a model keeps of its accuracy under other conditions, and whether its confidence follows."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from calsweep.config.schema import Config
from calsweep.errors import InputError, listing, suggestion
from calsweep.metrics import by_cell
from calsweep.metrics.estimate import Draws, Figure, Reading, Readings
from calsweep.metrics.means import ACCURACY
from calsweep.read import types
from calsweep.read.coded import text_of, texts
from calsweep.score import Calibrator
from calsweep.slices import Slice, each_slice, joined
from calsweep.studies.study import Context, Study, as_numbers, require, setting
from calsweep.tally import Tallier
from calsweep.tally.cells import Cells

_LEAST_ACCURACY = 1e-12


class Robustness(Study):
    @dataclass
    class Settings:
        baseline: Any = setting(
            None, "the condition that the others are held against; null is the first in order"
        )
        order: Any = setting(
            "auto", "conditions from mild to severe; auto orders numbers, and null nothing"
        )

    columns: ClassVar = {
        "condition": "what was done to the input, such as a level of noise or a prompt"
    }
    metrics = "robustness", "accuracy_slope", "confidence_slope", "gap_slope"
    headline = "robustness"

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
        settings: Robustness.Settings = self.config.of_study("robustness")
        self._column, keys = self.config.study_columns["data.condition"], self.rows.keys
        codes, values = keys.slices[self._column]
        self._names, present = texts(values).to_pylist(), np.unique(codes).tolist()
        self._present = [self._names[code] for code in present]

        words, places = [(name or "").lower() for name in self._names], None
        wanted = None if settings.baseline is None else text_of(settings.baseline)
        if isinstance(settings.order, list):
            order = [text_of(each).lower() for each in settings.order]
            if unplaced := [self._names[code] for code in present if words[code] not in order]:
                raise self._refusal(f"robustness.order lacks {listing(unplaced)}.")
            places = [float(order.index(word) if word in order else -1) for word in words]
            wanted = wanted or order[0]
        elif settings.order == "auto" and types.is_number(values.type):
            places = as_numbers(values)
            wanted = wanted or self._names[int(np.nanargmin(places))]
        self._levels = None if places is None else self.in_order("condition", places)

        if wanted is None:
            raise self._refusal("set robustness.baseline to the condition to compare with.")
        if not (alike := [code for code in present if words[code] == wanted.lower()]):
            hint = suggestion(wanted, self._present) or " Set robustness.baseline."
            raise self._refusal(f"no evaluated row has the baseline condition, {wanted}.{hint}")
        baseline = max(alike, key=lambda code: self._names[code] == wanted)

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

    def _refusal(self, fault: str) -> InputError:
        where = f"{self.rows.source}, column {self._column!r}"
        return InputError(f"{where}: {fault} Its values are {listing(self._present)}.")

    def _siblings(self, each: Slice) -> tuple[Any, ...]:
        """The same for slices that differ only in their condition."""
        others = [name for name in self._slicings[each.by] if name != self._column]
        return (
            each.model,
            each.by,
            *(self.rows.keys.slices[name].codes[each.first] for name in others),
        )

    def read(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> Readings:
        if not each.is_whole and each.by in self._slicings:
            return {Figure("robustness"): self._kept(tallier, each, calibrator)}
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
            Figure(f"{name}_slope"): by_cell.trend(
                Cells(sample, codes, len(levels), values), levels, 1
            )
            for name, values in moving.items()
        }

    def _kept(self, tallier: Tallier, each: Slice, calibrator: Calibrator) -> Reading:
        """min(accuracy / the baseline's, 1). Units that both have are paired by their draws."""
        if (baseline := self._baselines.get(self._siblings(each))) is None:
            return Reading(math.nan)
        theirs, ours = (ACCURACY.read(tallier.means(one, calibrator)) for one in (baseline, each))
        if not theirs.value:
            return Reading(math.nan)
        if baseline.name == each.name:
            return Reading(1, is_trivial=True)
        draws = None
        if ours.draws is not None and theirs.draws is not None:
            plain, low, high = theirs.draws
            pairs = zip(ours.draws, (plain, high, low), strict=True)
            draws = Draws(*(np.minimum(a / b.clip(min=_LEAST_ACCURACY), 1) for a, b in pairs))
        return Reading(min(ours.value / theirs.value, 1), draws, (0, 1))
