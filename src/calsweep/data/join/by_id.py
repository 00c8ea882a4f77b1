"""Match rows by their ids, and find those that either side lacks."""

from typing import NamedTuple

import numpy as np
import polars as pl

from calsweep.core import limits, machine
from calsweep.core.arrays import Codes, Indices, Mask
from calsweep.core.errors import InputError, counted, listing
from calsweep.core.lazy import cpu
from calsweep.core.settings import Config
from calsweep.data.join.key import Key, choose_key, wider_key
from calsweep.data.join.labels_file import LabelsFile
from calsweep.data.keys.counts import Distinct
from calsweep.data.keys.units import has_no_id
from calsweep.io.read.columns import Groups, decoded
from calsweep.io.read.source import RawBatch, Source
from calsweep.io.read.uses import ColumnUses

_BYTES_A_LABEL, _BYTES_A_PREDICTION, _BYTES_A_PAIR = 28, 8, 24  # at most, for the ids alone


class Matched(NamedTuple):
    key: Key
    places: Codes  # each of this rank's rows' row in the file, and otherwise −1
    repeats: Codes | None  # as a `Listing` has them
    by: list[str]  # the columns of data.by that the file lacks. Each of their models owes it whole
    models: Groups
    absent: Indices  # the pairs with no prediction, as a model × the file's rows + a row
    listed: int  # rows of the source, on all ranks
    has_repeats: bool


class _Indexed(NamedTuple):
    table: "cpu.Index"
    firsts: Codes | None  # for each row, the first with its id; None if no id repeats


def match(stored: Source, labels: LabelsFile, taken: list[str], config: Config) -> Matched | None:
    """Match a source's rows to the file's, or give None if they share no id."""
    if not (key := choose_key(stored, labels, config)):
        return None
    what = f"{labels.name}: rows to join by id"
    limits.enforce(labels.rows, limits.JOINED_ROWS, what, "Join them by position.")
    size = labels.rows * _BYTES_A_LABEL + stored.rows * _BYTES_A_PREDICTION
    _require_room(stored, labels, size, "Split both by a capture, or join them by position.")
    owes_all = config.data.due == "all"
    if _indexed(labels, key).firsts is not None:
        key = wider_key(key, stored, labels, config) or key
    matched = _match(stored, labels, key, config, owes_all)
    if not matched.listed:
        raise _nothing_in_common(stored, labels, key)
    wider = wider_key(key, stored, labels, config) if matched.has_repeats else None
    if wider and _match(stored, labels, wider, config, owes_all=False).listed < matched.listed:
        raise InputError(
            f"{stored.name}: rows share values of {listing(key.names)}, and some differ from their "
            f"one row in {labels.name} in {listing(wider.names[len(key.names) :])}. If they have "
            "other labels, add that to data.id. If not, leave it out of the predictions."
        )
    _require_one_label(labels, matched.key, taken, config)
    return matched


def match_fit_rows(
    to_fit: Source, stored: Source, matched: Matched, labels: LabelsFile, config: Config
) -> tuple[Matched, Matched]:
    """Match a fit source on the same columns. Give `matched` without its rows, and its own."""
    key = Key(matched.key.ids, matched.key.names, to_fit, labels)
    fitted = _match(to_fit, labels, key, config, owes_all=False)
    if not fitted.listed:
        raise _nothing_in_common(to_fit, labels, key)
    ours, theirs = (
        stored.ranks.total(_marked(side.places, labels.rows), "the rows that are matched")
        for side in (matched, fitted)
    )
    if both := int(np.count_nonzero(ours & theirs)):
        raise InputError(
            f"{to_fit.name} and {stored.name} share {counted(both, 'id')}, so they would take the "
            f"same labels from {labels.name}. If each numbers its own rows, give the one to fit on "
            "its own labels."
        )
    if config.split.column in labels.names:  # then the file says itself which rows are due
        return matched, fitted
    if config.holds_to_the_labels():
        raise InputError(
            f"{to_fit.name}: its rows would be left out of those of {labels.name} that the gate "
            f"judges. Give that file a column {config.split.column or 'split'!r}, which says which "
            "rows are for the fit. Or to judge only the rows that there are, set data.due=own."
        )
    return matched._replace(absent=matched.absent[~theirs[matched.absent % labels.rows]]), fitted


