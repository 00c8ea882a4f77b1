"""The columns that rows are joined on, and the types in which their values are compared."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Units
from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import cpu
from calsweep.core.settings import USUAL_IDS, Config, flag_columns, named_by
from calsweep.data.join.labels_file import LabelsFile
from calsweep.data.keys.units import identify
from calsweep.data.kinds.labels import Columns
from calsweep.io.read import types
from calsweep.io.read.columns import as_mask, missing
from calsweep.io.read.source import Source

_NULL = np.iinfo(np.int64).min  # which is not the id 0
_RESPELLED_NUMBER = r"^(\+|-?0)[0-9]+$|^[+-]?[0-9]+\.[0-9]*0$"  # as 007 and 7.0 are


class Key:
    def __init__(
        self, ids: Sequence[str], others: Sequence[str], stored: Source, labels: LabelsFile
    ) -> None:
        """`others` must agree too, but do not name a row, and may be null."""
        self.ids, self.names = ids, list(dict.fromkeys([*ids, *others]))
        self._sides = stored, labels.source
        for name in self.names:
            for side in self._sides:
                side.require_plain(name, "data.id")
        self.types = {name: self._common_type(name) for name in self.names}
        self.converted = {
            name for name in self.names if stored.type_of(name) != labels.type_of(name)
        }

    def _common_type(self, name: str) -> pa.DataType:
        kinds = [side.type_of(name) for side in self._sides]
        if (common := types.common(*kinds)) is not None:
            return common
        of_numbers = [side for side in self._sides if types.is_number(side.type_of(name))]
        if len(of_numbers) == 2:  # pandas stores ids as floats, once one has been missing
            return pa.int64()
        if pa.string() in kinds and of_numbers and of_numbers[0].is_untyped:
            return pa.string()
        raise self._unlike_types(name)

    def _unlike_types(self, name: str, detail: str = "") -> InputError:
        ours, theirs = self._sides
        return InputError(
            f"{ours.name}: rows are joined on the column {name!r}, whose types differ: it is "
            f"{ours.type_of(name)} here, and {theirs.type_of(name)} in {theirs.name}{detail}. "
            "Store it alike in both."
        )

    def cast(self, name: str, values: pa.Array) -> pa.Array:
        """Bring either side's values to the common type, or raise if that would change one."""
        if name not in self.converted:
            return values
        if types.plain(values.type) == pa.string():
            words = getattr(values, "dictionary", values)
            odd = words.filter(as_mask(pc.match_substring_regex(words, _RESPELLED_NUMBER)))
            if len(odd):
                raise self._unlike_types(name, f", so {odd[0].as_py()!r} may have lost its zeros")
        elif pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
            exact = 2 ** (np.finfo(values.type.to_pandas_dtype()).nmant + 1)
            if (pc.max(pc.abs(values.cast(pa.float64()))).as_py() or 0) >= exact:
                raise self._unlike_types(name, ", so the floats may have lost digits")
        try:
            return types.cast(values, self.types[name])
        except pa.ArrowException:
            raise self._unlike_types(name) from None

    def of(self, columns: Columns) -> Units:
        """Number rows [n] by their values, alike on both sides."""
        parts = []
        for name in self.names:
            values = self.cast(name, columns[name])
            numbers, is_null = identify(values), missing(values)
            parts.append(np.where(is_null, _NULL, numbers) if is_null.any() else numbers)
        return functools.reduce(cpu.hash_pairs, parts)

    def describe(self, columns: Columns, row: int) -> str:
        return ", ".join(f"{name}={columns[name][row].as_py()!r}" for name in self.names)


def choose_key(stored: Source, labels: LabelsFile, config: Config) -> Key | None:
    """Take data.id, or else the usual ids, with the model, the split and what studies require."""
    data, shared = config.data, shared_columns(stored, labels, config)
    named = [name for name in data.id or [] if name in shared]
    if named and named != data.id:
        raise InputError(
            f"{stored.name} and {labels.name} are joined on data.id={data.id}, but share only "
            f"{listing(named)} of it. Give both all of its columns."
        )
    if not (ids := named or _usual_among(shared)):
        return None
    required = {*config.needs.required} - {"time"}  # a label's time is that of its arrival
    studied = (name for key in required for name in named_by(config, key))
    apart = {*data.by, config.split.column, *studied}
    return Key(ids, [name for name in shared if name in apart], stored, labels)


def wider_key(key: Key, stored: Source, labels: LabelsFile, config: Config) -> Key | None:
    """Add the other ids and slices that both have, for rows that share the key's values."""
    shared = shared_columns(stored, labels, config)
    sliced = {name for crossed in config.slices for name in crossed} - config.slice_bins.keys()
    more = [*_usual_among(shared), *(name for name in shared if name in sliced)]
    is_wider = not set(more) <= set(key.names)
    return Key(key.ids, [*key.names, *more], stored, labels) if is_wider else None


def shared_columns(stored: Source, labels: LabelsFile, config: Config) -> list[str]:
    """List the columns that both have, and that should agree: no answer or outcome."""
    data = config.data
    answers = {data.label, data.correct, data.prediction, *flag_columns(config)}
    return [name for name in stored.names if name in labels.names and name not in answers]


def _usual_among(names: list[str]) -> list[str]:
    """Pick the usual ids. Beside `question_id`, `question` is rather the text."""
    return [name for name in USUAL_IDS if name in names and f"{name}_id" not in names]
