"""The file of labels. A column that cannot be mapped is read whole when first needed, and kept."""

from __future__ import annotations

import fnmatch
import threading
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes
from calsweep.core.errors import InputError
from calsweep.core.settings import OF_LABELS_PATH, USUAL_IDS, Config
from calsweep.data.kinds import choose_kind
from calsweep.io.read import types
from calsweep.io.read.files import FileSource, Parsed
from calsweep.io.read.source import RawBatch, Source
from calsweep.io.read.uses import ColumnUses

_NARROW = pa.int8(), pa.int16(), pa.int32()
_OF_PANDAS = "column_1", "__index_level_0__"  # its index, as text and Parquet give it
_ROWS_A_WORD = 8  # with fewer, text is not worth keeping as a dictionary


class Last(NamedTuple):
    """What a sweep keeps of the last file, as its next job may have the same."""

    parsed: Parsed
    opened: dict[str, LabelsFile]


class LabelsFile:
    def __init__(self, source: FileSource, truth: str, stored_as: str) -> None:
        """`truth` is the settings' name for the labels or outcomes, and `stored_as` the file's."""
        self.source, self.name, self.rows = source, source.name, source.rows
        self.truth, self.truth_stored_as = truth, stored_as
        own = (name for name in source.names if name in source.own_names)
        self.names = [truth if name == stored_as else name for name in own]
        self.indexes: dict[str, Any] = {}  # see by_id.py
        self._columns: dict[str, pa.Array] = {}
        self._lock = threading.Lock()

    @classmethod
    def open(cls, path: str, predictions: Source, config: Config, last: Last) -> LabelsFile:
        """Open the file on this rank alone, as each rank may need any of its rows."""
        data, every = config.data, ColumnUses.by(config)
        truth = data.label
        if not data.multilabel:
            truth = choose_kind(predictions, config).truth_column or data.correct
        ids = [name for name in USUAL_IDS if name in predictions.names]
        key = ids[0] if len(ids) == 1 and not data.id else None  # for JSON that is keyed by it
        stored_as = truth.removeprefix(OF_LABELS_PATH)
        uses = every.of_labels(truth, stored_as, key)
        source = FileSource(path, config, last.parsed, uses=uses)

        # A file's only column is the labels. Beside ids, that holds if the predictions have none.
        aside = () if truth in predictions.names else (*ids, *(data.id or ()), *_OF_PANDAS)
        others = [name for name in source.names_in_files if name not in aside]
        is_only = len(others) == 1 and not uses.use_of(others[0]) and stored_as not in source.names
        stored_as = others[0] if is_only else stored_as
        known_as = repr((path, source.fingerprint, uses, truth, stored_as))
        if known_as not in last.opened:
            last.opened.clear()
            if is_only:
                source = FileSource(path, config, uses=every.of_labels(truth, stored_as, key))
            last.opened[known_as] = cls(source, truth, stored_as)
        return last.opened[known_as]

    def has_truth_in(self, names: Collection[str]) -> bool:
        """Whether these columns hold the labels. Under data.multilabel, a pattern may name them."""
        return self.truth in names or bool(fnmatch.filter(names, self.truth))

    def stored_name(self, column: str) -> str:
        return self.truth_stored_as if column == self.truth else column

    def type_of(self, column: str) -> pa.DataType:
        return self.source.type_of(self.stored_name(column))

    def bad_row(self, column: str, row: int, complaint: str) -> InputError:
        return self.source.bad_row(self.stored_name(column), row, complaint)

    def take(self, column: str, rows: range | Codes) -> pa.Array:
        """Give some rows of a column, as a source would. The row −1 is null."""
        if not isinstance(rows, range):
            places = pa.array(rows, mask=rows < 0 if rows.min(initial=0) < 0 else None)
            return types.cast(self.held(column).take(places), self.type_of(column))
        stored = self.stored_name(column)
        if self.source.is_mapped and stored in self.source.names_in_files:
            return self.source.mapped_rows(stored, rows)
        return types.cast(self.held(column)[rows.start : rows.stop], self.type_of(column))

    def held(self, column: str) -> pa.Array:
        """Give a whole column as it is kept: integers narrowed, and text perhaps coded."""
        with self._lock:
            if column not in self._columns:
                self._columns[column] = self._load(self.stored_name(column))
            return self._columns[column]

    def _load(self, column: str) -> pa.Array:
        def of_batch(batch: RawBatch) -> list[pa.Array]:
            return [_narrowed(batch.keys[column])]

        return _concatenated(self.source.fold_columns(column, [column], of_batch))


def _narrowed(values: pa.Array) -> pa.Array:
    if not pa.types.is_integer(values.type):
        return values
    ends = [end or 0 for end in pc.min_max(values).as_py().values()]
    for kind in _NARROW:
        room = np.iinfo(kind.to_pandas_dtype())
        if room.min <= ends[0] and ends[1] <= room.max:
            return values.cast(kind, safe=False)
    return values


def _concatenated(parts: Sequence[pa.Array]) -> pa.Array:
    kinds = {part.type for part in parts}
    if all(map(pa.types.is_integer, kinds)):
        # An unsigned type is left only where a value needs all of its bits.
        widest = max(kinds, key=lambda kind: (kind.bit_width, pa.types.is_unsigned_integer(kind)))
        parts = [part.cast(widest) for part in parts]
    elif any(map(pa.types.is_dictionary, kinds)):
        words = sum(len(getattr(part, "dictionary", part)) for part in parts)
        if len(kinds) > 1 or words * _ROWS_A_WORD > sum(map(len, parts)):
            parts = [part.cast(pa.large_string()) for part in parts]
    return pa.concat_arrays(parts)
