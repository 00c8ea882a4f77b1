"""A source is a list of partitions, and a partition gives its rows in batches of columns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import pyarrow as pa

from calsweep.core.errors import InputError, UnparsedColumnError, in_row, listing, suggestion
from calsweep.core.fold import Part
from calsweep.core.lazy import Tensor, torch
from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.settings import Config
from calsweep.io.read import types
from calsweep.io.read.columns import decoded
from calsweep.io.read.listing import Listing

SKETCH_COLUMN = "sketch"  # in files
SET_MEMBERS = "If those are an ensemble's members, set data.members=true"
BATCH_BYTES = 16 << 20
BATCH_ROWS = 1 << 17  # at most, as a rule: a narrow row's keys and scores outweigh its prediction
_FEWEST_ROWS_OF_COLUMNS = 2048  # with a column a class, each batch pays for every column


def pooled_bytes(size: int) -> Tensor:
    """Allocate from Arrow's pool, which reuses memory. Fresh pages from malloc are slow."""
    return torch.frombuffer(pa.allocate_buffer(size), dtype=torch.uint8)


class Buffers(NamedTuple):
    """The size and the allocator of the buffers that predictions are read into."""

    size: int = BATCH_BYTES  # roughly
    allocate: Callable[[int], Tensor] = pooled_bytes
    rows: int = BATCH_ROWS  # at most


class RawBatch(NamedTuple):
    """Consecutive rows, as they are stored."""

    start: int  # the first one's number in the source
    rows: int
    keys: dict[str, pa.Array]  # in the types that `Source.type_of` gives; text may be coded
    predictions: list[pa.Array | Tensor]  # empty unless they were asked for
    decoder: str | None = None  # of the predictions, if they come from a file
    information: Tensor | None = None  # the mutual information, if they are means of members

    @property
    def numbers(self) -> range:
        return range(self.start, self.start + self.rows)


class Partition(NamedTuple):
    """Consecutive rows that can be read apart from the others."""

    start: int
    stop: int
    size: int  # decoded bytes of its predictions, roughly
    # Takes the key columns' names, and whether to read the predictions too. Where batches end does
    # not depend on the key columns, and one without predictions ends where one with them does.
    read: Callable[[Sequence[str], bool], Iterator[RawBatch]]


Form = Literal["sketches", "scores"]


class Reduction(NamedTuple):
    """Marks a column that holds sketches or scores instead of logits."""

    form: Form
    column: str
    classes: int
    label: str  # the column of the labels that it was made with


