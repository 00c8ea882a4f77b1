"""Match a setting to a column's values, where one number may be written as 0.5 or 0.50."""

import contextlib
from collections.abc import Collection


def spelling(value: str, present: Collection[str | None]) -> str | None:
    """Find `value` among the values present, as it is or as another spelling of its number."""
    if value in present:
        return value
    return min((text for text in present if text and is_same_number(text, value)), default=None)


def is_same_number(first: str, second: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(first) == float(second)
    return False
