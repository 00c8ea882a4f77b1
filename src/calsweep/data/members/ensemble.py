"""What all layouts of members share: a source that averages them as it is read."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import pyarrow as pa

from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Config
from calsweep.data.kinds import choose_columns
from calsweep.data.members.mean import kind_of_a_member, mean_of
from calsweep.data.misreading import warning_of
from calsweep.io.read import types
from calsweep.io.read.source import BATCH_BYTES, Buffers, Partition, RawBatch, Source
from calsweep.kernels.rows import working_dtype

_FIRST_ROWS = 64
_LARGER_IF_FUSED = 4  # as later stages pay for each batch. Other means take copies of the members


class Ensemble(Source):
    """Its columns of predictions keep their names, and look like those of one member."""

    def __init__(self, stored: Source, config: Config) -> None:
        self._role, self._columns = choose_columns(stored, config) or ("", [])
        if self._role not in ("logits", "probs") or stored.reduction:
            raise InputError(
                f"{stored.name}: data.members needs each member's logits or probabilities. Name "
                "them with data.logits or data.probs."
            )
        self._stored, self._config = stored, config
        for column in self._columns:
            kind = stored.require(column, f"data.{self._role}")
            if not types.is_number(types.innermost(kind)):
                raise stored.wrong_type(column, f"data.{self._role}", "numbers")
        self.name, self.rows, self.ranks = stored.name, stored.rows, stored.ranks
        self.names, self.warnings = stored.names, [*stored.warnings]
        self.size, self.fingerprint, self.contents = (
            stored.size,
            stored.fingerprint,
            stored.contents,
        )
        self.resident, self.generated = stored.resident, stored.generated
        self.has_sequences = stored.has_sequences
        self.is_part, self.is_untyped = stored.is_part, stored.is_untyped
        self._shape: tuple[int, ...] = ()  # of one member's prediction: [K], or [] if binary

    def _settle(self, members: int, first: Tensor | None) -> None:
        """Take the number of members, and judge the first predictions of single ones."""
        self.members, config = members, self._config
        self._kind = kind_of_a_member(
            self, self._role, self._columns, config.data, bool(self._shape)
        )
        if members == 1:
            self.warnings.append(f"{self.name} has one member, so mutual_information is null.")
        if first is None or self.is_part:
            return
        values = (first if self._kind.is_vector else first.flatten()).cpu()
        is_trusted = config.origins.has_typed_role(self._role)
        self.warnings += filter(None, [warning_of(self._kind, values, "", is_trusted)])

    def _first_batches(self) -> Iterator[RawBatch]:
        """Read this rank's stored predictions, a few rows at a time."""
        partitions = self._stored.partitions(self._columns, Buffers(rows=_FIRST_ROWS))
        return (batch for partition in partitions for batch in partition.read([], True))

    def type_of(self, column: str) -> pa.DataType:
        if column not in self._columns:
            return self._stored.type_of(column)
        item = pa.float64() if self.dtype_of(self._columns) == torch.float64 else pa.float32()
        return pa.list_(item, self._shape[0]) if self._shape and len(self._columns) == 1 else item

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        return working_dtype(self._stored.dtype_of(columns))

    def frequency_of(self, column: str) -> str | None:
        return self._stored.frequency_of(column)

    def require_unchanged(self) -> None:
        self._stored.require_unchanged()

    def whole(self, columns: Sequence[str]) -> Source:
        stored = self._stored.whole(columns)
        return self if stored is self._stored else type(self)(stored, self._config)

    def partitions(
        self, predictions: Sequence[str], buffers: Buffers, apart: str | None = None
    ) -> list[Partition]:
        row_bytes = math.prod(self._shape) * self.dtype_of(self._columns).itemsize
        is_fused = self._kind.stores_logits and (self.resident or torch.device("cpu")).type == "cpu"
        batch_bytes = BATCH_BYTES * (_LARGER_IF_FUSED if is_fused else 1)
        step = max(1, min(buffers.rows, batch_bytes // (self.members * row_bytes)))
        partitions = []
        for part in self._of_members(self._columns if predictions else [], step, apart):
            size = (part.stop - part.start) * row_bytes if predictions else 0
            partitions.append(part._replace(size=size, read=functools.partial(self._read, part)))
        return partitions

    @abstractmethod
    def _of_members(
        self, predictions: Sequence[str], step: int, apart: str | None
    ) -> list[Partition]:
        """Give partitions in batches of `step` rows, with one prediction: a tensor [n, M, ...]."""

    def _read(self, part: Partition, keys: Sequence[str], with_scores: bool) -> Iterator[RawBatch]:
        for batch in part.read(keys, with_scores):
            if batch.predictions:
                mean, information = mean_of(batch.predictions[0], self._kind)
                columns = list(mean.T) if self._columns[1:] else [mean]
                batch = batch._replace(predictions=columns, information=information)
            yield batch