def _match(stored: Source, labels: LabelsFile, key: Key, config: Config, owes_all: bool) -> Matched:
    index, firsts = _indexed(labels, key)
    by = [name for name in config.data.by if name in stored.names and name not in labels.names]
    by = by if owes_all else []
    models = _models(stored, by)
    pairs = models.size * labels.rows
    if models.size > 1:
        way_out = "If each model has its own test set, set data.due=own."
        _require_room(stored, labels, pairs * _BYTES_A_PAIR, way_out)
    places = np.full(stored.rows, -1, np.int32)
    cells = np.full(stored.rows, -1) if models.size > 1 else places
    is_seen = np.zeros(pairs + 1, np.bool_)  # the last is for the rows that are not listed

    def of_batch(batch: RawBatch) -> int:
        rows = slice(batch.start, batch.start + batch.rows)
        places[rows] = found = index.find(key.of(batch.keys))
        if models.size > 1:
            model = models.find([batch.keys[name] for name in by]).astype(np.int64)
            cells[rows] = np.where(found < 0, -1, model * labels.rows + found)
        is_seen[cells[rows]] = True
        return int(np.count_nonzero(found >= 0))

    listed = stored.fold_columns("the join", [*key.names, *by], of_batch)
    is_met = stored.ranks.total(is_seen, "the rows that are matched")[:-1]
    has_repeats = listed > np.count_nonzero(is_met)
    repeats: Codes | None = None
    if has_repeats:
        counts = stored.ranks.total(np.bincount(cells[cells >= 0], minlength=pairs), "the repeats")
        repeats = np.append(counts, 0).astype(np.int32)[cells]
    elif listed < stored.rows:
        repeats = (places >= 0).view(np.int8)
    absent = np.flatnonzero(~is_met) if owes_all else np.empty(0, np.intp)
    if firsts is not None:
        absent = absent[firsts[absent % labels.rows] == absent % labels.rows]
    return Matched(key, places, repeats, by, models, absent, listed, bool(has_repeats))


def _models(stored: Source, by: list[str]) -> Groups:
    for name in by:
        stored.require_plain(name, "data.by")
    if not by:
        return Groups([])
    return stored.fold_columns("the models", by, lambda b: Distinct([b.keys[n] for n in by])).groups


def _marked(places: Codes, rows: int) -> Mask:
    is_among = np.zeros(rows + 1, np.bool_)
    is_among[places] = True
    return is_among[:-1]


def _indexed(labels: LabelsFile, key: Key) -> _Indexed:
    """Index the file's ids, once for all jobs that compare them in the same types."""
    known_as = repr((key.ids, key.types, sorted(key.converted)))
    if known_as not in labels.indexes:
        ids = np.empty(labels.rows, np.int64)

        def of_batch(batch: RawBatch) -> None:
            for name in key.ids:
                if (has_none := has_no_id(batch.keys[name])).any():
                    row = batch.start + int(has_none.argmax())
                    raise labels.bad_row(name, row, "the id is null or empty. Fix the row.")
            ids[batch.start : batch.start + batch.rows] = key.of(batch.keys)

        labels.source.fold_columns("the ids", key.names, of_batch)
        index = cpu.Index(ids)
        firsts = index.find(ids) if index.distinct < labels.rows else None
        labels.indexes[known_as] = _Indexed(index, firsts)
    indexed: _Indexed = labels.indexes[known_as]
    return indexed


def _require_one_label(labels: LabelsFile, key: Key, taken: list[str], config: Config) -> None:
    """Refuse an id whose rows differ in a column that is used. Equal ones count once."""
    if (firsts := _indexed(labels, key).firsts) is None:
        return
    later, uses = np.flatnonzero(firsts != np.arange(labels.rows)), ColumnUses.by(config)
    used = [n for n in taken if n not in key.names and uses.use_of(n) not in (None, "id")]
    for name in sorted(used, key=lambda name: name != labels.truth):
        one, other = (labels.take(name, rows) for rows in (firsts[later], later.astype(np.int32)))
        differs = pl.Series(decoded(one)).ne_missing(pl.Series(decoded(other)))
        if differs.any():
            at = int(differs.arg_true()[0])
            ids = key.describe({name: labels.held(name) for name in key.names}, later[at])
            what = "labels" if labels.has_truth_in([name]) else "values"
            raise labels.bad_row(
                name,
                later[at],
                f"{ids} has two different {what}: {other[at].as_py()!r} here, and "
                f"{one[at].as_py()!r} in row {firsts[later[at]]}. Keep one. Or if a column that "
                "both files have tells them apart, add it to data.id, data.by or slices.",
            )


def _nothing_in_common(stored: Source, labels: LabelsFile, key: Key) -> InputError:
    firsts = (next(side.whole(key.names).scan(key.names)[0]) for side in (stored, labels.source))
    ours, theirs = (key.describe(batch.keys, 0) for batch in firsts)
    return InputError(
        f"{stored.name}: no row has the same {listing(key.names)} as one of {labels.name}. The "
        f"first has {ours} here, and {theirs} there. Spell them alike, or check data.id."
    )


def _require_room(stored: Source, labels: LabelsFile, size: int, way_out: str) -> None:
    if size > (free := machine.available_memory()):
        raise InputError(
            f"{stored.name}: joining it to {labels.name} takes about {size / 1e9:.2g} GB of "
            f"memory, which is over the limit of the {free / 1e9:.2g} GB that are free. {way_out}"
        )
