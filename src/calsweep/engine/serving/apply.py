"""`calsweep apply`: stream new predictions through a stored calibrator, into Parquet."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from calsweep.config import record
from calsweep.config.compose import compose
from calsweep.core.arrays import Codes
from calsweep.core.errors import InputError, counted, listing
from calsweep.core.settings import ROLES, Config
from calsweep.data.kinds import choose_columns, choose_kind
from calsweep.data.kinds.class_columns import follow_the_file
from calsweep.data.kinds.labels import as_numbers
from calsweep.data.kinds.logprobs import TopLogprobs
from calsweep.data.kinds.multilabel import CLASS, ByClass
from calsweep.engine.serving.module import Served, as_tensors, serve
from calsweep.engine.serving.sets import SetColumns
from calsweep.engine.serving.stored_fit import StoredFit, find_fit
from calsweep.io import storage
from calsweep.io.read import paths
from calsweep.io.read.carried import carried_settings
from calsweep.io.read.columns import Groups
from calsweep.io.read.files import FileSource
from calsweep.io.read.tensors import Block, to_blocks
from calsweep.io.results.folder import Folder
from calsweep.io.storage.location import Location
from calsweep.io.storage.stored_settings import with_settings
from calsweep.io.storage.table_file import GROUP_BYTES, Output, write_tables

Keys = dict[str, pa.Array]  # the columns of data.by


class Applied(NamedTuple):
    fit: StoredFit
    target: Location
    rows: int
    warnings: list[str]
    columns: list[str]  # the new ones


def apply(
    results: str,
    path: str,
    out: Output,
    calibrator: str | None,
    source: str | None,
    overrides: Sequence[str],
) -> Applied:
    fit = find_fit(Folder(storage.locate(results)), calibrator, source)
    config = _config(fit, overrides)
    predictions = FileSource(
        paths.find_one("PATH", path, paths.Match(path, {})), config, all_columns=True
    )
    rewriter = _Rewriter(predictions, fit, config)
    target = out.parquet_file([*rewriter.source.files, storage.locate(fit.source).resolved])
    carried = carried_settings([path], ROLES)
    if carried and rewriter.tokens:
        carried["data.prediction"] = rewriter.added[-1]
    tables = (with_settings(table, carried) for table in rewriter.tables())
    write_tables(target, out.command, tables, use_dictionary=rewriter.kept)
    return Applied(fit, target, rewriter.source.rows, rewriter.warnings(), rewriter.added)


def _config(fit: StoredFit, overrides: Sequence[str]) -> Config:
    """The fit's `data` settings, with the overrides applied."""
    ((config, _),) = compose(overrides)
    if others := sorted(key for key in config.given if not key.startswith("data.")):
        raise InputError(f"apply takes only settings under `data`, not {listing(others)}.")
    chosen = config.given | (ROLES if config.given & ROLES else set())
    stored = {
        key: value
        for key, value in record.settings_in(fit.config)["data"].items()
        if f"data.{key}" not in chosen
    }
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **stored))


def _in_the_fits_order(source: FileSource, fit: StoredFit, config: Config) -> Config:
    """Name the columns one by one, where a pattern would take them in this file's order."""
    role, columns = choose_columns(source, config) or ("", [])
    if config.data.classes or not follow_the_file(getattr(config.data, role, None) or [], columns):
        return config
    if fit.columns is None:
        raise InputError(
            f"{source.name}: the fit does not say in what order its classes were. List the columns "
            f"in that order, as in 'data.{role}=[{','.join(columns[:12])}]'."
        )
    if set(fit.columns) != set(columns):
        return config
    listed: dict[str, Any] = {role: fit.columns}
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **listed))


