"""Match a setting to a column's values, where one number may be written as 0.5 or 0.50."""

import contextlib
from collections.abc import Collection, Iterable

from calsweep.read.columns import text_of


def spelling(value: str, present: Collection[str | None]) -> str | None:
    return value if value in present else next(iter(same_numbers(value, present)), None)


def same_numbers(value: str, present: Iterable[str | None]) -> list[str]:
    return sorted({text for text in present if text is not None and is_same_number(text, value)})


def is_same_number(first: str, second: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(first) == float(second)
    return False


def lost_zeros(key: str, given: object, present: Iterable[str | None]) -> list[str]:
    """Warnings for a setting that fits both 1.1 and 1.10, as Hydra and YAML read both as 1.1."""
    if not isinstance(given, float):
        return []
    alike = same_numbers(wanted := text_of(given), present)
    taken = spelling(wanted, alike)
    return [
        f"{key} is taken as {taken!r}. For {other!r}, quote it, as in '{key}=\"{other}\"'."
        for other in alike
        if other != taken
    ]
