"""JSON with one object a row: a line each, or all in one array or object."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core import limits
from calsweep.core.errors import InputError
from calsweep.core.lazy import cpu
from calsweep.io.read.cells import Path, value_at
from calsweep.io.read.formats.json_document import as_lines, is_whole_line, keyed_rows
from calsweep.io.read.formats.text import BLOCK_BYTES, Text, in_blocks
from calsweep.io.read.nested import LISTS
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location

_NOT_FINITE = re.compile(rb'("(?:[^"\\\n]++|\\.)*+"?)|(NaN|-?Infinity)')


class JsonLines(Text):
    """Reads JSON's values as text, so that their types may vary from row to row."""

    title = "JSON Lines"

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        super().__init__(location, uses)
        self._converted: bytes | None = None  # the rows of a single document, as lines
        self._convert_if_keyed()
        lines: Iterable[bytes] = self.first_lines()
        if uses.keeps_the_rest or uses.matches_fields:  # which a late row may be the first to have
            lines = (line for _, block in self.blocks(BLOCK_BYTES) for line in block.splitlines())
        paths: dict[Path, None] = {}
        self._holders: set[str] = set()  # text fields that themselves hold JSON
        for line in lines:
            # Faults are reported when the rows are read.
            with contextlib.suppress(ValueError, RecursionError, TypeError):
                paths |= dict.fromkeys(self._paths_in({**json.loads(line)}, ()))
        keys = [path[0] for path in paths if len(path) == 1]
        named = dataclasses.replace(uses, keeps_the_rest=False)
        names = uses.names_for(keys, location)
        self._paths: dict[str, Path] = {name: (key,) for name, key in zip(names, keys, strict=True)}
        for path in paths:
            name = ".".join(path)
            if (named.use_of(name) or name in self._holders) and name not in keys:
                self._paths[name] = path
        # A key may be written only where it has a value, and so be absent from the first rows.
        unseen = [name for name in uses.uses if name not in self._paths and name not in keys]
        within = tuple(f"{holder}." for holder in self._holders)
        unseen = [name for name in unseen if not name.startswith(within)]
        self.names, self.absent = [*self._paths, *unseen], set(unseen)

    def _convert_if_keyed(self) -> None:
        """Load the file whole if it may be one value, as it has one line or an unfinished one."""
        first, *others = [line for line in self.first_lines() if line.strip()] or [b""]
        may_be_one = first.lstrip().startswith((b"{", b"[")) and self._converted is None
        if may_be_one and not (others and is_whole_line(first)):
            rows = keyed_rows(b"".join(self.utf8()), self.uses, self.location.name)
            self._converted = as_lines(rows) if rows else self._converted

    def _is_used(self, name: str) -> bool:
        return bool(self.uses.use_of(name)) or name in self._holders

    def _paths_in(self, row: dict[str, Any], within: Path) -> Iterator[Path]:
        for key, value in row.items():
            path = (*within, key)
            yield path
            name = ".".join(path)
            if isinstance(value, dict | str) and self.uses.has_paths_into(name):
                if isinstance(value, dict):
                    yield from self._paths_in(value, path)
                elif value.lstrip().startswith(("{", "```")):
                    self._holders.add(name)

    def utf8(self) -> Iterator[bytes]:
        """Yield the text as JSON Lines. A top-level array is loaded whole, and converted."""
        if self._converted is None:
            blocks = super().utf8()
            first = next(blocks, b"")
            if not re.match(rb"\s*\[\s*[{\]]", first):
                yield from filter(None, itertools.chain([first], blocks))
                return
            try:
                rows = json.loads(b"".join([first, *blocks]))
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it is too deep or long")
                complaint = f"this is not JSON ({reason}). It may be cut off."
                raise self.in_line(getattr(error, "lineno", 1), b"", complaint) from None
            self._converted = as_lines(rows)
        yield from in_blocks(self._converted)

    def parse(self, line: int, block: bytes, columns: Sequence[str]) -> pa.Table:
        at = cpu.nested_beyond(np.frombuffer(block, np.uint8), limits.NESTING)
        if at >= 0:
            complaint = f"it nests beyond the limit of {limits.NESTING} levels. Flatten it."
            raise self.in_line(line, block[:at], complaint)
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        # A name with dots that the first rows lack may be a key or a path, so both are read.
        as_keys = {name: self._paths.get(name, (name,)) for name in columns}
        as_paths = {name: self._paths.get(name, tuple(name.split("."))) for name in columns}
        frame: dict[str, pl.Series] = {}
        for depth in sorted({1, *map(len, as_paths.values())}):
            candidates = as_paths if depth > 1 else as_keys
            paths = {name: path for name, path in candidates.items() if len(path) == depth}
            for name, cells in self._cells(line, block, paths).items():
                frame[name] = frame[name].fill_null(cells) if name in frame else cells
        for name in columns:
            if self.uses.use_of(name) in LISTS:
                frame[name] = _exactly(block, as_keys[name])
                if as_paths[name] != as_keys[name]:
                    frame[name] = frame[name].fill_null(_exactly(block, as_paths[name]))
        self.absent -= {name for name, cells in frame.items() if cells.count()}
        return pl.DataFrame({name: frame[name] for name in columns}).to_arrow()

    def _cells(self, line: int, block: bytes, paths: dict[str, Path]) -> dict[str, pl.Series]:
        """Read paths of equal depth, as polars cannot read an object both whole and by field."""
        if not paths:
            return {}
        schema = _schema(paths.values())
        frame = _as_frame(block, schema)
        if frame is None:  # Python writes NaN and Infinity, which JSON lacks
            quoted = _NOT_FINITE.sub(lambda match: match[1] or b'"%s"' % match[2], block)
            frame = _as_frame(quoted, schema)
        if frame is None:
            raise self._first_fault(line, block)
        cells = {name: frame[path[0]] for name, path in paths.items()}
        for name, path in paths.items():
            for key in path[1:]:
                cells[name] = cells[name].struct.unnest()[key]
        return cells

    def _first_fault(self, first_line: int, block: bytes) -> InputError:
        way_out = "Each line must be one whole object, as pandas writes with lines=True."
        for line, text in enumerate(block.split(b"\n"), first_line):
            try:
                if text.strip() and not isinstance(json.loads(text), dict):
                    return self.in_line(line, b"", f"this is no JSON object. {way_out}")
            except ValueError as error:
                reason = getattr(error, "msg", "a number is too long")
                return self.in_line(line, b"", f"this is not JSON ({reason}). {way_out}")
        complaint = (
            "from here on, a line has a number or an escape that JSON cannot hold, or no object "
            "where a name with a dot needs one. No path leads through a list: for an API's "
            "responses, use `calsweep import openai`."
        )
        return self.in_line(first_line, b"", complaint)


def _exactly(block: bytes, path: Path) -> pl.Series:
    """Read a field with `json`, as polars drops the escapes inside a nested value."""
    cells = []
    for line in filter(bytes.strip, block.split(b"\n")):
        value = value_at(json.loads(line), *path)
        cells.append(value if value is None or isinstance(value, str) else json.dumps(value))
    return pl.Series(cells, dtype=pl.String)


def _as_frame(text: bytes, schema: dict[str, Any]) -> pl.DataFrame | None:
    if text.isspace():
        return pl.DataFrame(schema=schema)
    try:
        return pl.read_ndjson(text, schema=schema)
    except pl.exceptions.PolarsError:
        return None


def _schema(paths: Iterable[Path]) -> dict[str, Any]:
    within: dict[str, list[Path]] = {}
    for key, *rest in paths:
        inner = within.setdefault(key, [])
        if rest:
            inner.append(tuple(rest))
    return {key: pl.Struct(_schema(rest)) if rest else pl.String for key, rest in within.items()}