class _Rewriter:
    def __init__(self, source: FileSource, fit: StoredFit, config: Config) -> None:
        config = _in_the_fits_order(source, fit, config)
        self.source, self._fit, self._data = source, fit, config.data
        self._invalid = self._widest = 0
        flags = (source.optional(config, name) for name in ("abstained", "unanswered"))
        self._flags = [name for name in flags if name and name in source.stored_names]
        self._blank = np.empty(0, np.intp)  # the rows of the present table that need no prediction
        self._by_class = ByClass(source, config) if config.data.multilabel else None
        self._scored = self._by_class or source
        kind = self._kind = choose_kind(self._scored, config)
        self._columns = self._by_class.scores if self._by_class else kind.columns
        self._sets = SetColumns(fit)
        if source.reduction and kind.columns == [source.reduction.column]:
            raise InputError(
                f"{source.name}: it has sketches, and apply needs every class. Write it with "
                "sketch=False, or use calsweep.calibrator where the logits are made."
            )
        fit.check(kind, source.name)
        self._fits = [as_tensors(parameters, kind) for parameters in fit.models.values()]
        self.kept = [name for name in source.stored_names if name not in self._columns]
        self.added = []
        first = "confidence" if not kind.has_classes else "probs"
        self.tokens = kind if isinstance(kind, TopLogprobs) else None
        more = ["top_class", "top_confidence"] * kind.is_vector + ["top_token"] * bool(self.tokens)
        for name in first, *more, *self._sets.names:
            while name in self.kept:
                name = f"calibrated_{name}"
            self.added.append(name)
        self._by = (
            config.data.by
            if len(fit.models) > 1 or set(config.data.by) <= set(self._scored.names)
            else []
        )
        if len(fit.models) > 1 and len(self._by) != len(next(iter(fit.models))):
            raise InputError(
                f"data.by={self._by} cannot tell the {len(fit.models)} fitted models apart. Name "
                "one column for each that the fit had."
            )
        if missing := [name for name in self._by if name not in self._scored.names]:
            raise InputError(
                f"{source.name}: there is no column {listing(missing)} to tell which of the "
                f"{len(fit.models)} models' calibrators a row needs. Add it, or name it with "
                "data.by."
            )

    def warnings(self) -> list[str]:
        notes = list(self.source.warnings)
        if self._invalid:
            notes.append(f"Left null: {counted(self._invalid, 'invalid prediction')}.")
        if 0 < self._widest < (self._fit.classes or 0):
            notes.append(
                f"Rows have {self._widest:,} classes at most, and the calibrator was fitted on "
                f"{self._fit.classes:,}."
            )
        return notes

    def tables(self) -> Iterator[pa.Table]:
        start, rewrite = 0, self._each_class if self._by_class else self._each_row
        by = [name for name in self._by if not (self._by_class and name == CLASS)]
        read = [*self._columns, *(name for name in by if name not in self.kept)]
        for table in self.source.tables(self.kept, read, GROUP_BYTES):
            predictions = [table[name].combine_chunks() for name in self._columns]
            keys = {name: table[name].combine_chunks() for name in by}
            flags = [as_numbers(table[name].combine_chunks()) == 1 for name in self._flags]
            self._blank = start + np.flatnonzero(np.any(flags, axis=0))
            columns = [*(table[name] for name in self.kept), *rewrite(predictions, keys, start)]
            yield pa.table(columns, names=self.kept + self.added)
            start += len(table)

    def _each_row(self, predictions: list[pa.Array], keys: Keys, start: int) -> list[pa.Array]:
        groups = self._models(keys, start, len(predictions[0]))
        parts = [
            self._rewrite(block, groups[block.start - start :][: len(block.values)])
            for block in to_blocks(start, self._kind.as_numbers(predictions))
        ]
        tokens = [self.tokens.top_tokens(predictions[0])] if self.tokens else []
        return [*map(pa.chunked_array, zip(*parts, strict=True)), *tokens]

    def _each_class(self, predictions: list[pa.Array], keys: Keys, start: int) -> list[pa.Array]:
        by_class = self._by_class
        assert by_class
        classes, examples = by_class.rows_an_example, slice(0, len(predictions[0]))
        flat = by_class.flat(predictions, self._columns[0], start)
        keys = {name: by_class.spread(name, keys, examples) for name in self._by}
        (block,) = to_blocks(start * classes, [flat])
        (chances,) = self._rewrite(block, self._models(keys, block.start, len(flat)))
        return [pa.FixedSizeListArray.from_arrays(chances, classes).cast(pa.list_(chances.type))]

    def _models(self, keys: Keys, start: int, rows: int) -> Codes:
        if not self._by:
            return np.zeros(rows, np.int32)
        models = Groups([keys[name] for name in self._by])
        codes = models.positions_in(self._fit.models).take(models.codes)
        if codes.min() < 0:
            row = int(codes.argmin())
            complaint = (
                f"no calibrator was fitted for the rows{models.describe(models.codes[row])}."
            )
            raise self._scored.bad_row(
                self._by[0], start + row, f"{complaint} Leave them out, or fit one."
            )
        return codes

    def _rewrite(self, block: Block, groups: Codes) -> list[pa.Array]:
        values = block.values
        lengths = None if block.lengths is None else torch.from_numpy(block.lengths)
        if values.ndim == 2 and values.shape[1] == 1:
            lengths = torch.ones(len(values), dtype=torch.int32) if lengths is None else lengths
            values = torch.nn.functional.pad(values, (0, 1), value=-math.inf)
        if self._kind.is_vector:
            self._widest = max(self._widest, values.shape[1])
            self._fit.check_classes(values.shape[1], False, self.source.name)
        served = serve(self._fit.calibrator, self._fits, groups, self._kind, values, lengths)
        bad = np.flatnonzero(served.invalid.numpy())
        bad = bad[~np.isin((block.start + bad) // self._scored.rows_an_example, self._blank)]
        if len(bad) and self._data.invalid == "error":
            row = int(bad[0])
            stored = values[row] if lengths is None else values[row, : lengths[row]]
            complaint = (
                self._kind.explain(stored) if stored.numel() else "the prediction is null or empty."
            )
            raise self._scored.bad_row(self._columns[0], block.start + row, complaint)
        self._invalid += len(bad)
        return [*self._as_arrays(served, lengths), *self._sets.of(served, block, groups)]

    def _as_arrays(self, served: Served, lengths: Tensor | None) -> list[pa.Array]:
        flat, chosen, confidence, invalid = (column.numpy() for column in served)
        if not self._kind.is_vector:
            return [pa.array(flat, mask=invalid)]
        rows, classes = flat.shape
        counts = np.where(invalid, 0, classes if lengths is None else lengths.numpy())
        flat = (
            flat.ravel()
            if counts.sum() == rows * classes
            else flat[np.arange(classes) < counts[:, None]]
        )
        offsets = np.append(0, counts.cumsum()).astype(np.int32)
        return [
            pa.ListArray.from_arrays(offsets, flat, mask=pa.array(invalid)),
            *(pa.array(column, mask=invalid) for column in (chosen, confidence)),
        ]
