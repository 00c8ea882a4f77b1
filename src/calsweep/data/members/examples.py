"""Which rows are the members of one example: those with the same id, or else the same position."""

import functools

import numpy as np

from calsweep.core.arrays import Indices, Units
from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import cpu
from calsweep.core.settings import USUAL_IDS, Config
from calsweep.data.keys.units import identify
from calsweep.io.read import types
from calsweep.io.read.columns import Groups, missing, order_by_code
from calsweep.io.read.source import Source


def find_examples(source: Source, config: Config) -> Indices:
    """Give the rows [examples, M] of each example's members, in the order of their first rows.

    Where a member has an id in several rows, other columns with an id's usual name tell them
    apart. Failing that, its first goes with the others' first, and so on.
    """
    name, by = str(config.data.members), config.data.by
    source.require_plain(name, "data.members")
    ids = config.data.id or []
    usual = [column for column in USUAL_IDS if column in source.names and column != name]
    if config.origins.finds_id:
        ids = usual[:1]
    others = [column for column in usual if column not in ids] if ids else []
    finer = [column for column in others if not types.depth(source.type_of(column))]
    split = [column for column in [config.split.column] if column and column in source.names]
    for key, names in ("data.by", by), ("data.id", ids):
        for column in names:
            source.require_plain(column, key)
    columns = source.whole_columns([name, *by, *ids, *finer, *split])
    if (lacks := missing(columns[name])).any():
        raise source.bad_row(name, int(lacks.argmax()), "the member is null. Fix the row.")

    members = Groups([columns[column] for column in (*by, name)])
    order, bounds = order_by_code(members.codes, members.size)
    models = Groups(members.values[:-1]).codes if by else np.zeros(members.size, np.int32)
    if len(counts := np.unique(np.bincount(models))) > 1:
        raise InputError(
            f"{source.name}: its models have from {counts[0]:,} to {counts[-1]:,} members. Run "
            "each as a source of its own."
        )
    parts = (identify(columns[column]) for column in (*ids, *split))
    keys = functools.reduce(cpu.hash_pairs, parts, np.zeros(source.rows, np.int64))
    rows, names = np.split(order, bounds[1:-1]), members.values[-1].to_pylist()
    by_model, finer_keys = [], [identify(columns[column]) for column in finer]
    for own in np.argsort(models, kind="stable").reshape(-1, counts[0]).tolist():
        first, own_keys = rows[own[0]], keys
        for values in finer_keys:
            # A column that numbers the rows, and not the examples, differs between members.
            if len({int(values[rows[member]].sum()) for member in own}) == 1:
                own_keys = cpu.hash_pairs(own_keys, values)
        aligned = [_aligned(rows[member], first, own_keys) for member in own]
        for member, found in zip(own, aligned, strict=True):
            if found is None:
                sizes = {names[one]: len(rows[one]) for one in (own[0], member)}
                raise _other_examples(source, name, sizes, ids)
        if _is_a_guess([own_keys[rows[member]] for member in own]):
            raise InputError(
                f"{source.name}: a member of {name!r} has a value of {listing([*ids, *split])} in "
                "several rows, and the members are in different orders, so their rows cannot be "
                "matched. Name each example in a column `id`."
            )
        by_model.append(np.stack(aligned, axis=1))  # type: ignore[arg-type]
    examples = np.concatenate(by_model)
    return examples[np.argsort(examples.min(axis=1), kind="stable")]


def _aligned(rows: Indices, first: Indices, keys: Units) -> Indices | None:
    """Put a member's rows in the order of the first member's, or give None if the keys differ."""
    if len(rows) != len(first):
        return None
    ours, theirs = keys[rows], keys[first]
    if not np.array_equal(ours, theirs):
        rows = rows.copy()
        rows[np.argsort(theirs, kind="stable")] = rows[np.argsort(ours, kind="stable")]
    return rows if np.array_equal(keys[rows], theirs) else None


def _is_a_guess(by_member: list[Units]) -> bool:
    """Whether the members' orders differ, and the rows that share a key are scattered in one."""
    first = by_member[0]
    if all(np.array_equal(first, keys) for keys in by_member):
        return False
    distinct = len(np.unique(first))
    return any(np.count_nonzero(keys[1:] != keys[:-1]) >= distinct for keys in by_member)


def _other_examples(
    source: Source, column: str, sizes: dict[object, int], ids: list[str]
) -> InputError:
    (first, rows), (other, theirs) = sizes.items()
    fault = f"have {rows:,} and {theirs:,} rows. Give every member every example"
    if rows == theirs and ids:
        fault = f"have other values of {listing(ids)}. To match rows by position, set data.id=null"
    elif rows == theirs:
        fault = "have other splits. Give every member every example"
    return InputError(f"{source.name}: the members {first!r} and {other!r} of {column!r} {fault}.")
