"""Predictions with one column a class: which columns, in what order, and for which labels."""

import fnmatch
import os
import re
from collections.abc import Sequence

from calsweep.core.errors import InputError, listing
from calsweep.io.read.source import Source

_WORDS_FOR_A_SCORE = {
    *("p", "pr", "prob", "probs", "proba", "probability", "pred", "predicted", "prediction"),
    *("score", "risk", "logit", "logits", "class", "of", "is"),
}
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def expand(names: list[str], source: Source, key: str) -> list[str]:
    """List the columns that a setting names: its own list, or what its pattern matches."""
    if len(set(names)) < len(names):
        raise InputError(f"{key} names a column twice. List each class once.")
    if names == [key.removeprefix("data.")] and names[0] not in source.names:
        of_frame = f"{names[0]}.*"  # as the columns of probs=frame are named
        fields = fnmatch.filter(source.names, of_frame)
        names = [of_frame] if len(fields) > 1 else fields or names
    if len(names) > 1 or names[0] in source.names or not re.search(r"[*?[]", names[0]):
        return names
    joined = source.listing.columns if source.listing and key != "data.label" else ()
    matched = [n for n in source.names if fnmatch.fnmatchcase(n, names[0]) and n not in joined]
    matches = f"{source.name}: {key}={names[0]} matches"
    if len(matched) == 1:
        way_out = "A pattern needs a column for each class; give a single column by its name."
        raise InputError(f"{matches} only {matched[0]!r}. {way_out}")
    numbers = _numbers(matched)
    if len(numbers) < 2:
        return matched or names
    way_out = "Narrow the pattern, or list the columns."
    if strays := [name for name in matched if name not in numbers]:
        raise InputError(f"{matches} numbered columns and also {listing(strays)}. {way_out}")
    if len(set(map(float, numbers.values()))) < len(numbers):
        raise InputError(f"{matches} columns that share a number: {listing(matched)}. {way_out}")
    return sorted(matched, key=lambda name: float(numbers[name]))


def class_names(columns: list[str]) -> list[str] | None:
    """Name each column's class: cat for logit_cat. None for one column, or for numbers from 0."""
    numbers = list(_numbers(columns).values())
    if len(columns) == 1 or sorted(map(float, numbers)) == list(range(len(columns))):
        return None
    if len(set(numbers)) == len(columns):
        return [number if "." in number else str(int(number)) for number in numbers]
    shared = re.sub(r"[^\W_]*$", "", os.path.commonprefix(columns))
    return [column.removeprefix(shared) for column in columns]


def names_among(labels: Sequence[str], columns: list[str]) -> list[str] | None:
    """Find each column's class among labels in words: Iris-setosa for p_Iris-setosa.

    All names lose the same start and end. Letter case and punctuation may differ from the label's.
    """
    words = [label for label in labels if not _NUMBER.fullmatch(label.strip())]
    by_key = {_key(word): word for word in words}
    starts = range(len(os.path.commonprefix(columns)) + 1)
    ends = range(len(os.path.commonprefix([column[::-1] for column in columns])) + 1)
    cuts = ([name[start : len(name) - end] for name in columns] for start in starts for end in ends)

    def merit(parts: list[str]) -> tuple[int, int]:
        """Count the parts that are labels: spelled loosely, and spelled exactly."""
        return len({*map(_key, parts)} & by_key.keys()), len({*parts} & {*words})

    best = max(cuts, key=merit) if words else []
    if not merit(best)[0]:
        return None
    names = [part if part in words else by_key.get(_key(part), part) for part in best]
    return names if len(set(names)) == len(names) else best


def in_the_order_of(classes: list[str], columns: list[str], source: str) -> list[str]:
    """Put the columns in the order of data.classes, if they are named after those."""
    plain, found = class_names(columns) or [], names_among(classes, columns) or []
    for names in plain, found:
        if sorted(names) == sorted(classes):
            return [columns[names.index(name)] for name in classes]
    for name, listed, column in zip(found, classes, columns, strict=False):
        if name in classes and name != listed:
            raise InputError(
                f"{source}: data.classes has {listed!r} in the place of the column {column!r}. "
                "Spell every class as its column does, or list them in the columns' order."
            )
    return columns


def is_named_after(column: str, label: str) -> bool:
    """Whether a binary score's column names this class, as .pred_churn and churn_prob do."""
    ours, theirs = (set(re.findall(r"[^\W_]+", text.casefold())) for text in (column, label))
    return bool(theirs) and theirs <= ours and ours - theirs <= _WORDS_FOR_A_SCORE


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold())


def follow_the_file(names: list[str], columns: list[str]) -> bool:
    """Whether only the file has ordered the columns that a setting's `names` expand to."""
    return len(names) == 1 < len(columns) and len(_numbers(columns)) < 2


def indices(columns: list[str]) -> list[str] | None:
    """Give the numbers of columns that are numbered from 0, in any order: 1, 0 for p_1, p_0."""
    if len(columns) == 1 or class_names(columns):
        return None
    return [str(int(float(number))) for number in _numbers(columns).values()]


def _numbers(columns: list[str]) -> dict[str, str]:
    """Find the number that stands where the names first differ, for those that have one."""
    start = len(re.sub(r"[0-9]+\.?[0-9]*$", "", os.path.commonprefix(columns)))
    return {name: match[0] for name in columns if (match := _NUMBER.match(name, start))}
