"""Key columns that are valid, but used in a way that misleads."""

import pyarrow as pa

from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data.keys.slices import Slicing
from calsweep.data.kinds import InputKind
from calsweep.io.read.columns import encode

_MANY_VALUES = 50  # of a slice column of floats, which is then rather a measurement


def warn_of_measurements(slicings: list[Slicing], monitor: Monitor) -> None:
    for column, values in (pair for slicing in slicings for pair in slicing.values.items()):
        has_fractions = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
        if has_fractions and (count := len(encode(values).values)) > _MANY_VALUES:
            monitor.warn(
                f"Column {column!r} has {count:,} numbers, and each is a slice of its own. For a "
                f"few ranges, set 'slice_bins={{{column}:4}}'."
            )


def refuse_models_by_truth(kind: InputKind, config: Config) -> None:
    for column in truth_columns(kind) & set(config.data.by):
        raise InputError(
            f"{kind.source_name}: data.by has {column!r}, which holds the truth, so a calibrator "
            f"for each value would be told the answer. Use slices={column}."
        )


def truth_columns(kind: InputKind) -> set[str]:
    """Among rows that are picked by one of these, even a calibrated model has a gap."""
    return {kind.truth_column or "", kind.data.label} if kind.has_confidence else set()
