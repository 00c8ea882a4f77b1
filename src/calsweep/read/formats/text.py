"""Files of text: cut into whole records, which threads parse as cells and then give types."""

import codecs
import collections
import contextlib
import itertools
import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from calsweep import limits, machine
from calsweep.errors import InputError, in_row
from calsweep.read.formats import cells
from calsweep.read.formats.format import Format, unpacked
from calsweep.read.formats.numbers import BadCellError, Spelling

CHUNK_BYTES = 4 << 20
_SAMPLE_BYTES = 1 << 16
_TOO_LONG = (
    f"a row is over the limit of {limits.LINE_BYTES >> 20} MB, or a quote is never closed. Check "
    "the file's format, or store it as Parquet."
)


class BadLineError(Exception):
    """Its arguments are the line within the text at hand, from 0, and the complaint."""


class _CuttingError(BadLineError):
    """One that was met ahead of the parsers, whose own faults come first."""


class Text(Format):
    _above = 0  # bytes of UTF-8 before the first record
    _spelling: Spelling | None = None
    _marks_unless_seen: frozenset[str] = frozenset()

    @abstractmethod
    def _whole_records(self, text: bytes) -> int:
        """How many of these bytes are whole records."""

    @abstractmethod
    def _parse(self, text: bytes, columns: Sequence[str]) -> pa.Table:
        """The cells of whole records in UTF-8, as text."""

    def _note_the_last_line(self) -> None:
        """It has no line break."""

    def _sample(self, lines: int) -> bytes:
        """The start of the file: this many lines at least, unless they are huge."""
        sample, breaks = bytearray(), 0
        for block in self._blocks(_SAMPLE_BYTES):
            sample += block
            breaks += max(block.count(b"\n"), block.count(b"\r"))
            if breaks >= (lines if len(sample) < _SAMPLE_BYTES << 4 else 2):
                return bytes(sample[: max(sample.rfind(b"\n"), sample.rfind(b"\r")) + 1])
            if len(sample) > limits.LINE_BYTES:
                raise InputError(f"{self.place}, line {breaks + 1}: {_TOO_LONG}")
        return bytes(sample)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        rows = chunks = 0
        try:
            for table in self._in_threads(columns):
                yield table
                rows, chunks = rows + len(table), chunks + 1
        except BadCellError as fault:
            column, row, complaint = fault.args
            raise in_row(self.place, column, rows + row, complaint) from None
        except BadLineError as fault:
            line, complaint = self._lines_before(chunks) + fault.args[0], fault.args[1]
            raise InputError(f"{self.place}, line {line + 1}: {complaint}") from None

    def joined(self, column: str, chunks: list[pa.Array]) -> list[pa.Array]:
        cell = self.wanted.use_of(column) or "other"
        if cell == "number":
            return chunks
        assert self._spelling
        found, doubts = cells.settle(chunks, cell, self._spelling)
        for doubt in doubts:
            self.warn(f"in the column {column!r}, {doubt}.")
        return found

    def _in_threads(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Tables in their order, and any fault in its place among them."""
        workers = machine.cores()
        pending: collections.deque[Future[pa.Table]] = collections.deque()
        with ThreadPoolExecutor(workers) as pool:
            try:
                for chunk in self._chunks():
                    if self._spelling is None:
                        self._spelling = self._spelling_of(chunk, columns)
                    pending.append(pool.submit(self._typed, chunk, columns))
                    if len(pending) > workers:
                        yield pending.popleft().result()
            except _CuttingError:
                yield from (future.result() for future in pending)
                raise
            yield from (future.result() for future in pending)

    def _spelling_of(self, text: bytes, columns: Sequence[str]) -> Spelling:
        """The file's first numbers tell what its ambiguous ones mean."""
        numeric = [n for n in columns if self.wanted.use_of(n) in ("prediction", "number")][:20]
        start = text[: self._whole_records(text[:_SAMPLE_BYTES]) or len(text)]
        words = self._parse(self._utf8(start), numeric).columns if numeric else []
        found = Spelling.of(words, self.wanted)
        return found if found.marks else found._replace(marks=self._marks_unless_seen)

    def _typed(self, text: bytes, columns: Sequence[str]) -> pa.Table:
        assert self._spelling
        table = self._parse(self._utf8(text), columns)
        typed = [
            cells.convert(words.combine_chunks(), name, self.wanted.use_of(name), self._spelling)
            for name, words in zip(table.column_names, table.columns, strict=True)
        ]
        return pa.table(typed, names=table.column_names)

    def _utf8(self, text: bytes) -> bytes:
        if (at := text.find(b"\0")) >= 0:
            raise BadLineError(line_at(text, at), "this is not text. Check the file's format.")
        try:
            text.isascii() or text.decode()
        except UnicodeDecodeError as error:
            with contextlib.suppress(UnicodeDecodeError):
                if text.decode(errors="ignore").isascii():
                    converted = text.decode("cp1252").encode()
                    self.warn("it is not UTF-8, and is read as Windows-1252.")
                    return converted
            complaint = "the text is neither UTF-8 nor Windows-1252 throughout. Save it as UTF-8."
            raise BadLineError(line_at(text, error.start), complaint) from None
        return text

    def _blocks(self, size: int) -> Iterator[bytes]:
        """With no byte-order mark, and UTF-16 and UTF-32 turned into UTF-8."""
        with unpacked(self.place) as stream:
            block = stream.read(max(size, 4))
            encoding = json.detect_encoding(block)
            decoder = codecs.getincrementaldecoder(encoding)()
            block = block.removeprefix(codecs.BOM_UTF8) or stream.read(size)
            while block:
                yield block if encoding.startswith("utf-8") else decoder.decode(block).encode()
                block = stream.read(size)
            decoder.decode(b"", final=True)

    def _chunks(self) -> Iterator[bytes]:
        rest, above = b"", self._above
        try:
            # Each chunk pays for every column.
            for block in self._blocks(CHUNK_BYTES * min(8, 1 + len(self.names) // 100)):
                rest, above = rest + block[above:], max(0, above - len(block))
                # A CRLF is not parted, so that lines can be counted.
                if end := self._whole_records(rest[:-1] if rest.endswith(b"\r") else rest):
                    yield rest[:end]
                    rest = rest[end:]
                if len(rest) > limits.LINE_BYTES:
                    raise BadLineError(0, _TOO_LONG)
            if rest.strip():
                if self._whole_records(rest + b"\n") <= len(rest):
                    raise BadLineError(0, "a quote is never closed. The file may be cut off.")
                if not rest.endswith(b"\r"):
                    self._note_the_last_line()
                yield rest + b"\n"
        except BadLineError as fault:
            raise _CuttingError(*fault.args) from None

    def _lines_before(self, chunks: int) -> int:
        """Counted only for a message, by reading the file again."""
        size = self._above + sum(map(len, itertools.islice(self._chunks(), chunks)))
        lines = returns = 0
        for block in self._blocks(CHUNK_BYTES):
            lines += block.count(b"\n", 0, size)
            returns += block.count(b"\r", 0, size)
            if (size := size - len(block)) <= 0:
                break
        return lines or returns


def line_at(text: bytes, at: int) -> int:
    return text.count(b"\n", 0, at) or text.count(b"\r", 0, at)
