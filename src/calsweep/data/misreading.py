"""Refuse predictions that look like another kind, before anything is fitted or scored."""

from __future__ import annotations

from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor
from calsweep.core.monitor import Monitor
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.misread import FEWEST_ROWS
from calsweep.data.passes import Passes
from calsweep.data.plan import DataPlan

AS_SET = "It is read as you have set."  # by which `apply` knows to read new rows so too
_ROWS, _VALUES = 512, 1 << 18  # of each model, at most; but never under FEWEST_ROWS


def check_reading(plan: DataPlan, passes: Passes, monitor: Monitor) -> dict[int, Tensor]:
    """Judge each model's first rows, and return them. A role that the user has typed only gets a
    warning."""
    kind = passes.kind
    if not kind.columns:
        return {}
    classes = kind.classes or 1
    rows = passes.first_rows(max(FEWEST_ROWS, min(_ROWS, _VALUES // classes)))
    if kind.suspicions and not passes.source.members:  # those were judged before their mean
        for model, values in rows.items():
            if said := warning_of(kind, values, plan.models.describe(model), plan.trusts_role):
                monitor.warn(said)
    return rows


def warning_of(kind: InputKind, values: Tensor, whose: str, is_trusted: bool) -> str | None:
    """Raise if some stored rows look like another kind, or give a warning if they are trusted."""
    if not (found := kind.misreading(values)):
        return None
    said = f"{kind.source_name}: column {kind.columns[0]!r}{whose} {found.sign}. {found.way_out}."
    if is_trusted:
        return f"{said} {AS_SET}"
    setting = f"data.{kind.role}={getattr(kind.data, str(kind.role))[0]}"
    raise InputError(f"{said} If it is read rightly, set {setting}.")
