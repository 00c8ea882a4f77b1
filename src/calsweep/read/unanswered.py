"""Rows that a study allows to have no outcome: abstentions, and what nobody has checked."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from calsweep.config.schema import Config
from calsweep.read.keys import read_columns
from calsweep.read.labels import label_columns, missing, read_flags
from calsweep.read.layout import Layout, optional_column
from calsweep.read.screen import Mask, RowFilter
from calsweep.read.source import Source


def _abstained_column(source: Source, config: Config) -> str | None:
    is_read = "abstained" in config.optional_columns
    return optional_column(source, config, "abstained") if is_read else None


def _answer_columns(layout: Layout, config: Config) -> list[str]:
    stated = layout.columns if layout.role == "confidence" and layout.has_confidence else []
    return [*label_columns(layout, config.data).values(), *stated]


def columns_to_tell_by(source: Source, layout: Layout, config: Config) -> dict[str, list[str]]:
    """Those that `find_unanswered` needs, by the settings that name them."""
    if not (name := _abstained_column(source, config)):
        return {}
    return {"data.abstained": [name], "data.confidence": _answer_columns(layout, config)}


def find_unanswered(
    columns: Mapping[str, pa.ChunkedArray], layout: Layout, config: Config, screen: RowFilter
) -> tuple[Mask | None, Mask | None]:
    """The rows that abstained, and those with nothing to score. Each is None if no study asks."""
    abstained = unanswered = None
    labels = list(label_columns(layout, config.data).values())
    if config.keeps_unlabelled and labels:
        unanswered = missing(columns[labels[0]])
    if name := _abstained_column(screen.source, config):
        abstained = read_flags(columns[name], name, screen)
        blanks = [missing(columns[each]) for each in _answer_columns(layout, config)]
        is_blank = abstained & np.any(blanks, axis=0)
        unanswered = is_blank if unanswered is None else unanswered | is_blank
    return abstained, unanswered


def as_answered(source: Source, layout: Layout, config: Config) -> Layout:
    """A log of nothing but blank abstentions gives no confidence and no outcome."""
    if not (named := columns_to_tell_by(source, layout, config)):
        return layout
    labels = {key: [name] for key, name in label_columns(layout, config.data).items()}
    columns = read_columns(source, labels | named)
    abstained, blank = find_unanswered(columns, layout, config, RowFilter(source, drops=True))
    return Layout.without_predictions("nothing") if np.all(abstained) and np.all(blank) else layout
