"""Match a setting to a column's values, where one number may be written as 0.5 or 0.50."""

import contextlib
from collections.abc import Collection, Iterable


def spelling(value: str, present: Collection[str | None]) -> str | None:
    return value if value in present else next(iter(same_numbers(value, present)), None)


def same_numbers(value: str, present: Iterable[str | None]) -> list[str]:
    return sorted({text for text in present if text is not None and is_same_number(text, value)})


def is_same_number(first: str, second: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(first) == float(second)
    return False
