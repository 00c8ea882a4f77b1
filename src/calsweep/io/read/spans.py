"""The batches of one span of a shard: its keys through Arrow, and its float lists page by page."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from calsweep.io.read import types
from calsweep.io.read.formats import reading
from calsweep.io.read.pages import UnsupportedError
from calsweep.io.read.shards import ParquetShard, Shard, Span
from calsweep.io.read.source import Buffers, RawBatch, Source, key_step


@dataclass(frozen=True)
class SpanReader:
    source: Source
    shard: Shard
    span: Span
    first: int  # the source's number for the shard's first row
    predictions: Sequence[str]
    step: int  # the rows of a batch with predictions
    buffers: Buffers
    threads: int  # that share the pages of a batch

    def read(self, keys: Sequence[str], with_predictions: bool) -> Iterator[RawBatch]:
        """Yield the span's batches. pyarrow takes over where the page reader cannot go on."""
        shard, span, decoder = self.shard, self.span, "pyarrow"
        kinds = [self.source.type_of(name) for name in self.predictions]
        if not with_predictions:
            are_replies = kinds == [pa.string()]  # which are read among the keys too
            yield from self._through_arrow(
                span, keys, [], self.step if are_replies else key_step(self.step)
            )
            return
        is_list = len(kinds) == 1 and types.is_vector(kinds[0])
        is_stored_list = is_list and self.predictions[0] not in shard.extracted
        if is_stored_list and isinstance(shard, ParquetShard):
            try:
                for batch in self._by_pages(shard, keys):
                    yield batch
                    done = batch.rows
                    span = span._replace(rows=span.rows[done:], skipped=span.skipped + done)
                return
            except UnsupportedError as error:
                decoder = f"pyarrow ({error})"
        for batch in self._through_arrow(span, keys, self.predictions, self.step):
            yield batch._replace(decoder=decoder)

    def _by_pages(self, shard: ParquetShard, keys: Sequence[str]) -> Iterator[RawBatch]:
        with contextlib.ExitStack() as stack:
            with shard.reading():
                how = self.predictions[0], self.buffers, self.threads
                pages = stack.enter_context(shard.pages(self.span, *how))
                for start in range(0, self.span.skipped, self.step):
                    pages.skip(min(self.step, self.span.skipped - start))
                    self.source.ranks.advance()
            for batch in self._through_arrow(self.span, keys, [], self.step):
                with shard.reading():
                    values = pages.read(batch.rows)
                yield batch._replace(predictions=[values], decoder="pages")

    def _through_arrow(
        self, span: Span, keys: Sequence[str], predictions: Sequence[str], step: int
    ) -> Iterator[RawBatch]:
        source, shard, start = self.source, self.shard, span.rows.start
        names = [*keys, *predictions]
        stored = shard.stored_for(names)
        batches = self._own_rows(span, stored, step) if stored else _blank(span.rows, step)
        for batch in _even(batches, step):
            source.ranks.advance()
            with reading(shard.path, "part of one source"):
                columns = {name: shard.column(batch, name, start) for name in names}
                typed = {name: types.cast(columns[name], source.type_of(name)) for name in keys}
            yield RawBatch(self.first + start, len(batch), typed, [columns[n] for n in predictions])
            start += len(batch)

    def _own_rows(self, span: Span, columns: Sequence[str], step: int) -> Iterator[pa.RecordBatch]:
        """Batches trimmed to the span, whose first and last row groups may hold other rows."""
        at, rows, groups = -span.skipped, len(span.rows), self.shard.groups
        is_cut = span.skipped + rows < sum(groups[index][0] for index in span.row_groups)
        for batch in self.shard.batches(span, columns, step):
            ours = batch[max(0, -at) : rows - at]
            if len(ours):
                yield ours
            else:
                self.source.ranks.advance()
            at += len(batch)
            if at >= rows and is_cut:
                return


def _even(batches: Iterator[pa.RecordBatch], step: int) -> Iterator[pa.RecordBatch]:
    """Recut batches to `step` rows, as where a reader ends one depends on the columns it reads."""
    pending: list[pa.RecordBatch] = []
    for batch in batches:
        room = step - sum(map(len, pending))
        if len(batch) < room:
            pending.append(batch)
            continue
        yield from _joined([*pending, batch[:room]])
        pending = [batch[room:]] if len(batch) > room else []
    yield from _joined(pending)


def _joined(parts: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    return pa.Table.from_batches(parts).combine_chunks().to_batches() if len(parts) > 1 else parts


def _blank(rows: range, step: int) -> Iterator[pa.RecordBatch]:
    """Batches that have only a length, for a pass that needs no stored column."""
    return (pa.record_batch({"": pa.nulls(min(step, rows.stop - at))}) for at in rows[::step])
