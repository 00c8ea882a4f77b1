"""Whether what a job keeps fits in memory. One that does not is refused before it is begun."""

from collections.abc import Mapping

import numpy as np

from calsweep.core import limits, machine
from calsweep.core.errors import InputError
from calsweep.core.needs import Keep
from calsweep.core.settings import Config
from calsweep.data.keys import Role
from calsweep.io.read.source import Source
from calsweep.stats.plan import LevelLimits, Plan
from calsweep.stats.summary.levels import FEWEST_LEVELS

# What a kept row takes at the peak: its keys, each slicing, and its scores under each calibrator.
_KEY_BYTES, _SLICING_BYTES, _SCORE_BYTES = 150, 30, 150
_LEVEL_BYTES = 500  # a merged level, or a bucket of one, with the room that merging takes
_FEWEST_COARSE, _MOST_COARSE = 128, 512
_PERIOD_SLOT_BYTES = 48


def _row_bytes(config: Config) -> int:
    calibrators = len({"none", *config.calibrators} - {"fixed"}) + len(config.temperatures)
    key_bytes = _KEY_BYTES + len(config.slices) * _SLICING_BYTES
    return key_bytes + calibrators * _SCORE_BYTES + config.needs.row_bytes


def require_room_for_rows(source: Source, config: Config, keeps: Mapping[str, Keep]) -> None:
    """Refuse a job that must keep more rows than fit. `keeps` is by words that name who asks."""
    who = " and ".join(asker for asker in keeps if keeps[asker] == Keep.ROWS)
    if not who:
        return
    size, free = _row_bytes(config), machine.available_memory()
    if source.rows * size > free:
        raise InputError(
            f"{source.name}: for {who}, its {source.rows:,} rows must be kept, in about "
            f"{source.rows * size / 1e9:.2g} GB of memory. That is over the limit of the "
            f"{free / 1e9:.2g} GB that are free, which would hold {free // size:,} rows. Ask for "
            f"more, run fewer rows at a time, or leave out {who}."
        )


def rows_fit(rows: int, config: Config, room: int) -> bool:
    return rows <= max(room // _row_bytes(config), FEWEST_LEVELS)


def level_limits(plan: Plan, config: Config, by_fold: bool) -> LevelLimits | None:
    """How many levels a slice may keep, or None if the rows themselves fit the budget.

    A part of a job's rows never keeps them.
    """
    room = plan.budget_bytes
    rows = plan.evaluated.census.rows[Role.EVALUATED]
    if not plan.source.is_part and rows_fit(rows, config, room):
        return None
    histograms = sum(map(len, plan.slicings)) * (1 + len(plan.calibrators))
    levels = room // (histograms * _LEVEL_BYTES * (len(plan.fold_names) if by_fold else 1))
    coarse = np.clip(levels // plan.bootstrap.buckets, _FEWEST_COARSE, _MOST_COARSE)
    return LevelLimits(max(FEWEST_LEVELS, levels), int(coarse))


def require_room_for_sums(plan: Plan) -> None:
    """Refuse sums that would not fit. They take an entry a row, until a full table is smaller."""
    rows, size = int(plan.evaluated.census.rows[Role.EVALUATED]), 0
    declared = {} if plan.bootstrap.is_exact else plan.keeps.cells
    for (name, _), cells in declared.items():
        count = 1 if cells.cuts is None else len(cells.cuts) + 1
        terms = len(plan.keeps.statistic(name).columns(plan)) + 2
        for slicing in plan.slicings[plan.keeps.slicings_of(name)]:
            size += min(count * len(slicing) * plan.bootstrap.buckets, 2 * rows) * 8 * terms
    if plan.periods:
        slots = len(plan.periods) * sum(map(len, plan.slicings)) * plan.periods.bootstrap.buckets
        for calibrator in plan.scored_calibrators:
            count = len(np.asarray(plan.keeps.cells["bins", calibrator].cuts)) + 1
            size += min(count * slots, 2 * rows * len(plan.slicings)) * _PERIOD_SLOT_BYTES
    free = machine.available_memory()
    if size > free:
        raise InputError(
            f"{plan.source.name}: the sums of {sum(map(len, plan.slicings)):,} slices need about "
            f"{size / 1e9:.2g} GB of memory, over the limit of the {free / 1e9:.2g} GB that are "
            "free. Use fewer slices, bins, temperatures or bootstrap.buckets, or ask for more."
        )


def require_room_for_bins(plan: Plan) -> None:
    bins = len(plan.binning.scheme) * sum(plan.binning.bins)
    rows = sum(map(len, plan.slicings)) * len(plan.calibrators) * bins
    what = f"{plan.source.name}: rows of the table `bins`"
    limits.enforce(rows, limits.RESULT_ROWS, what, "Use fewer slices, temperatures or bins.")


def require_room_for_periods(plan: Plan) -> None:
    if plan.periods:
        where, way_out = plan.source.name, "Use a longer monitor.period, or a shorter log"
        limits.enforce(len(plan.periods), limits.PERIODS, f"{where}: periods", f"{way_out}.")
        slices = len(plan.periods) * sum(map(len, plan.slicings))
        what = f"{where}: periods × slices"
        limits.enforce(slices, limits.SLICES_OF_PERIODS, what, f"{way_out}, or fewer slices.")
