"""`calsweep apply`: stream new predictions through a stored calibrator, into Parquet.

It is fed and folded like any pass of a job, on the same device and threads. New rows have no
labels, so there is no census, and what a batch leaves is its rows in the file.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from calsweep.config import record
from calsweep.config.compose import compose
from calsweep.config.keys import ROLES
from calsweep.core.arrays import Codes, Indices, fetch, send
from calsweep.core.errors import InputError, counted, listing
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.feed import Feed
from calsweep.data.kinds import choose_columns, choose_kind
from calsweep.data.kinds.class_columns import follow_the_file
from calsweep.data.kinds.labels import as_numbers
from calsweep.data.kinds.multilabel import CLASS, ByClass
from calsweep.engine.serving.module import Served, as_tensors, serve
from calsweep.engine.serving.sets import SetColumns
from calsweep.engine.serving.stored_fit import StoredFit, find_fit
from calsweep.io import storage
from calsweep.io.read import paths
from calsweep.io.read.carried import carried_settings
from calsweep.io.read.columns import Groups
from calsweep.io.read.files import FileSource
from calsweep.io.read.source import BATCH_BYTES
from calsweep.io.read.tensors import Block
from calsweep.io.results.folder import Folder
from calsweep.io.storage.location import Location
from calsweep.io.storage.stored_settings import with_settings
from calsweep.io.storage.table_file import Output, table_writer


class Applied(NamedTuple):
    fit: StoredFit
    target: Location
    rows: int
    warnings: list[str]
    columns: list[str]  # the new ones


class _Rewritten:
    """The latest rewritten rows, and counts of all so far. Adding the next ones writes these."""

    def __init__(
        self, write: Callable[[pa.Table], None], table: pa.Table, invalid: int, widest: int
    ) -> None:
        self._write, self.table, self.invalid, self.widest = write, table, invalid, widest

    def __iadd__(self, later: Self) -> Self:
        self._write(self.table)
        self.table = later.table
        self.invalid += later.invalid
        self.widest = max(self.widest, later.widest)
        return self


@devices.explaining_lack_of_memory()
@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def apply(
    results: str,
    path: str,
    out: Output,
    calibrator: str | None,
    source: str | None,
    overrides: Sequence[str],
) -> Applied:
    """Rewrite the predictions at `path` under a fit from the folder `results`."""
    fit = find_fit(Folder(storage.locate(results)), calibrator, source)
    config = _config(fit, overrides)
    found = paths.find_one("PATH", path, paths.Match(path, {}))
    rewriter = _Rewriter(FileSource(found, config, all_columns=True), fit, config)
    target = out.parquet_file([*rewriter.source.files, storage.locate(fit.source).resolved])
    carried = carried_settings([path], ROLES)
    if carried and rewriter.kind.answer_name:
        carried["data.prediction"] = rewriter.added[-1]
    with table_writer(target, out.command, use_dictionary=rewriter.kept) as write:

        def rewrite(batch: tuple[int, pa.Table]) -> _Rewritten:
            table, invalid, widest = rewriter.rewrite(*batch)
            return _Rewritten(write, with_settings(table, carried), invalid, widest)

        total = rewriter.feed.fold("apply", [rewriter.batches()], rewrite, torch.get_num_threads())
        write(total.table)
    warnings = rewriter.warnings(total.invalid, total.widest)
    return Applied(fit, target, rewriter.source.rows, warnings, rewriter.added)


def _config(fit: StoredFit, overrides: Sequence[str]) -> Config:
    """Compose the fit's `data` settings, with the overrides applied."""
    ((config, _),) = compose(overrides)
    given = config.origins.given
    if others := sorted(key for key in given - {"device"} if not key.startswith("data.")):
        raise InputError(
            f"apply takes only settings under `data`, and `device`, not {listing(others)}."
        )
    chosen = given | ROLES if given & ROLES else given
    of_fit = record.settings_in(fit.config)["data"]
    stored = {key: value for key, value in of_fit.items() if f"data.{key}" not in chosen}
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
    """The plan of `apply`: the kind of input, the device, the fits and the new columns."""

    def __init__(self, source: FileSource, fit: StoredFit, config: Config) -> None:
        config = _in_the_fits_order(source, fit, config)
        self.source, self._fit, self._data = source, fit, config.data
        self._device = devices.choose_device(config.device)
        flags = (source.optional(config, name) for name in ("abstained", "unanswered"))
        self._flags = [name for name in flags if name and name in source.stored_names]
        self._by_class = ByClass(source, config) if config.data.multilabel else None
        self._scored = self._by_class or source
        kind = self.kind = choose_kind(self._scored, config)
        self.feed = Feed(kind, self._device, source.ranks)
        self._columns = self._by_class.scores if self._by_class else kind.columns
        self._sets = SetColumns(fit)
        if source.reduction and kind.columns == [source.reduction.column]:
            raise InputError(
                f"{source.name}: it has sketches, and apply needs every class. Write it with "
                "sketch=False, or use calsweep.calibrator where the logits are made."
            )
        fit.check(kind, source.name)
        self._fits = [as_tensors(one, kind, self._device) for one in fit.models.values()]
        self.kept = [name for name in source.stored_names if name not in self._columns]
        self.added = []
        names = ["probs" if kind.has_classes else "confidence"]
        if kind.is_vector:
            names += "top_class", "top_confidence"
        if kind.answer_name:
            names.append(kind.answer_name)
        for name in *names, *self._sets.names:
            while name in self.kept:
                name = f"calibrated_{name}"
            self.added.append(name)
        has_columns = set(config.data.by) <= set(self._scored.names)
        self._by = config.data.by if has_columns or len(fit.models) > 1 else []
        self._stored_by = [name for name in self._by if not (self._by_class and name == CLASS)]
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

    def warnings(self, invalid: int, widest: int) -> list[str]:
        notes = list(self.source.warnings)
        if invalid:
            notes.append(f"Left null: {counted(invalid, 'invalid prediction')}.")
        if 0 < widest < (self._fit.classes or 0):
            notes.append(
                f"Rows have {widest:,} classes at most, and the calibrator was fitted on "
                f"{self._fit.classes:,}."
            )
        return notes

    def batches(self) -> Iterator[tuple[int, pa.Table]]:
        """Yield the source's tables, each after the number of its first row."""
        read = [*self._columns, *(name for name in self._stored_by if name not in self.kept)]
        start = 0
        for table in self.source.tables(self.kept, read, BATCH_BYTES):
            yield start, table
            start += len(table)

    def rewrite(self, start: int, table: pa.Table) -> tuple[pa.Table, int, int]:
        """Return the new rows, the number of invalid ones, and the most classes in any."""
        predictions = [table[name].combine_chunks() for name in self._columns]
        keys = {name: table[name].combine_chunks() for name in self._stored_by}
        flags = [as_numbers(table[name].combine_chunks()) == 1 for name in self._flags]
        blank = start + np.flatnonzero(np.any(flags, axis=0))  # these need no prediction
        if by_class := self._by_class:
            keys = {name: by_class.spread(name, keys, slice(0, len(table))) for name in self._by}
            predictions = [by_class.flat(predictions, self._columns[0], start)]
            start *= by_class.rows_an_example

        models = self._models(keys, start, len(predictions[0]))
        parts, invalid, widest = [], 0, 0
        for block in self.feed.blocks(start, len(models), predictions):
            if self.kind.is_vector:
                widest = max(widest, block.values.shape[1])
                self._fit.check_classes(widest, False, self.source.name)
            served, sets = self._serve(block, models[block.start - start :][: len(block.values)])
            invalid += self._count_invalid(block, served, blank)
            parts.append([*self._as_arrays(served, block.lengths), *sets])

        columns = list(map(pa.chunked_array, zip(*parts, strict=True)))
        if by_class:
            flat, classes = columns[0].combine_chunks(), by_class.rows_an_example
            columns = [pa.FixedSizeListArray.from_arrays(flat, classes).cast(pa.list_(flat.type))]
        if self.kind.answer_name:
            columns.append(self.kind.answers(predictions))
        columns = [*(table[name] for name in self.kept), *columns]
        return pa.table(columns, names=self.kept + self.added), invalid, widest

    def _models(self, keys: dict[str, pa.Array], start: int, rows: int) -> Codes:
        """Number each row's fit, by its values in the columns of data.by."""
        if not self._by:
            return np.zeros(rows, np.int32)
        models = Groups([keys[name] for name in self._by])
        codes = models.positions_in(self._fit.models).take(models.codes)
        if codes.min() < 0:
            row = int(codes.argmin())
            whose = models.describe(models.codes[row])
            complaint = f"no calibrator was fitted for the rows{whose}. Leave them out, or fit one."
            raise self._scored.bad_row(self._by[0], start + row, complaint)
        return codes

    def _serve(self, block: Block, models: Codes) -> tuple[Served, list[pa.Array]]:
        """Calibrate a block on the device, and bring back that and its conformal sets."""
        lengths = None if block.lengths is None else send(block.lengths, self._device)
        served = serve(self._fit.calibrator, self._fits, models, self.kind, block.values, lengths)
        return fetch(served), list(self._sets.of(served, block, models))

    def _count_invalid(self, block: Block, served: Served, blank: Indices) -> int:
        """Count the invalid rows that were due a prediction, or raise for the first of them."""
        bad = np.flatnonzero(served.invalid.numpy())
        bad = bad[~np.isin((block.start + bad) // self._scored.rows_an_example, blank)]
        if len(bad) and self._data.invalid == "error":
            start, values, lengths = block
            row = int(bad[0])
            stored = values[row] if lengths is None else values[row, : lengths[row]]
            if_empty = "the prediction is null or empty."
            complaint = self.kind.explain(stored.cpu()) if stored.numel() else if_empty
            raise self._scored.bad_row(self._columns[0], start + row, complaint)
        return len(bad)

    def _as_arrays(self, served: Served, lengths: Codes | None) -> list[pa.Array]:
        flat, chosen, confidence, invalid = (column.numpy() for column in served)
        if not self.kind.is_vector:
            return [pa.array(flat, mask=invalid)]
        rows, classes = flat.shape
        counts = np.where(invalid, 0, classes if lengths is None else lengths)
        is_full = counts.sum() == rows * classes
        flat = flat.ravel() if is_full else flat[np.arange(classes) < counts[:, None]]
        offsets = np.append(0, counts.cumsum()).astype(np.int32)
        lists = pa.ListArray.from_arrays(offsets, flat, mask=pa.array(invalid))
        return [lists, pa.array(chosen, mask=invalid), pa.array(confidence, mask=invalid)]
