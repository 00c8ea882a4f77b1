"""Lengths of time as settings spell them, and the periods that they cut the calendar into."""

import datetime
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from calsweep.core.errors import InputError

Times = npt.NDArray[np.datetime64]  # in microseconds, on the clock of data.time_zone
Ordinals = npt.NDArray[np.int32]  # the numbers of periods, counted from 1970

# Each unit as so many of one of numpy's.
_UNITS = {
    "min": (1, "m"),
    "h": (1, "h"),
    "d": (1, "D"),
    "w": (7, "D"),
    "mo": (1, "M"),
    "y": (12, "M"),
}
_DAYS = {"m": 1 / 1440, "h": 1 / 24, "D": 1, "M": 365.25 / 12}
_FIRST_MONDAY = 4  # days into 1970


@dataclass(frozen=True)
class Length:
    """So many minutes, hours, days or months. Periods of several days begin on a Monday."""

    count: int
    unit: str  # numpy's

    @classmethod
    def read(cls, text: object, key: str) -> Self:
        found = re.fullmatch(
            rf"(\d{{1,4}}) ?({'|'.join(_UNITS)})", "0d" if text == "0" else str(text).lower()
        )
        if not found:
            raise InputError(
                f"{key}: {text!r} is no length of time, such as 15min, 6h, 1d, 2w, 1mo or 1y."
            )
        size, unit = _UNITS[found[2]]
        return cls(int(found[1]) * size, unit)

    @property
    def days(self) -> float:
        return self.count * _DAYS[self.unit]

    @property
    def _origin(self) -> int:
        return _FIRST_MONDAY if self.unit == "D" else 0

    def ordinals(self, times: Times) -> Ordinals:
        """Number the period of each time. NaT gets any number."""
        if self.unit == "M":
            return (times.astype("M8[M]").view(np.int64) // self.count).astype(np.int32)
        tick = round(_DAYS[self.unit] * 86_400e6)
        since = times.view(np.int64) - self._origin * tick
        since //= tick * self.count
        return since.astype(np.int32)

    def starts(self, ordinals: npt.ArrayLike) -> Times:
        units = np.asarray(ordinals, np.int64) * self.count + self._origin
        return units.astype(f"M8[{self.unit}]").astype("M8[us]")

    def names(self, ordinals: npt.ArrayLike) -> list[str]:
        """Name periods by their starts in ISO form: 2026-03, 2026-03-01 or 2026-03-01T13:00."""
        unit = "m" if self.unit == "h" else self.unit
        return list(map(str, self.starts(ordinals).astype(f"M8[{unit}]")))

    def before(self, time: Any) -> Any:
        """Go back by this length, with months of the mean length."""
        return time - np.timedelta64(round(self.days * 1440), "m")


@dataclass(frozen=True)
class Schedule:
    """How the study `monitor` parts rows by their time, and which periods it judges."""

    column: str
    period: Length
    settle: Length
    since: str | None


def in_iso_form(text: object) -> datetime.datetime | None:
    """Read a setting such as 2026-03, 2026-03-01 or 2026-03-01T13:00+01:00, or give None."""
    if not re.match(r"\d{4}-\d\d", str(text)):
        return None
    try:
        return datetime.datetime.fromisoformat(re.sub(r"^\d{4}-\d\d$", r"\g<0>-01", str(text)))
    except ValueError:
        return None
