"""JSON Lines: one object a row. Values are taken as text, so that their types may vary."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep import limits
from calsweep.kernels.cpu.text import nested_beyond
from calsweep.read.formats.text import BadLineError, Text, line_at
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Location

_SAMPLED_LINES = 100
_NOT_FINITE = re.compile(rb'("(?:[^"\\\n]++|\\.)*+"?)|(NaN|-?Infinity)')


class JsonLines(Text):
    title = "JSON Lines"

    def __init__(self, place: Location, wanted: ColumnUses) -> None:
        super().__init__(place, wanted)
        self.names = []
        seen: dict[str, None] = {}
        lines: Iterable[bytes] = self._sample(_SAMPLED_LINES).split(b"\n")[:_SAMPLED_LINES]
        if wanted.keeps_the_rest:
            lines = (line for chunk in self._chunks() for line in chunk.split(b"\n"))
        with contextlib.suppress(BadLineError):  # faults are reported when the rows are read
            for line in lines:
                with contextlib.suppress(ValueError, RecursionError, TypeError):
                    seen |= dict.fromkeys({**json.loads(line.decode(errors="replace"))})
        self.names = wanted.names_for(list(seen), place)
        self._keys = dict(zip(self.names, seen, strict=True))
        # A key may be written only where it has a value, and so be absent from the first rows.
        self._unseen = [name for name in wanted.cells if name not in {*self.names, *seen}]
        self.names += self._unseen

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        yield from super().batches(columns)
        self.names = [name for name in self.names if name not in self._unseen]

    def _whole_records(self, text: bytes) -> int:
        return text.rfind(b"\n") + 1

    def _parse(self, text: bytes, columns: Sequence[str]) -> pa.Table:
        if (at := nested_beyond(np.frombuffer(text, np.uint8), limits.NESTING)) >= 0:
            complaint = f"it nests beyond the limit of {limits.NESTING} levels. Flatten it."
            raise BadLineError(line_at(text, at), complaint)
        schema = {self._keys.get(name, name): pl.String for name in columns}
        frame = _as_frame(text, schema)
        if frame is None:  # Python writes NaN and Infinity, which JSON lacks
            quoted = _NOT_FINITE.sub(lambda found: found[1] or b'"%s"' % found[2], text)
            frame = _as_frame(quoted, schema)
        if frame is None:
            raise _first_fault(text)
        frame.columns = list(columns)
        present = {column.name for column in frame if column.null_count() < len(column)}
        for name in present.intersection(self._unseen):
            with contextlib.suppress(ValueError):  # another thread has seen it too
                self._unseen.remove(name)
        return frame.to_arrow()


def _as_frame(text: bytes, schema: dict[str, type[pl.String]]) -> pl.DataFrame | None:
    try:
        return pl.read_ndjson(text, schema=schema) if text.strip() else pl.DataFrame(schema=schema)
    except pl.exceptions.PolarsError:
        return None


def _first_fault(text: bytes) -> BadLineError:
    way_out = "Each line must be one whole object, as pandas writes with lines=True."
    for number, line in enumerate(text.split(b"\n")):
        try:
            if line.strip() and not isinstance(json.loads(line), dict):
                return BadLineError(number, f"this is no JSON object. {way_out}")
        except ValueError as error:
            reason = getattr(error, "msg", "a number is too long")
            return BadLineError(number, f"this is not JSON ({reason}). {way_out}")
    return BadLineError(0, "from here on, a line has a number or an escape that JSON cannot hold.")
