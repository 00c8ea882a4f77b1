"""`calsweep audit`: a sample to verify, drawn without a look at confidence."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.config.compose import compose_one
from calsweep.core.arrays import Mask, Units
from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import cpu
from calsweep.core.seeds import Purpose, seed_for
from calsweep.core.settings import SOURCE_ROW
from calsweep.data.keys import units
from calsweep.io import storage
from calsweep.io.read import paths
from calsweep.io.read.carried import carried_settings
from calsweep.io.read.columns import missing
from calsweep.io.read.files import FileSource
from calsweep.io.read.written import sketch_metadata
from calsweep.io.storage.csv_file import is_csv, write_csv
from calsweep.io.storage.location import Location
from calsweep.io.storage.stored_settings import settings_metadata
from calsweep.io.storage.table_file import GROUP_BYTES, OTHER_FORMATS, Output, write_tables

DEFAULT_SHARE, DEFAULT_MOST = 0.1, 2000


class Audit(NamedTuple):
    target: Location
    rows: int
    of_rows: int
    propensity: float
    warnings: list[str]


def audit(
    path: str,
    out: Output,
    size: int | None,
    share: float | None,
    seed: int,
    overrides: Sequence[str],
) -> Audit:
    """Write a simple random sample of the rows, or of the units of data.id."""
    config = compose_one(overrides)
    if others := sorted(config.origins.given - {"data.id"}):
        raise InputError(f"audit takes only the setting data.id, not {listing(others)}.")
    if not ((size is None or size > 0) and (share is None or 0 < share <= 1) and 0 <= seed < 2**59):
        raise InputError(
            "--size must be above 0, --share above 0 and up to 1, and --seed from 0 to 2**59."
        )
    found = paths.find_one("PATH", path, paths.Match(path, {}))
    source = FileSource(found, config, all_columns=True)
    target = _target(out, source)
    of_row = _units(source, config.data.id) if config.data.id else np.arange(source.rows)
    lots = cpu.hash_pairs(np.full(source.rows, seed_for(Purpose.AUDIT, seed)), of_row)
    distinct = np.unique(lots)
    if size is None:
        size = round(len(distinct) * (share or DEFAULT_SHARE))
        size = max(1, size if share else min(size, DEFAULT_MOST))
    size = min(size, len(distinct))
    is_drawn, propensity = lots <= distinct[size - 1], size / len(distinct)
    settings, warnings = carried_settings([path], ()), list(source.warnings)
    drawn = _drawn(source, is_drawn, propensity)
    if is_csv(target):
        write_csv(target, drawn)
        if settings:
            warnings.append(
                f"CSV cannot carry the source's settings. To run {target} itself, set "
                f"{listing(f'{key}={value}' for key, value in settings.items())}."
            )
    else:
        metadata = settings_metadata(settings) | sketch_metadata(source.reduction)
        tables = (table.replace_schema_metadata(metadata or None) for table in drawn)
        write_tables(target, out.command, tables)
    return Audit(target, int(is_drawn.sum()), source.rows, propensity, warnings)


def _target(out: Output, source: FileSource) -> Location:
    """Locate the sample's file, and refuse a name whose format cannot be written."""
    target = storage.locate(out.typed)
    if not is_csv(target):
        if target.path.lower().endswith(OTHER_FORMATS):
            raise InputError(f"{target}: a sample is Parquet or CSV. Name it .parquet or .csv.")
        return out.file(source.files)
    if source.reduction:
        raise InputError(f"{target}: CSV cannot hold what a Writer reduced. Name it .parquet.")
    info = target.info()
    if info and info.size and not (info.is_folder or out.force):  # CSV has no place for a seal
        raise InputError(
            f"{target} exists, and may have labels by now. Name a new file with -o, or replace it "
            "with --force."
        )
    return out.file(source.files)


def _units(source: FileSource, names: Sequence[str]) -> Units:
    for name in names:
        source.require_plain(name, "data.id")
    identify, parts = units.Identifier(source, names), []
    for batch in itertools.chain(*source.scan(names)):
        for name in names:
            is_missing = missing(batch.keys[name])
            if is_missing.any():
                row = batch.start + int(is_missing.argmax())
                raise source.bad_row(name, row, "the id is null or NaN. Fix the row.")
        parts.append(identify(batch.keys))
    return np.concatenate(parts)


def _drawn(source: FileSource, is_drawn: Mask, propensity: float) -> Iterator[pa.Table]:
    names, start = list(source.stored_names), 0
    for added in SOURCE_ROW, "propensity":
        for place in [place for place, name in enumerate(names) if name == added]:
            while names.count(names[place]) > 1 or names[place] == added:
                names[place] = f"earlier_{names[place]}"
    for table in source.tables(source.stored_names, [], GROUP_BYTES):
        rows = np.flatnonzero(is_drawn[start : start + len(table)])
        columns = [*table.take(rows).columns, rows + start, np.full(len(rows), propensity)]
        yield pa.table(columns, names=[*names, SOURCE_ROW, "propensity"])
        start += len(table)
