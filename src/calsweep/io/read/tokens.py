"""Convert top logprobs, in any stored layout, to a list of (token, logprob) for each row."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.io.read import types
from calsweep.io.read.cells import ShapeError, objects_in

NOT_LISTED = -9999  # APIs give this logprob, or less, to a token that they did not list
TOKEN_LISTS = pa.list_(pa.struct([("token", pa.string()), ("logprob", pa.float64())]))

SPACES = str.maketrans("Ġ▁Ċ", "  \n")  # as a tokeniser spells them, which some servers pass on

_PAIRS = ("token", "logprob"), ("key", "value")  # the second is a map as polars writes it
_OF_A_POSITION = "top_logprobs"  # in an API's entry for each token of the reply


def may_hold_tokens(kind: pa.DataType) -> bool:
    is_numbers = types.is_vector(kind) and types.is_number(kind.value_type)
    return kind in (pa.string(), pa.null()) or (kind.num_fields > 0 and not is_numbers)


def as_token_lists(column: pa.Array, drops: bool) -> pa.Array:
    """Convert a column to `TOKEN_LISTS`. Text that is not JSON raises, or is null if `drops`."""
    kind = types.plain(column.type)
    if kind == pa.string():
        return _from_objects(objects_in(column, drops))
    if pa.types.is_map(kind):
        column = column.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        kind = column.type
    with contextlib.suppress(pa.ArrowException):  # the slow way names the row
        if pa.types.is_struct(kind) and _OF_A_POSITION not in kind.names:
            return _from_fields(column)
        names = getattr(kind.value_type, "names", ()) if types.is_vector(kind) else ()
        for pair in _PAIRS:
            if set(pair) <= set(names) and _OF_A_POSITION not in names:
                lengths = pc.list_value_length(column).fill_null(0).to_numpy()
                tokens, logprobs = (pc.struct_field(column.flatten(), name) for name in pair)
                return _joined(lengths, tokens, logprobs)
    return _from_objects(column.to_pylist())


def _from_fields(mappings: pa.Array) -> pa.Array:
    """Convert structs with a field for each token, which is how Arrow stores Python dicts."""
    fields = mappings.flatten()
    present = [np.flatnonzero(field.is_valid().to_numpy(zero_copy_only=False)) for field in fields]
    rows = np.concatenate(present)
    order, places = np.argsort(rows, kind="stable"), np.arange(len(fields))
    tokens = pa.array(mappings.type.names).take(places.repeat(list(map(len, present)))[order])
    logprobs = pa.concat_arrays([field.drop_null().cast(pa.float64()) for field in fields])
    return _joined(np.bincount(rows, minlength=len(mappings)), tokens, logprobs.take(order))


def _joined(lengths: Any, tokens: pa.Array, logprobs: pa.Array) -> pa.Array:
    """Build the list array. A row with no tokens is null."""
    members = tokens.cast(pa.string()), logprobs.cast(pa.float64())
    entries = pa.StructArray.from_arrays(members, fields=list(TOKEN_LISTS.value_type))
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, entries, mask=pa.array(np.equal(lengths, 0), "bool"))


def _from_objects(cells: Any) -> pa.Array:
    lengths, tokens, logprobs = [], [], []
    for row, cell in enumerate(cells):
        try:
            pairs = [(str(t), float(value)) for t, value in _pairs(cell, row) if value is not None]
        except (TypeError, ValueError, OverflowError):
            forms = "neither a list of {token, logprob} nor a mapping from tokens to logprobs"
            raise ShapeError(row, f"{cell!r:.60} is {forms}. Write it as one of those.") from None
        lengths.append(len(pairs))
        tokens += [token for token, _ in pairs]
        logprobs += [logprob for _, logprob in pairs]
    return _joined(lengths, pa.array(tokens, pa.string()), pa.array(logprobs, pa.float64()))


def _pairs(cell: Any, row: int) -> list[Any]:
    if cell is None:
        return []
    if isinstance(cell, dict):
        inner = cell.get(_OF_A_POSITION)
        if isinstance(inner, list | dict):
            return _pairs(inner, row) or [(cell.get("token"), cell.get("logprob"))]
        return list(cell.items())
    if not isinstance(cell, list | tuple):
        raise TypeError
    pairs = list(map(_pair, cell))
    if None not in pairs:
        return pairs
    if len(cell) == 1:
        return _pairs(cell[0], row)
    if not all(isinstance(item, list | dict) for item in cell):
        raise TypeError
    way_out = "Keep the one of the answer, as `calsweep import openai` does."
    raise ShapeError(row, f"the cell holds {len(cell):,} positions of a reply. {way_out}")


def _pair(item: Any) -> tuple[Any, Any] | None:
    if isinstance(item, dict) and item.get(_OF_A_POSITION) is None:
        return next(((item[t], item[v]) for t, v in _PAIRS if t in item and v in item), None)
    is_pair = isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
    return tuple(item) if is_pair else None