class Source(ABC):
    name: str
    rows: int
    names: list[str]  # of the columns
    warnings: list[str]
    ranks: Ranks = ALONE  # the processes that read it together
    size = 0  # stored bytes
    fingerprint: str | None = None  # changes when the data does
    contents: Sequence[object] = ()  # a mark for each of its files, which a copy shares
    is_mapped = False  # whether reading its predictions again costs no more than a copy
    is_untyped = False  # whether it is text, so that its columns' types were inferred
    listing: Listing | None = None  # if it is joined to a file of labels
    resident: torch.device | None = None  # where its tensors are, if it is made of tensors
    reduction: Reduction | None = None
    levels: tuple[float, ...] = ()  # of its quantiles, if it had them in a column
    has_sequences = False  # whether it is made of tensors of tokens or pixels
    members = 0  # of which each prediction is the mean
    # Under data.multilabel: the number of classes, the stored columns of their scores, and the
    # role and column of the one score that a row then has.
    rows_an_example = 1
    scores: Sequence[str] = ()
    prediction: tuple[str, str] | None = None
    # Whether the job has rows that it cannot read: earlier ones, which `rows` counts, or later.
    is_part = False
    is_scanned = False  # whether its plan rests on whole columns, so that no part can be summed
    generated: Sequence[str] = ()  # the columns that are made up, such as the sequences' numbers

    @abstractmethod
    def type_of(self, column: str) -> pa.DataType:
        """Return the column's type as `types.plain` gives it."""

    @abstractmethod
    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        """Return the type of the tensors that these prediction columns give."""

    @abstractmethod
    def partitions(
        self, predictions: Sequence[str], buffers: Buffers, apart: str | None = None
    ) -> list[Partition]:
        """Split this rank's rows, in order, into partitions that read these prediction columns.

        If it is cheap, rows with different values of the column `apart` are put in different ones.
        """

    def absent_partitions(self) -> list[Partition]:
        """Give this rank's part of the rows of `Listing.absent`, which have only key columns."""
        return []

    def is_absent(self, row: int) -> bool:
        return self.listing is not None and row >= self.rows

    def whole(self, columns: Sequence[str]) -> Source:
        """Give a source in which this rank alone can read these columns, even if none is used."""
        return self

    def type_if_any(self, column: str | None) -> pa.DataType | None:
        """Give an unused column's type. None if it is missing, unparsed or of several types."""
        try:
            return self.type_of(column) if column in self.names else None
        except (InputError, UnparsedColumnError):
            return None

    def frequency_of(self, column: str) -> str | None:
        """Return the frequency of a column of pandas periods, and otherwise None."""
        return None

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise if a file has changed. The last pass may have stopped before its own check."""

    def bounds(self, column: str, rows: range) -> pa.Array | None:
        """Give a least and a greatest value for rows of a partition, if that takes no decoding.

        Both occur in or beside those rows, and none of them is null.
        """
        return None

    def on_card(self, column: str, rows: range) -> Tensor | None:
        """Return some rows of a partition's key column, if it is a tensor on a GPU."""
        return None

    def scan(self, columns: Sequence[str]) -> list[Iterator[RawBatch]]:
        """Read whole key columns of this rank's rows, to settle how any one row is read."""
        self.is_scanned = True
        return [partition.read(columns, False) for partition in self.partitions([], Buffers())]

    def fold_columns(
        self, step: str, columns: Sequence[str], summarise: Callable[[RawBatch], Part]
    ) -> Part:
        """Add up `summarise` over the batches that `scan` gives on all ranks."""
        batches = self.scan(columns)
        return self.ranks.fold(
            step, batches, summarise, min(torch.get_num_threads(), len(batches)) or 1
        )

    def whole_columns(self, columns: Sequence[str]) -> dict[str, pa.Array]:
        """Read all ranks' rows of some columns into memory. All ranks must call it."""
        names = list(dict.fromkeys(columns))
        batches = self.fold_columns("whole columns", names, lambda one: {one.start: one.keys})
        parts = [batches[start] for start in sorted(batches)]
        return {name: pa.concat_arrays([decoded(part[name]) for part in parts]) for name in names}

    @abstractmethod
    def locate(self, row: int) -> tuple[str, int]:
        """Find the file that holds a row, and the row's number there."""

    def bad_row(self, column: str, row: int, complaint: str) -> InputError:
        file, number = self.locate(int(row))
        error = in_row(file, column, number, complaint)
        error.row = int(row)
        return error

    def require(self, column: str, key: str) -> pa.DataType:
        """Return the type of the column that the setting `key` names, or raise if it is missing."""
        if column not in self.names:
            complaint = f"there is no column {column!r}.{suggestion(column, self.names)}"
            way_out = f"The columns are {listing(self.names)}. Set {key} to one of them."
            if key in ("data.label", "data.correct") and not self.listing:
                way_out += " If it is in another file, set data.labels_path."
            raise InputError(f"{self.name}: {complaint} {way_out}")
        return self.type_of(column)

    def require_plain(self, column: str, key: str) -> None:
        """Refuse a key column that is missing or nested."""
        kind = self.require(column, key)
        if kind.num_fields or isinstance(kind, pa.BaseExtensionType):
            raise self.wrong_type(column, key, "a single value")

    def wrong_type(self, column: str, key: str, demand: str) -> InputError:
        way_out = "Convert it, or name another column"
        kind = self.type_of(column)
        if types.depth(kind) == 2 and key in ("data.logits", "data.probs"):
            way_out = SET_MEMBERS
        if pa.types.is_struct(kind) and kind.num_fields:
            way_out = f"Name a field, as in {key}={column}.{kind[0].name}"
            if "list" in demand:
                way_out += f", or one for each class, as in '{key}={column}.*'"
        complaint = f"column {column!r} is {kind}, but {key} needs {demand} in each row"
        return InputError(f"{self.name}: {complaint}. {way_out}.")

    def optional(self, config: Config, key: str) -> str | None:
        """Find the column that data.<key> names. Its default, the key's name, may be absent."""
        if f"data.{key}" not in config.origins.changed:
            return key if key in self.names else None
        column = getattr(config.data, key)
        if column is not None:
            self.require(column, f"data.{key}")
        return None if column is None else str(column)


def key_step(step: int) -> int:
    """Give the rows of a batch of keys alone, from the `step` of batches with predictions."""
    return max(1, BATCH_ROWS // step) * step


def rows_per_batch(columns: int, row_bytes: float, buffers: Buffers) -> int:
    """Choose the batch size for this many prediction columns, which may be 0."""
    if not columns:
        return BATCH_ROWS
    fewest = _FEWEST_ROWS_OF_COLUMNS if columns > 1 else 1
    return max(fewest, min(buffers.rows, int(buffers.size / max(row_bytes, 32))))
