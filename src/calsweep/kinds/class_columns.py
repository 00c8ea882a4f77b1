"""Predictions with one column a class: which columns, in what order, and for which labels."""

import fnmatch
import os
import re

from calsweep.errors import InputError, listing
from calsweep.read.source import Source

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def expand(names: list[str], source: Source, key: str) -> list[str]:
    """The columns that a setting names: its own list, or what its pattern matches."""
    if len(set(names)) < len(names):
        raise InputError(f"{key} names a column twice. List each class once.")
    if len(names) > 1 or names[0] in source.names or not re.search(r"[*?[]", names[0]):
        return names
    matched = [name for name in source.names if fnmatch.fnmatchcase(name, names[0])]
    matches = f"{source.name}: {key}={names[0]} matches"
    if len(matched) == 1:
        raise InputError(
            f"{matches} only {matched[0]!r}. A pattern needs a column for each class; give a "
            "single column by its name."
        )
    numbers = _numbers(matched)
    if len(numbers) < 2:
        return matched or names
    if strays := [name for name in matched if name not in numbers]:
        raise InputError(
            f"{matches} numbered columns and also {listing(strays)}. Narrow the pattern, or list "
            "the columns."
        )
    if len(set(map(float, numbers.values()))) < len(numbers):
        raise InputError(
            f"{matches} columns that share a number: {listing(matched)}. Narrow the pattern, or "
            "list the columns."
        )
    return sorted(matched, key=lambda name: float(numbers[name]))


def class_names(columns: list[str]) -> list[str] | None:
    """cat and dog for logit_cat and logit_dog. Nothing for one column, or for numbers from 0."""
    numbers = list(_numbers(columns).values())
    if len(columns) == 1 or sorted(map(float, numbers)) == list(range(len(columns))):
        return None
    if len(set(numbers)) == len(columns):
        return [number if "." in number else str(int(number)) for number in numbers]
    shared = re.sub(r"[^\W_]*$", "", os.path.commonprefix(columns))
    return [column.removeprefix(shared) for column in columns]


def follow_the_file(names: list[str], columns: list[str]) -> bool:
    """Whether only the file has ordered the columns that a setting's `names` expand to."""
    return len(names) == 1 < len(columns) and len(_numbers(columns)) < 2


def indices(columns: list[str]) -> list[str] | None:
    """1 and 0 for p_1 and p_0: the numbers of columns that are numbered from 0, in any order."""
    if len(columns) == 1 or class_names(columns):
        return None
    return [str(int(float(number))) for number in _numbers(columns).values()]


def _numbers(columns: list[str]) -> dict[str, str]:
    """The number that stands where the names first differ, for those that have one."""
    start = len(re.sub(r"[0-9]+\.?[0-9]*$", "", os.path.commonprefix(columns)))
    return {name: match[0] for name in columns if (match := _NUMBER.match(name, start))}
