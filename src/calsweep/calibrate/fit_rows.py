"""The fit rows as curves see them: each with its confidence, log-odds, outcome and weight."""

import functools
import math

import numpy as np
import polars as pl

from calsweep.calibrate.maps import Uncalibrated
from calsweep.core.arrays import Floats
from calsweep.core.lazy import Tensor, scipy, torch
from calsweep.core.monitor import Monitor
from calsweep.data.batch import Batch
from calsweep.data.passes import Passes
from calsweep.kernels.tables import ColumnTables
from calsweep.stats.pass_tables import PassTables, layout_of
from calsweep.stats.plan import Plan
from calsweep.stats.summary import levels
from calsweep.stats.summary.levels import FEWEST_LEVELS
from calsweep.stats.summary.sums import Sums, on_host

_ROW_BYTES = 200  # at the peak of a fit
# The grid has 2^9 steps for each doubling of 1 + |log-odds|, and a last one for infinity.
_STEP_BITS, _DOUBLINGS = 9, 16
_LAST_STEP = (_DOUBLINGS << _STEP_BITS) + 1
_STEPS = 2 * _LAST_STEP + 1
_BITS_OF_ONE = 1023 << 52


def by_row(plan: Plan, passes: Passes, monitor: Monitor) -> pl.DataFrame:
    """Collect the fit rows. Like ones are merged if all exceed the budget."""
    room = plan.budget_bytes // _ROW_BYTES
    merges = passes.census.rows[plan.fit_role] > max(room, FEWEST_LEVELS)
    most = max(FEWEST_LEVELS, room // (8 * plan.models.size * plan.fold_count))
    are_probabilities = passes.kind.has_confidence

    def summarise(batch: Batch) -> list[pl.DataFrame] | levels.Histogram:
        scores, keys = batch.stated_scores(), batch.keys
        valid = batch.valid_rows(scores.invalid)
        uncalibrated = Uncalibrated(batch.kind, batch.prepared, batch.lengths, scores.confidence[0])
        chosen, stated, _ = uncalibrated.split()
        confidence, log_odds = map(on_host, stated)
        columns = {
            "group": keys.model,
            "fold": 0 if keys.fold is None else keys.fold,
            "outcome": on_host(chosen[:, 0] == batch.labels),
            "weight": 1.0 if keys.weight is None else keys.weight,
            "log_odds": log_odds,
        }
        rows = pl.DataFrame(columns).with_columns(count=pl.lit(1, pl.Int64))
        if not merges:
            rows = rows.with_columns(confidence=confidence)
        elif are_probabilities:
            rows = rows.with_columns(level=levels.level_of(confidence, log_odds.__getitem__))
        else:
            rows = rows.with_columns(level=levels.level_of_score(log_odds))
        rows = rows.filter(valid)
        if keys.observed is not None:
            rows = _split_by_outcome(rows, np.abs(keys.observed - keys.label)[valid])
        if not merges:
            return [rows]
        rows = rows.with_columns(pl.col("log_odds") * pl.col("weight"))
        return levels.Histogram(rows, ["fold", "outcome"], plan.models.size, most)

    total = passes.fold([plan.fit_role], summarise, "fit curves", again=True)
    if isinstance(total, list):
        return pl.concat(total)
    if share := total.largest_merged_share():
        monitor.warn(levels.merged_warning("The fitted curves", share))
    merged = total.frame().with_columns(pl.col("log_odds") / pl.col("weight"))
    if not are_probabilities:
        return merged.with_columns(confidence="log_odds")
    return merged.with_columns(confidence=levels.confidence_of(merged["level"].to_numpy()))


def _split_by_outcome(rows: pl.DataFrame, other: Floats) -> pl.DataFrame:
    """Split each row in two, with the share `other` of its weight on the opposite outcome."""
    weight = pl.col("weight")
    rest = rows.with_columns(weight * other, ~pl.col("outcome"), pl.col("count") * 0)
    return pl.concat([rows.with_columns(weight * (1 - other)), rest.filter(weight > 0)])


def suits_a_grid(plan: Plan, passes: Passes) -> bool:
    """Whether `on_a_grid` can take the fit rows, and there are enough for it to save time."""
    is_large = passes.census.rows[plan.fit_role] > FEWEST_LEVELS
    return bool(is_large) and passes.kind.has_confidence and not plan.is_fractional


def on_a_grid(plan: Plan, passes: Passes) -> pl.DataFrame:
    """Merge the fit rows in narrow steps of log-odds, by model, fold and outcome.

    Each step stands at its rows' mean, so a smooth curve's error is of the order of its square.
    """
    assert plan.fitted
    layout = layout_of(plan, plan.fitted, plan.slicings[:1])._replace(buckets=1)
    folds = plan.fold_count
    empty = functools.partial(ColumnTables.empty, layout, cells=_STEPS * folds * 2, columns=1)
    summing = PassTables(plan.device, int(passes.census.rows[plan.fit_role]), empty)

    def read(tables: ColumnTables | None) -> Sums | None:
        return tables and Sums.of(tables.sums.read()[0], plan.models.size, layout)

    def summarise(batch: Batch) -> Sums | None:
        chosen, log_odds, _ = batch.kind.split(batch.prepared, batch.lengths)
        cells = _steps(log_odds).mul_(folds)
        if batch.folds is not None:
            cells += batch.send(batch.folds)
        cells = cells.mul_(2).add_(chosen[:, 0] == batch.labels)
        # The temperature's passes have refused any invalid row that is not to be dropped.
        invalid = batch.stated_scores().invalid if plan.drops_invalid else None
        given = log_odds.nan_to_num(0, 0, 0)[None], cells, invalid, batch.row_keys
        return read(summing.add(summing.kernels.add_columns, batch.size, *given))

    total = passes.fold(
        [plan.fit_role], summarise, "fit curves", again=True, rest=lambda: read(summing.rest())
    )
    assert total
    model, cell, _, terms = total.all_entries()
    step, fold, outcome = np.unravel_index(cell, (_STEPS, folds, 2))
    ends = [step == 0, step == _STEPS - 1]
    log_odds = np.select(ends, [-math.inf, math.inf], terms[1] / terms[0])
    columns = {"group": model, "fold": fold, "outcome": outcome, "weight": terms[0]}
    columns |= {"log_odds": log_odds, "confidence": scipy.special.expit(log_odds)}
    return pl.DataFrame(columns).with_columns(count=terms[-1 if layout.weights else 0].astype(int))


def _steps(log_odds: Tensor) -> Tensor:
    """Number each row's step [n] from 0. A float's bits are a piecewise-linear logarithm of it."""
    size = log_odds.abs().clamp_(max=2**_DOUBLINGS - 1).add_(1)
    steps = size.view(torch.int64).sub_(_BITS_OF_ONE).bitwise_right_shift_(52 - _STEP_BITS).int()
    steps += log_odds.isinf()
    return torch.where(log_odds < 0, -steps, steps).add_(_LAST_STEP)
