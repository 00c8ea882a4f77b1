"""Warnings of key columns that are valid, but used in a way that misleads."""

import pyarrow as pa

from calsweep.config.schema import Config
from calsweep.keys.reader import KeyReader
from calsweep.keys.slices import Slicing
from calsweep.kinds import InputKind
from calsweep.monitor import Monitor
from calsweep.read.columns import encode

_MANY_VALUES = 50  # of a slice column of floats, which is then rather a measurement
_ABSTAINED = "abstained"  # the key under `data`, and its column by default


def warn_of_measurements(slicings: list[Slicing], monitor: Monitor) -> None:
    for column, values in (pair for slicing in slicings for pair in slicing.values.items()):
        has_fractions = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
        if has_fractions and (count := len(encode(values).values)) > _MANY_VALUES:
            monitor.warn(
                f"Column {column!r} has {count:,} numbers, and each is a slice of its own. For a "
                f"few ranges, set 'slice_bins={{{column}:4}}'."
            )


def warn_of_grouping_by_truth(kind: InputKind, config: Config, monitor: Monitor) -> None:
    truth = kind.truth_column if kind.has_confidence else None
    if any(truth in columns for columns in config.slices):
        monitor.warn(
            f"slices has {truth!r}, which holds the truth, so even a calibrated model has a gap in "
            "those slices. Read their accuracy, and not their calibration."
        )
    if truth in config.data.by:
        monitor.warn(
            f"data.by has {truth!r}, which holds the truth. Even a calibrated model has a gap in "
            "such groups, and a calibrator for each is told the answer."
        )


def warn_of_unread_abstentions(reader: KeyReader, config: Config, monitor: Monitor) -> None:
    source, named = reader.source, getattr(config.data, _ABSTAINED)
    column = source.optional(config, _ABSTAINED) if named == "auto" else named
    is_used = column in (*config.study_uses, *reader.columns)
    # Imports from Inspect always have the column, and score an abstention as 0.
    is_harmless = column == _ABSTAINED and source.is_from_inspect
    if column and not is_used and not is_harmless:
        monitor.warn(
            f"The column {column!r} has no effect without the study abstention, so an abstention "
            "counts as an answer, and can count as right. Add abstention to `studies`, or set "
            "data.abstained=null."
        )
