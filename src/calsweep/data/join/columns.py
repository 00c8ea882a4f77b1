"""Which columns come from the file of labels, and which stay the predictions' own."""

from calsweep.core.errors import InputError, listing
from calsweep.core.settings import Config, flag_columns, named_by
from calsweep.data.join.labels_file import LabelsFile
from calsweep.data.kinds import choose_columns
from calsweep.io.read.source import Source
from calsweep.io.read.uses import PREDICTIONS, ColumnUses


def taken_from(labels: LabelsFile, stored: Source, config: Config) -> list[str]:
    """List the file's columns but for those that say what a model did, which are never another's.

    So predictions cannot bring their own labels, weights, slices or split where the file has them.
    """
    data, uses = config.data, ColumnUses.by(config)

    def is_prediction(name: str) -> bool:
        is_score = uses.use_of(name) in PREDICTIONS and not uses.has_flags(name)
        return is_score or name == data.prediction

    own = {name for name in labels.names if is_prediction(name)}
    own |= {name for name in flag_columns(config) if own or name in stored.names}
    own |= config.needs.uses.keys() & set(stored.names) - {data.label, data.correct}
    if config.needs.judged:  # the file may list only a sample, and the other rows need these too
        own |= set(stored.names) - {labels.truth}
        own -= {"propensity", *named_by(config, "propensity")}
    taken = [name for name in labels.names if name not in own]
    _check_truth(labels, stored, config, taken, uses)
    return taken


def _check_truth(
    labels: LabelsFile, stored: Source, config: Config, taken: list[str], uses: ColumnUses
) -> None:
    """Refuse a file whose labels would go unused, or that has nothing to give."""
    data, truth = config.data, labels.truth
    if labels.has_truth_in(taken):
        if stored.reduction:
            raise InputError(
                f"{stored.name}: its sketches were made with its own labels, which those of "
                f"{labels.name} cannot replace. Leave the column {truth!r} out of that file."
            )
        return
    key, other = ("label", data.correct) if truth == data.label else ("correct", data.label)
    if f"data.{key}" in config.origins.typed and truth in stored.names:
        return
    lacks = f"{labels.name}: there is no column {labels.truth_stored_as!r}"
    trust = f" Or to trust that of {stored.name}, set data.{key}={truth}." * (truth in stored.names)
    if other in taken and key == "correct":
        way_out = (
            "Name the column of the model's answers with data.prediction. Or if it says whether "
            f"each is right, set data.correct={other}."
        )
        raise InputError(f"{lacks}, and nothing to compare its {other!r} with. {way_out}{trust}")
    others = [name for name in taken if name not in stored.names]
    is_unused = others and all(uses.use_of(name) in (None, "id") for name in taken)
    is_nowhere = not labels.has_truth_in(stored.names) and choose_columns(stored, config)
    if other in taken or is_unused or is_nowhere:
        way_out = f"The columns are {listing(labels.names)}. Set data.{key} to one of them."
        raise InputError(f"{lacks}. {way_out}{trust}")


def check_split(labels: LabelsFile, stored: Source, config: Config) -> None:
    """Refuse a split by which the predictions would choose the rows that a gate judges."""
    column = config.split.column
    is_own = column in stored.names and column not in labels.names
    if is_own and config.holds_to_the_labels() and "split.column" not in config.origins.typed:
        raise InputError(
            f"{stored.name}: its column {column!r} would choose which rows of {labels.name} the "
            "gate judges. Put that column in the file of labels. Or set split.column=null to judge "
            f"every row, or split.column={column} to trust it."
        )
