"""The table `account`: each slice's rows that were due, and what the leaderboard ranks by."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.needs import Fate
from calsweep.data.keys.slices import Slice
from calsweep.engine.unit_accuracy import accuracy_of_labelled
from calsweep.io.results.tables import JobTables
from calsweep.stats.account import DUE, Absent
from calsweep.stats.statistics.view import SummaryView
from calsweep.studies.study import Study


def add_account(summary: SummaryView, studies: Sequence[Study], tables: JobTables) -> None:
    """Add the table, if the job has a gate or any row was not scored."""
    plan, account = summary.plan, summary.account
    if account.is_whole and not plan.gate.is_set:
        return
    counted = [Fate.UNANSWERED, Fate.UNLABELLED] if plan.needs.unlabelled else [Fate.UNANSWERED]
    by_unit, is_by_unit = account.by_unit, plan.ids and plan.gate.is_set
    if is_by_unit and plan.needs.unlabelled and not plan.is_fractional:
        stands_for = next((s.stands_for for s in studies if s.stands_for is not None), None)
        by_unit = accuracy_of_labelled(plan, summary.all_rows, stands_for)
        for whole in plan.slicings[0].slices:
            by_unit[0, whole.model] *= 1 - account.missing_of_its_own(whole, counted)
    own = (where for slicing in plan.slicings for where in slicing.slices)
    for where in [*own, *account.absent_slices()]:
        row = {f"rows_{fate}": rows for fate, rows in account.counts(where).items()}
        row["missing_share"] = account.missing(where, counted)
        if where.is_whole and is_by_unit:
            row |= _by_unit(summary, by_unit, where, row)
        tables.own("account").add(model=where.model, slice_by=where.by, slice=where.value, **row)


def _by_unit(
    summary: SummaryView, by_unit: Floats | None, whole: Slice, row: dict[str, Any]
) -> dict[str, Any]:
    """A model's units that were due, and its accuracy over them if that is not the plain one."""
    absent = summary.account.absences.get(whole.name, Absent())
    if by_unit is not None:
        accuracy, units = by_unit[:, whole.model]
        return {
            "units_due": units + absent.units,
            "accuracy_by_unit": accuracy * (1 - absent.share),
        }
    if summary.plan.evaluated.census.has_distinct_units:
        return {"units_due": row["rows_due"] - absent.rows + absent.units}
    rows = summary.all_rows.keys if summary.plan.keeps.rows else None
    own = (
        len(np.unique(rows.unit[(rows.model == whole.model) & rows.has_role(*DUE)]))
        if rows
        else summary.of(whole).sample.units
    )
    return {"units_due": own + absent.units}
