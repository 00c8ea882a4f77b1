"""Which rows count, and how: those with no label or answer, their weights, and their roles."""

import itertools

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Floats, Mask
from calsweep.core.settings import Config
from calsweep.data.keys import BatchKeys, Keys, Role
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.labels import Columns, RowFilter, read_flags
from calsweep.io.read.columns import floats, missing
from calsweep.io.read.source import RawBatch, Source

# Beyond these, the squared weights that intervals need would overflow or underflow.
_LEAST_WEIGHT, _GREATEST_WEIGHT = 1e-100, 1e100


def only_abstains(source: Source, kind: InputKind, config: Config) -> bool:
    """Whether every row is a blank abstention, which gives no confidence and no outcome."""
    name = abstained_column(source, config) if config.needs.all_may_abstain else None
    if not name:
        return False
    for key, column in {**kind.label_columns, "data.abstained": name}.items():
        if column not in kind.columns:
            source.require_plain(column, key)

    def is_blank(batch: RawBatch) -> bool:
        rows = RowFilter(source, batch.numbers, drops=True)
        abstained = read_flags(batch.keys[name], name, rows)
        return bool(np.all(abstained & without_answer(batch.keys, kind)))

    ours = all(map(is_blank, itertools.chain(*source.scan([name, *kind.answer_columns]))))
    return source.ranks.least(ours, "whether all rows abstain")


def abstained_column(source: Source, config: Config) -> str | None:
    return None if config.needs.own_abstentions else source.optional(config, "abstained")


def without_answer(columns: Columns, kind: InputKind) -> Mask:
    return np.asarray(np.any([missing(columns[name]) for name in kind.answer_columns], axis=0))


def read_weights(column: pa.Array, name: str, rows: RowFilter) -> Floats:
    weights = floats(column)
    rows.ignore((weights >= 0) & (weights < _LEAST_WEIGHT))

    def complaint(row: int) -> str:
        fault = "negative" if weights[row] < 0 else "not a number from 0 to 1e100"
        return f"the weight {'null' if column[row].as_py() is None else weights[row]} is {fault}."

    rows.reject(~((weights > 0) & (weights <= _GREATEST_WEIGHT)), name, complaint)
    return weights


def weights_due(keys: BatchKeys | Keys, greatest: float) -> Floats:
    """Return the rows' weights [n], with the `greatest` of the scored ones for an invalid one."""
    if (weight := keys.own_weight) is None:
        return np.ones(len(keys))
    return np.where((weight > 0) & (weight <= _GREATEST_WEIGHT), weight, greatest)


def roles_of(
    rows: RowFilter,
    to_evaluate: Mask,
    unlabelled: Mask | None,
    is_shown: Mask | None = None,
    is_outside: Mask | None = None,
) -> Role | np.ndarray:
    """Give each row's `Role`, or the one that all have. Outside the evaluated split, add 1."""
    is_elsewhere = ~to_evaluate if is_shown is None else ~to_evaluate | is_shown
    roles = is_elsewhere.view(np.int8)
    if unlabelled is not None:
        roles = roles + np.int8(Role.UNSCORED) * unlabelled
    if is_shown is not None:
        roles = np.where(is_shown, np.int8(Role.SHOWN), roles)
    if is_outside is not None:
        roles = np.where(is_outside, np.int8(Role.OUTSIDE), roles)
    if not rows.kept.all():
        rejected = np.int8(Role.REJECTED) + is_elsewhere
        set_aside = np.where(rows.rejected, rejected, np.int8(Role.IGNORED))
        roles = np.where(rows.kept, roles, set_aside)
    return Role(roles[0]) if roles.min() == roles.max() else roles
