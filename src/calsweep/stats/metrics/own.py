"""`row_metrics`: the mean of a value that the user's own function gives each row."""

import functools
import hashlib
import inspect
import json
import math
import os
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hydra.utils
import numpy as np

from calsweep.core.arrays import Floats, Mask
from calsweep.core.errors import InputError, require
from calsweep.core.lazy import Tensor, torch
from calsweep.core.needs import CONFIDENCE, STORED_PREDICTIONS, WHOLE_OUTCOMES
from calsweep.data.batch import Batch
from calsweep.data.keys import Keys, Role
from calsweep.data.keys.counts import Largest
from calsweep.stats.metrics.estimate import BEYOND_SEEN, Draws, Interval, Metric, draws_of_mean
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import replicates_first
from calsweep.stats.statistics.statistic import JointStatistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary import Sizes, SlicingSummary, Summary
from calsweep.stats.summary.rows import Calibrator, ScoredBatch

# These keys of an entry describe the metric. The others are arguments of its target.
_TARGET, _BETTER, _BOUNDS = "_target_", "better", "bounds"
_MOOT = "_partial_", "_convert_", "_recursive_"  # Hydra's, on how a target is made


class RowValues(JointStatistic):
    """The sums of one function's values. Each entry of `row_metrics` has a subclass."""

    key: str  # of its entry
    entry: Mapping[str, Any]
    bounds: Interval

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        super().__init__(part, calibrator)
        of_models = part.summary.summary.slicings[0].extremes[str(self.name), calibrator.scored_as]
        minus_least, self._greatest = of_models.values[:, part.models]
        self._least = -minus_least

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return (str(cls.name),)

    @classmethod
    def per_row(  # type: ignore[override]
        cls, plan: Plan, batch: Batch, scored: ScoredBatch, calibrator: Calibrator, _: object
    ) -> dict[str, Tensor]:
        """Call the function on the valid evaluated rows. The others get 0, and are not summed."""
        is_valid = batch.send(batch.compact.has_role(Role.EVALUATED)) & ~scored.invalid
        rows = is_valid.nonzero()[:, 0]
        column = torch.zeros(len(scored.invalid), dtype=torch.float64, device=rows.device)
        if len(rows):
            given = scored.probabilities(calibrator)[rows].double(), batch.labels[rows].long()
            try:
                returned = function_of(cls.key, cls.entry)(*given)
            except Exception as error:
                error.add_note(f"This is from row_metrics.{cls.key}.")
                raise
            column[rows] = cls._checked(returned, rows, batch, plan)
        return {str(cls.name): column}

    @classmethod
    def _checked(cls, returned: Any, rows: Tensor, batch: Batch, plan: Plan) -> Tensor:
        where = f"row_metrics.{cls.key}"
        is_array = isinstance(returned, torch.Tensor | np.ndarray | list)
        values = torch.as_tensor(returned, dtype=torch.float64) if is_array else None
        if values is None or values.shape != rows.shape:
            found = type(returned).__name__ if values is None else f"the shape {list(values.shape)}"
            raise InputError(
                f"{where} must give one value a row, and gave {found} for {len(rows)}."
            )
        values, (least, most) = values.detach().to(rows.device), cls.bounds
        is_bad = ~(values.isfinite() & (values >= least) & (values <= most))
        if is_bad.any():
            at = int(is_bad.int().argmax())
            fault = "outside its bounds" if values[at].isfinite() else "not finite"
            complaint = f"{where} gave {values[at]:g}, which is {fault}."
            raise plan.source.bad_row(
                batch.kind.columns[0], batch.compact.rows[rows[at]], complaint
            )
        return values

    @classmethod
    def of_batch(  # type: ignore[override]
        cls, plan: Plan, keys: Keys, scored: ScoredBatch, chosen: Mask
    ) -> Summary:
        """Keep minus the least and the greatest value of each model: [2, models]."""
        part = SlicingSummary(Sizes.empty(plan.models.size))
        for calibrator in scored.scores.keys() & plan.scored_calibrators:
            values = scored.scores[calibrator].column(str(cls.name)).numpy()[chosen]
            extremes = np.full((2, plan.models.size), -np.inf)
            for side, signed in zip(extremes, (-values, values), strict=True):
                np.maximum.at(side, keys.model[chosen], signed)
            part.extremes[str(cls.name), calibrator] = Largest(extremes)
        return Summary({0: part})

    def mean(self) -> Floats:
        weight, total = self.tally.totals[..., 0]
        return np.asarray(total / weight)

    def draws(self, _: float) -> Draws:
        """Put the phantom at the bounds, or else beyond the values that the model has had.

        If those are all the same, nothing tells how far others may lie, and that end is null.
        """
        weight, total = replicates_first(self.tally.resample()[..., 0, :])
        spread = self._greatest - self._least
        beyond = np.where(spread > 0, (BEYOND_SEEN - 1) * spread, np.nan)
        least, most = self.bounds
        low = least if math.isfinite(least) else self._least - beyond
        high = most if math.isfinite(most) else self._greatest + beyond
        return draws_of_mean(total / weight, weight, (low, high), self.sample)


