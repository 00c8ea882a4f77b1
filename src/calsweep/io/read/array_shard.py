"""A file of arrays as a shard. Any rows can be read at once, so there is no first pass."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.io.read import types
from calsweep.io.read.formats import reading, suffix_of
from calsweep.io.read.formats.arrays import (
    ARRAY_FORMATS,
    Arrays,
    as_column,
    as_numpy,
    require_column,
    require_one_length,
)
from calsweep.io.read.formats.format import content_of, is_packed
from calsweep.io.read.shards import Shard, Span
from calsweep.io.read.source import BATCH_BYTES
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Info, Location

_OF_OBJECTS = "Python objects", "Object arrays"  # in numpy's refusals


class ArrayShard(Shard):
    """Maps the file anew for each batch, as the pages of a mapping stay in memory until it ends."""

    _held: Arrays | None = None  # those of a file that cannot be mapped

    def __init__(self, path: Location, relative: str, info: Info, uses: ColumnUses) -> None:
        super().__init__(path, relative, info)
        self._suffix, self._only_name = suffix_of(path.name), uses.name_of_only_column(path.name)
        self._uses = uses
        title, _, may_map = ARRAY_FORMATS[self._suffix]
        with reading(path, title):
            self._stamp: object = path.stamp()
            self.marks = path.content_marks(self._stamp)
            self.is_mapped = not (path.is_remote or is_packed(path)) and may_map(path.path)
        # torch warns of the files that it is about to refuse.
        with warnings.catch_warnings(action="ignore"), self._opened() as arrays:
            self.schema, self.rows = self._columns_among(arrays, uses)
        self.names, self.singles = self.schema.names, set()
        step = max(1, int(2 * BATCH_BYTES / self.row_bytes()))
        sizes = (min(step, self.rows - start) for start in range(0, self.rows, step))
        self.groups = [(rows, rows) for rows in sizes]

    def __getstate__(self) -> dict[str, object]:
        """Leave out the arrays, as another rank reads those that it needs itself."""
        return vars(self) | {"_held": None, "_stamp": None}

    def _columns_among(self, arrays: Arrays, uses: ColumnUses) -> tuple[pa.Schema, int]:
        """Type the arrays that have a value for each row, and count the rows. Used ones must."""
        used = [name for name in arrays if uses.use_of(name) not in (None, "other")]
        kinds = {}
        for name, array in arrays.items():
            where = f"{self.path}: the array {name!r}"
            try:
                sample = as_numpy(where, array if array.ndim else array[None], slice(1))
                require_column(where, tuple(array.shape), sample.dtype, uses.has_members_in(name))
                kinds[name] = as_column(sample, uses.has_members_in(name)).type
            except InputError:
                if name in used or len(arrays) == 1:
                    raise
        require_one_length(self.path, {name: len(arrays[name]) for name in used})
        rows = max((len(arrays[name]) for name in used or kinds), default=0)
        # With no column in use, an error will list all that may be meant.
        is_unknown = not (used or uses.keeps_the_rest)
        names = [name for name in kinds if len(arrays[name]) == rows or is_unknown]
        if uses.keeps_the_rest and (others := [name for name in arrays if name not in names]):
            said = f"left out {listing(others)}, with no value for each row"
            self.warnings.append(f"{self.path}: {said}.")
        return pa.schema((name, kinds[name]) for name in names), rows

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Arrays]:
        with self._unchanged():
            arrays = self._held or self._load()
            self._held = None if self.is_mapped else arrays
            yield arrays

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """Name the file in the block's errors, and raise if it has changed."""
        path = self.path
        with reading(path, ARRAY_FORMATS[self._suffix].title):
            if self._stamp is None:  # another rank takes its own
                stamp = path.stamp()
                content = path.content_marks(stamp).content
                if path.info() != self.info or content != self.marks.content:
                    raise path.changed()
                self._stamp = stamp
            with path.unchanged_since(self._stamp):
                yield

    def _load(self) -> Arrays:
        file = self.path.path if self.is_mapped else content_of(self.path)
        try:
            arrays = ARRAY_FORMATS[self._suffix].load(file)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        except (OSError, MemoryError):
            raise
        except Exception as error:  # on a damaged file, these libraries raise nearly anything
            if any(words in str(error) for words in _OF_OBJECTS):
                require_column(f"{self.path}: its array", (), np.dtype(object))
            raise OSError(str(error).partition(". ")[0] or type(error).__name__) from None
        return {name or self._only_name: array for name, array in arrays.items()}

    def stored_type(self, column: str) -> pa.DataType:
        return self.schema.field(column).type

    def _values(self, row_group: int, predictions: Sequence[str]) -> int:
        widths = (types.width(self.stored_type(name)) or 1 for name in predictions)
        return self.groups[row_group][0] * sum(widths)

    def batches(self, span: Span, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        first, stop = self._starts[span.row_groups[0]], self._starts[span.row_groups[-1] + 1]
        for start in range(first, stop, rows):
            yield self.batch(columns, slice(start, min(start + rows, stop)))

    def batch(self, columns: Sequence[str], rows: slice) -> pa.RecordBatch:
        with self._opened() as arrays:
            parts = {name: as_numpy(name, arrays[name], rows) for name in columns}
            has_members = self._uses.has_members_in
            return pa.record_batch({n: as_column(parts[n], has_members(n)) for n in columns})

    def require_unchanged(self) -> None:
        if self._held is None:
            with self._unchanged():
                pass

    def row_bytes(self) -> float:
        return max(1, self.info.size / max(1, self.rows))
