"""Each run's list of actions, as numbers."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.errors import InputError
from calsweep.read import types
from calsweep.read.coded import Codes, encode
from calsweep.read.source import Source


class Actions(NamedTuple):
    codes: Codes  # all rows' lists, end to end
    kinds: int
    bounds: npt.NDArray[np.int64]  # where each row's list begins, and the last one ends


def read_actions(source: Source, name: str) -> Actions:
    """A null list is an empty one."""
    kind = source.type_of(name)
    if kind == pa.null():
        return Actions(np.empty(0, np.int32), 0, np.zeros(source.rows + 1, np.int64))
    if not types.is_vector(kind) or kind.value_type.num_fields:
        raise InputError(
            f"{source.name}: column {name!r} is {kind}, but data.actions needs a list of names or "
            "numbers in each row. Convert it, or set data.actions=null."
        )
    lists = source.read([name])[name]
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    codes, values = encode(pc.list_flatten(lists))
    return Actions(np.array(codes, np.int32), len(values), np.append(0, lengths.cumsum(dtype=int)))
