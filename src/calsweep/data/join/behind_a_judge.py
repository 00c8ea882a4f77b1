"""Checks of a file of true labels under data.judge. It may list only a sample of the rows."""

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core.arrays import Codes, Mask
from calsweep.core.errors import InputError, listing
from calsweep.core.settings import Config
from calsweep.data.join.by_id import Matched
from calsweep.data.join.labels_file import LabelsFile
from calsweep.io.read import types
from calsweep.io.read.columns import texts_by_row
from calsweep.io.read.formats.values import NO_NUMBER, TRUTH_WORDS
from calsweep.io.read.source import RawBatch, Source
from calsweep.io.read.uses import PREDICTIONS, ColumnUses

_ROUNDING = 0.0051  # a spreadsheet may have kept two decimals


def check(
    stored: Source, labels: LabelsFile, taken: list[str], matched: Matched | None, config: Config
) -> None:
    """Refuse labels that are not of these rows. `matched` is None by position."""
    places = np.arange(stored.rows, dtype=np.int32) if matched is None else matched.places
    if matched and matched.listed < stored.rows:
        _refuse_keys_of_the_sample(stored, labels, taken, config)
    _require_the_same_rows(stored, labels, places, _compared_columns(stored, labels, taken, config))
    by = [name for name in config.data.by if name in stored.names and name not in labels.names]
    if by and matched and matched.key.names and labels.truth == config.data.correct:
        _refuse_shared_labels(stored, labels, places, by)


def _refuse_keys_of_the_sample(
    stored: Source, labels: LabelsFile, taken: list[str], config: Config
) -> None:
    data, split = config.data, config.split
    keys = [data.judge, data.weight, split.column, split.fold_column, *data.by, *(data.id or ())]
    keys += (name for crossed in config.slices for name in crossed)
    if names := [name for name in taken if name in keys and name != labels.truth]:
        raise InputError(
            f"{labels.name}: it lists only some rows, and all need the column {listing(names)}. "
            f"Move that to {stored.name}."
        )


def _compared_columns(
    stored: Source, labels: LabelsFile, taken: list[str], config: Config
) -> list[str]:
    """List the plain columns in use that both have. A gold answer holds for any model's rows."""
    data, uses = config.data, ColumnUses.by(config)
    is_gold = labels.truth != data.correct

    def is_compared(name: str) -> bool:
        use, kind = uses.use_of(name), stored.type_if_any(name)
        is_the_models = use in PREDICTIONS or name in (data.judge, data.prediction)
        is_plain = kind is not None and (types.is_number(kind) or kind in (pa.bool_(), pa.string()))
        return bool(use) and is_plain and not (is_gold and is_the_models)

    return [name for name in labels.names if name not in taken and is_compared(name)]


def _require_the_same_rows(
    stored: Source, labels: LabelsFile, places: Codes, names: list[str]
) -> None:
    def compare(batch: RawBatch) -> None:
        rows = np.flatnonzero(places[batch.start : batch.start + batch.rows] >= 0)
        theirs = places[rows + batch.start]
        for name in names:
            differs = _differ(batch.keys[name].take(rows), labels.take(name, theirs))
            if differs.any():
                at = int(differs.argmax())
                raise labels.bad_row(
                    name,
                    theirs[at],
                    f"it differs from row {batch.start + rows[at]} of {stored.name}, which it is "
                    "joined to. Run the source that was labelled, in the order that it had. Or if "
                    "the answers are the same, and only this column has changed, leave it out of "
                    f"{labels.name}.",
                )

    if names:
        stored.fold_columns("the labelled rows", names, compare)


def _differ(ours: pa.Array, theirs: pa.Array) -> Mask:
    """Mark the values that differ by more than a spreadsheet changes them. Null is like any."""
    words = [pl.Series(texts_by_row(side)).str.strip_chars() for side in (ours, theirs)]
    words = [side.set(side.is_in(NO_NUMBER), None).str.to_lowercase() for side in words]
    first, second = map(_as_numbers, words)
    as_words = words[0].str.replace_all(r"\s", "") != words[1].str.replace_all(r"\s", "")
    return ((first - second).abs() > _ROUNDING).fill_null(as_words).fill_null(False).to_numpy()


def _as_numbers(words: pl.Series) -> pl.Series:
    spelled = words.replace({word: str(number) for word, number in TRUTH_WORDS.items()})
    spelled = spelled.str.replace(",", ".").str.replace(" ?%$", "e-2")
    return spelled.cast(pl.Float64, strict=False)


def _refuse_shared_labels(stored: Source, labels: LabelsFile, places: Codes, by: list[str]) -> None:
    def pairs(batch: RawBatch) -> list[pl.DataFrame]:
        own = places[batch.start : batch.start + batch.rows]
        rows = np.flatnonzero(own >= 0)
        models = [pl.Series(texts_by_row(batch.keys[name].take(rows))) for name in by]
        return [pl.DataFrame([pl.Series(own[rows]), *models]).unique()]

    joined = pl.concat(stored.fold_columns("the labelled rows' models", by, pairs)).unique()
    if joined.to_series().is_duplicated().any():
        raise InputError(
            f"{labels.name}: its {labels.truth_stored_as!r} is of one model's answers, and would "
            f"be joined to several. Give it the column {listing(by)}."
        )
