"""Plain columns out of nested ones: the fields of structs and of JSON, lists of one, one-hot
labels, and Spark's vectors."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.needs import Use
from calsweep.io.read import cells, samples, tokens, types
from calsweep.io.read.cells import ShapeError
from calsweep.io.read.source import SET_MEMBERS
from calsweep.io.read.uses import NUMERIC, ColumnUses

Step = Callable[[pa.Array], pa.Array]
Sample = Callable[[str], pa.Array]  # gives a column's first rows

SEVERAL_LABELS = "set data.multilabel=true."
NOT_ONE_HOT = (
    "the label is a vector, but not one-hot. Give each row one class, or where several may apply, "
    + SEVERAL_LABELS
)


# The uses whose cells hold lists in many layouts: their one type, and how to convert to it.
LISTS: dict[Use | None, tuple[pa.DataType, Callable[..., pa.Array]]] = {
    "tokens": (tokens.TOKEN_LISTS, tokens.as_token_lists),
    "logprobs": (types.plain(samples.LOGPROB_LISTS), samples.as_logprob_lists),
    "answers": (types.plain(samples.ANSWER_LISTS), samples.as_answer_lists),
}


class Extracted(NamedTuple):
    """The steps that take a plain column out of a stored one."""

    stored: str  # the column that it is taken from
    type: pa.DataType
    steps: list[Step]
    width: int = 0  # of lists that are stored as text, whose values no footer counts

    def of(self, column: pa.Array) -> pa.Array:
        for step in self.steps:
            column = step(column.storage if isinstance(column, pa.ExtensionArray) else column)
        return column


def extractions(
    stored: Mapping[str, pa.DataType], uses: ColumnUses, singles: Collection[str], sample: Sample
) -> dict[str, Extracted]:
    """Plan how to extract each nested column in use. `singles` are lists of one item a row."""
    found = {}
    for root, root_type in stored.items():
        whole = Extracted(root, types.plain(root_type), [])
        for name, (_, kind, steps, width) in _paths(root, whole, uses, sample):
            use = uses.use_of(name)
            if use is None or (steps and name in stored):
                continue
            is_list = use != "other" and types.is_vector(kind)
            is_single = name in singles or types.width(kind) == 1
            if _may_hold_lists(use, kind):
                kind, convert = LISTS[use]
                steps = [*steps, functools.partial(convert, drops=uses.drops)]
            elif use == "prediction" and _is_spark_vector(kind):
                kind, steps = types.plain(kind["values"].type), [*steps, _dense_values]
            elif uses.has_members_in(name):
                pass  # an axis of one member stays
            elif is_list and (is_single or types.is_vector(kind.value_type)):
                kind, steps = kind.value_type, [*steps, _only_item]
            if name == uses.one_hot and types.is_vector(kind) and types.is_numeric(kind.value_type):
                kind, steps = pa.int64(), [*steps, _hot_place]
            if steps:
                found[name] = Extracted(root, kind, steps, width)
    return found


def _may_hold_lists(use: Use, kind: pa.DataType) -> bool:
    if use == "tokens":
        return tokens.may_hold_tokens(kind)
    return use in LISTS and (kind in (pa.string(), pa.null()) or types.is_vector(kind))


def _paths(
    name: str, outer: Extracted, uses: ColumnUses, sample: Sample
) -> Iterator[tuple[str, Extracted]]:
    yield name, outer
    root, kind, steps, _ = outer
    if pa.types.is_struct(kind):
        for place, field in enumerate(kind):
            inward: list[Step] = [*steps, functools.partial(pc.struct_field, indices=[place])]
            inner = Extracted(root, types.plain(field.type), inward)
            yield from _paths(f"{name}.{field.name}", inner, uses, sample)
    if not uses.has_paths_into(name):
        return

    def checks(path: cells.Path, siblings: list[str]) -> list[Step]:
        """Make the first field that a pattern matches check later rows for new fields."""
        dotted = ".".join((name, *path))
        is_due = path[-1] == siblings[0] and dotted not in uses.uses and uses.use_of(dotted)
        return [functools.partial(cells.with_only, siblings, path[:-1])] if is_due else []

    if pa.types.is_map(kind) and types.plain(kind.key_type) == pa.string():
        rows = outer.of(sample(root)).drop_null().to_pylist()
        keys = list(dict.fromkeys(key for pairs in rows for key, _ in pairs))
        for key in keys:
            query = pa.scalar(key, kind.key_type)
            look_up = functools.partial(pc.map_lookup, query_key=query, occurrence="first")
            inward = [*steps, *checks((key,), keys), look_up]
            yield f"{name}.{key}", Extracted(root, types.plain(kind.item_type), inward)
    elif kind == pa.string():
        fields = cells.fields_in(outer.of(sample(root)))
        for path, values in fields.items():
            dotted = ".".join((name, *path))
            if use := uses.use_of(dotted):
                is_prose = dotted == uses.confidence and uses.is_prose(list(map(str, values)))
                as_text = use in ("text", "token", *LISTS) or is_prose
                own = pa.string() if as_text else cells.type_for(values, use in NUMERIC)
                siblings = [other[-1] for other in fields if other[:-1] == path[:-1]]
                last = functools.partial(cells.field_of, path, own, uses.drops)
                width = max(map(len, values)) if own.num_fields else 0
                yield dotted, Extracted(root, own, [*steps, *checks(path, siblings), last], width)


def _is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and set(kind.names) == {"type", "size", "indices", "values"}


def _only_item(lists: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists)
    row = pc.index(pc.greater(lengths, 1), True).as_py()
    if row >= 0:
        complaint = f"the cell holds {lengths[row].as_py():,} items. Write a row for each."
        if types.is_vector(types.plain(lists.type.value_type)):
            complaint += f" {SET_MEMBERS}."
        raise ShapeError(row, complaint)
    is_filled = pc.equal(lengths, 1).fill_null(False).to_numpy(zero_copy_only=False)
    items = lists.flatten()
    if is_filled.all():
        return items
    return items.take(pa.array(is_filled.cumsum() - 1, mask=~is_filled))


def _dense_values(vectors: pa.Array) -> pa.Array:
    row = pc.index(pc.equal(pc.struct_field(vectors, "type"), 0), True).as_py()
    if row >= 0:
        raise ShapeError(row, "the vector is sparse. Convert the column with vector_to_array.")
    return pc.struct_field(vectors, "values")


def _hot_place(lists: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    values = lists.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
    hot, rows = np.flatnonzero(values), np.arange(len(lists)).repeat(lengths)
    is_one = np.bincount(rows[hot], np.where(values[hot] == 1, 1, 2), len(lists)) == 1
    is_one &= lengths > 1  # among longer lists, [1] is rather the number of a class
    is_bad = ~is_one & (lengths > 0)
    if is_bad.any():
        raise ShapeError(int(is_bad.argmax()), NOT_ONE_HOT)
    places = np.zeros(len(lists), np.int64)
    places[rows[hot]] = hot - (lengths.cumsum() - lengths)[rows[hot]]
    return pa.array(places, mask=~is_one)