def own_metrics(entries: Mapping[str, Any]) -> dict[str, Metric[Any]]:
    """Make a metric of each entry of `row_metrics`."""
    as_json = {key: json.dumps(entry) for key, entry in entries.items()}
    for key, entry in entries.items():  # results record it as JSON
        require(json.loads(as_json[key]) == entry, f"row_metrics.{key}", "have only text as keys")
    return {key: _metric(key, as_json[key]) for key in entries}


@functools.lru_cache(64)
def _metric(key: str, as_json: str) -> Metric[RowValues]:
    entry, where = json.loads(as_json), f"row_metrics.{key}"
    has_target = isinstance(entry, dict) and isinstance(entry.get(_TARGET), str)
    require(has_target, where, f"name a function, as in {where}.{_TARGET}=my.module.{key}")
    better, ends = entry.get(_BETTER), entry.get(_BOUNDS) or [None, None]
    require(better in (None, "lower", "higher"), f"{where}.{_BETTER}", "be lower or higher")
    is_pair = isinstance(ends, list) and len(ends) == 2
    is_pair = is_pair and all(isinstance(end, int | float | None) for end in ends)
    require(is_pair, f"{where}.{_BOUNDS}", "be [low, high], with null for none")
    bounds = -math.inf if ends[0] is None else ends[0], math.inf if ends[1] is None else ends[1]
    require(bounds[0] < bounds[1], f"{where}.{_BOUNDS}", "have low below high")
    members = {"name": where, "key": key, "entry": entry, "bounds": bounds}
    statistic = type(RowValues.__name__, (RowValues,), members)
    needs = CONFIDENCE, STORED_PREDICTIONS, WHOLE_OUTCOMES
    mean, draws = RowValues.mean, RowValues.draws
    return Metric(statistic, mean, draws, bounds, needs=needs, better=better, is_mean=True)


def _target_of(key: str, entry: Mapping[str, Any]) -> Any:
    """Import an entry's target. Its module may lie in the working folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        target = hydra.utils._locate(entry[_TARGET])  # type: ignore[attr-defined]
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or error
        raise InputError(f"row_metrics.{key}: cannot import {entry[_TARGET]}: {reason}.") from None
    require(callable(target), f"row_metrics.{key}.{_TARGET}", "be a function or a class")
    return target


def function_of(key: str, entry: Mapping[str, Any]) -> Any:
    """Give an entry's function, with its arguments. A class is made with those, and then called."""
    arguments = {name: entry[name] for name in entry.keys() - {_TARGET, _BETTER, _BOUNDS, *_MOOT}}
    try:
        return _with_arguments(_target_of(key, entry), json.dumps(arguments, sort_keys=True))
    except TypeError as error:
        raise InputError(
            f"row_metrics.{key}: {error}. It is called as f(probabilities, labels)."
        ) from None


@functools.lru_cache(64)
def _with_arguments(target: Any, as_json: str) -> Any:
    arguments = json.loads(as_json)
    for name, value in arguments.items():
        if isinstance(value, dict) and _TARGET in value:
            arguments[name] = hydra.utils.instantiate(value, _convert_="all")
    if inspect.isclass(target):
        return target(**arguments)
    if inspect.isfunction(target):
        inspect.signature(target).bind(None, None, **arguments)
    return functools.partial(target, **arguments)


def code_marks(entries: Mapping[str, Any]) -> list[str]:
    """Hash each target's file, so that a job is redone when that changes. One with no file, as in
    a notebook, never has the same mark."""
    marks = []
    for key, entry in entries.items():
        file = Path(getattr(inspect.getmodule(_target_of(key, entry)), "__file__", None) or "")
        content = file.read_bytes() if file.is_file() else uuid.uuid4().bytes
        marks.append(hashlib.sha256(content).hexdigest())
    return marks
