"""`data.multilabel`: a source with a row for each example and class, and so a binary score."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from calsweep.core import limits
from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Config
from calsweep.data.kinds import choose_columns, class_columns
from calsweep.io.read import types
from calsweep.io.read.cells import ShapeError
from calsweep.io.read.chunks import as_arrow
from calsweep.io.read.columns import text_of
from calsweep.io.read.source import BATCH_ROWS, Buffers, Partition, RawBatch, Source
from calsweep.io.read.tensors import as_tensor, flattened

CLASS = "class"  # the column that it adds


def by_class(source: Source, config: Config) -> Source:
    return ByClass(source, config) if config.data.multilabel else source


class ByClass(Source):
    """Row r of the stored source becomes the rows r·K to r·K + K − 1."""

    scores: list[str]

    def __init__(self, stored: Source, config: Config) -> None:
        role, self.scores = choose_columns(stored, config) or ("", [])
        if role not in ("logits", "probs") or stored.reduction:
            fault = "data.multilabel needs a logit or a probability for each class"
            raise InputError(f"{stored.name}: {fault}. Name them with data.logits or data.probs.")
        self._stored, self._label = stored, config.data.label
        self.name, self.warnings, self.ranks = stored.name, [*stored.warnings], stored.ranks
        if CLASS in stored.names and self._label != CLASS:
            said = f"Under data.multilabel, {CLASS!r} is each label's class."
            self.warnings.append(f"{said} To use your own column of that name, rename it.")
        self.size, self.fingerprint = stored.size, stored.fingerprint
        self.resident, self.contents = stored.resident, stored.contents
        self.is_mapped, self.members = stored.is_mapped, stored.members
        listed = list(map(text_of, config.data.classes or []))
        self._labels = class_columns.expand([self._label], stored, "data.label")
        if listed and len(self.scores) > 1:
            self.scores = class_columns.in_the_order_of(listed, self.scores, self.name)
        if listed and len(self._labels) > 1:
            self._labels = class_columns.in_the_order_of(listed, self._labels, self.name)
        self.is_part, self.prediction = stored.is_part, (role, self.scores[0])
        self._types = {self.scores[0]: self._item_type(self.scores, f"data.{role}")}
        self.rows_an_example = classes = self._count_classes()
        limits.enforce(classes, limits.SLICES - 1, f"{self.name}: classes", "Run fewer at a time.")
        self._classes = self._class_names(listed)
        self._types[CLASS] = types.plain(self._classes.type)
        if self._labels[0] in stored.names:  # new predictions have none
            self._types[self._label] = self._item_type(self._labels, "data.label")
            self._match_labels()
        self.rows = stored.rows * classes
        if listed_in := stored.listing:
            self.listing = listed_in._replace(
                columns={*listed_in.columns, CLASS},
                absent=listed_in.absent * classes,
                rows_an_example=classes,
            )
        self.names = list(dict.fromkeys([*stored.names, *self._types]))
        self.generated = [*stored.generated, *self._types]

    def _item_type(self, columns: list[str], key: str) -> pa.DataType:
        kinds = [self._stored.require(column, key) for column in columns]
        if len(kinds) == 1 and not types.is_vector(kinds[0]):
            raise self._stored.wrong_type(columns[0], key, "a list with a value for each class")
        for column, kind in zip(columns, kinds, strict=True):
            item = kind.value_type if len(kinds) == 1 else kind
            if not (types.is_number(item) or item in (pa.bool_(), pa.null())):
                raise self._stored.wrong_type(column, key, "a number for each class")
        return item if len(set(kinds)) == 1 else pa.float64()

    def _count_classes(self) -> int:
        """Count the classes. For lists of no fixed width, the first row decides."""
        if len(self.scores) > 1:
            return len(self.scores)
        if width := types.width(self._stored.type_of(self.scores[0])):
            return width
        partitions, self.is_scanned = self._stored.partitions(self.scores, Buffers()), True
        firsts = (batch.predictions[0][:1] for part in partitions for batch in part.read([], True))
        first = next(firsts, None)
        ours = [] if first is None else [len(as_arrow(first)[0].as_py() or [])]
        classes = self.ranks.total(ours, "the number of classes")[0]
        if not classes:
            raise self._stored.bad_row(self.scores[0], 0, "the list is null or empty. Fix the row.")
        return classes

    def _class_names(self, listed: list[str]) -> pa.Array:
        named, indices = class_columns.class_names(self.scores), class_columns.indices(self.scores)
        names = listed or named
        classes = self.rows_an_example
        if names and len(names) != classes:
            fault = f"there are {classes:,} classes, but data.classes lists {len(names):,}"
            raise InputError(f"{self.name}: {fault}. List one name a class, in order.")
        if names:
            return pa.array(names, pa.large_string())
        return pa.array(map(int, indices) if indices else range(classes))

    def _match_labels(self) -> None:
        """Pair the columns of labels and scores by their classes' names or numbers, if any."""
        ours, theirs = class_columns.indices(self.scores), class_columns.indices(self._labels)
        if not (ours and theirs):
            ours, theirs = map(class_columns.class_names, (self.scores, self._labels))
        if ours and theirs and sorted(ours) == sorted(theirs):
            self._labels = [self._labels[theirs.index(name)] for name in ours]
        elif (ours and theirs) or len(self._labels) not in (1, self.rows_an_example):
            raise InputError(
                f"{self.name}: the labels {listing(self._labels, 5)} and the predictions "
                f"{listing(self.scores, 5)} are not of the same classes. Name them alike."
            )

    def type_of(self, column: str) -> pa.DataType:
        return self._types[column] if column in self._types else self._stored.type_of(column)

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        return self._stored.dtype_of(self.scores)

    def frequency_of(self, column: str) -> str | None:
        return self._stored.frequency_of(column)

    def require_unchanged(self) -> None:
        self._stored.require_unchanged()

    def locate(self, row: int) -> tuple[str, int]:
        return self._stored.locate(row // self.rows_an_example)

    def bad_row(self, column: str, row: int, complaint: str) -> InputError:
        example, place = divmod(int(row), self.rows_an_example)
        if column in self._types:
            complaint = f"for the class {self._classes[place].as_py()!r}, {complaint}"
        return self._stored.bad_row(column, example, complaint)

    def partitions(
        self, predictions: Sequence[str], buffers: Buffers, apart: str | None = None
    ) -> list[Partition]:
        stored = self._stored.partitions(self.scores if predictions else [], buffers, apart)
        return list(map(self._by_class, stored))

    def absent_partitions(self) -> list[Partition]:
        return list(map(self._by_class, self._stored.absent_partitions()))

    def _by_class(self, part: Partition) -> Partition:
        start, stop = part.start * self.rows_an_example, part.stop * self.rows_an_example
        return Partition(start, stop, part.size, functools.partial(self._read, part))

    def _read(self, part: Partition, keys: Sequence[str], with_scores: bool) -> Iterator[RawBatch]:
        classes = self.rows_an_example
        lists = {self.scores[0]: self.scores, self._label: self._labels}
        stored = [name for key in keys if key != CLASS for name in lists.get(key, [key])]
        step = max(1, BATCH_ROWS // classes)
        for batch in part.read(list(dict.fromkeys(stored)), with_scores):
            for first in range(0, batch.rows, step):
                rows, start = slice(first, min(first + step, batch.rows)), batch.start + first
                columns = {}
                for key in keys:
                    if key in lists:
                        parts = [batch.keys[name][rows] for name in lists[key]]
                        columns[key] = types.cast(self._flat(parts, key, start), self._types[key])
                    else:
                        columns[key] = self._spread(key, batch.keys, rows)
                scores = [values[rows] for values in batch.predictions]
                scores = scores and [self._flat(scores, self.scores[0], start)]
                count = (rows.stop - first) * classes
                information = None if batch.information is None else batch.information[rows].ravel()
                yield RawBatch(start * classes, count, columns, scores, batch.decoder, information)

    def _spread(self, key: str, stored: Mapping[str, pa.Array], examples: slice) -> pa.Array:
        """Give a column of some examples, with a row for each of their classes."""
        numbers, classes = np.arange(examples.start, examples.stop), self.rows_an_example
        if key == CLASS:
            return self._classes.take(np.tile(np.arange(classes), len(numbers)))
        return stored[key].take(numbers.repeat(classes))

    def _flat(
        self, parts: Sequence[pa.Array | Tensor], column: str, start: int
    ) -> pa.Array | Tensor:
        """Flatten examples to a value for each class. A null list is null in every class."""
        classes, first = self.rows_an_example, parts[0]
        if len(parts) > 1:
            joined = pa.concat_arrays([as_arrow(part).cast(self._types[column]) for part in parts])
            return joined.take(np.arange(len(joined)).reshape(classes, -1).T.ravel())
        if isinstance(first, pa.NullArray):
            return pa.nulls(len(first) * classes, self._types[column])
        try:
            if isinstance(first, torch.Tensor):
                return as_tensor(first, (classes,)).reshape(-1)
            return flattened(getattr(first, "storage", first), classes)
        except ShapeError as fault:
            row, *_, length = fault.args
            complaint = (
                f"the list has {length:,} values, and there are {classes:,} classes. Give each "
                "class one: as a label, 0 or 1, and not the numbers of those that apply."
            )
            raise self._stored.bad_row(column, start + row, complaint) from None
