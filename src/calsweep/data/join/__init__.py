"""`data.labels_path`: join the predictions to a second source, with labels and other columns."""

from collections.abc import Collection

from calsweep.core.errors import InputError, listing
from calsweep.core.settings import Config
from calsweep.data.join import behind_a_judge, by_id, by_position, by_row
from calsweep.data.join.columns import check_split, taken_from
from calsweep.data.join.joined import Joined
from calsweep.data.join.labels_file import LabelsFile, Last
from calsweep.io.read.source import Source

__all__ = ["LabelsFile", "Last", "join"]


def join(
    stored: Source,
    labels: LabelsFile,
    config: Config,
    captures: Collection[str] = (),
    to_fit: Source | None = None,
) -> tuple[Source, Source | None]:
    """Join a source, and the one to fit on if that has no labels. All ranks must call it."""
    stored.ranks.least(0, f"joining {labels.name}, which hashes to {labels.source.fingerprint[:8]}")
    taken = taken_from(labels, stored, config)
    check_split(labels, stored, config)
    _refuse_rows_of_other_jobs(labels, [name for name in captures if name not in stored.names])
    matched = by_row.match(stored, labels, config) or by_id.match(stored, labels, taken, config)
    if matched is None:
        by_position.check(stored, labels, config)
    if config.needs.judged:
        behind_a_judge.check(stored, labels, taken, matched, config)
    if to_fit and to_fit.contents == stored.contents:
        joined = Joined(stored, labels, taken, matched)
        return joined, joined
    if to_fit and not labels.has_truth_in(to_fit.names):
        if matched is None or not matched.key.names:
            raise InputError(
                f"{to_fit.name}: it has no labels, and those of {labels.name} go by position with "
                f"{stored.name}. Make the splits one source, as in '{{split}}_logits.npy' "
                "'data.labels_path={split}_labels.npy' split.column=split."
            )
        matched, fitted = by_id.match_fit_rows(to_fit, stored, matched, labels, config)
        to_fit = Joined(to_fit, labels, taken_from(labels, to_fit, config), fitted)
    return Joined(stored, labels, taken, matched), to_fit


def _refuse_rows_of_other_jobs(labels: LabelsFile, captures: list[str]) -> None:
    if names := [name for name in captures if name in labels.source.names_in_files]:
        raise InputError(
            f"{labels.name}: it has the column {listing(names)}, as PATH has a capture, so some of "
            f"its rows may be another job's. To join on it, set data.by={names[0]}. Or if they "
            "mean different things, rename the capture."
        )
