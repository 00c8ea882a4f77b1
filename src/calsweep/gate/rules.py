"""Ceilings and floors, as `gate.epsilon` and `gate.rules` state them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from calsweep.config import schema
from calsweep.errors import InputError, listing, suggestion
from calsweep.keys.slices import Slice
from calsweep.metrics.estimate import MetricKey
from calsweep.results.schema import WHOLE

_KEYS = ("metric", "max", "min", "param", "slices")


class Rule(NamedTuple):
    metric: str
    side: str  # max or min
    bound: float
    param: float | None = None  # None for every one
    slices: tuple[str, ...] | None = None  # `all`, `column` or `column=value`; None for every one

    def covers(self, key: MetricKey) -> bool:
        return key.metric == self.metric and self.param in (None, key.param)

    def names_for(self, where: Slice) -> set[str | None]:
        """The entries of `slices` that take in this one."""
        names = {where.by, f"{where.by}={'null' if where.value is None else where.value}"}
        return {None} if self.slices is None else set(names.intersection(self.slices))

    def __str__(self) -> str:
        param = "" if self.param is None else f" at {self.param:g}"
        slices = "" if self.slices is None else f" on {', '.join(self.slices)}"
        return f"{self.metric}{param} {'≤' if self.side == 'max' else '≥'} {self.bound:g}{slices}"


def rules_of(settings: schema.Gate) -> list[Rule]:
    short = [] if settings.epsilon is None else [{"metric": "ece", "max": settings.epsilon}]
    return list(dict.fromkeys(rule for entry in short + settings.rules for rule in _read(entry)))


def _read(entry: Any) -> list[Rule]:
    def refuse(fault: str) -> InputError:
        return InputError(f"gate.rules: {entry!r} {fault}")

    if not isinstance(entry, Mapping) or not isinstance(entry.get("metric"), str):
        raise refuse(
            "is no rule. Write 'gate.rules=[{metric:ece,max:0.05}]', with quotes around any value "
            "that holds `=`."
        )
    for key in entry:
        if key not in _KEYS:
            raise refuse(f"has the key {key!r}.{suggestion(str(key), _KEYS)} Use {listing(_KEYS)}.")
    numbers = {key: entry[key] for key in ("max", "min", "param") if entry.get(key) is not None}
    for key, number in numbers.items():
        if type(number) not in (int, float) or not math.isfinite(number):
            raise refuse(f"needs a number as its {key}.")
    sides = [side for side in ("max", "min") if side in numbers]
    if not sides or numbers.get("min", -math.inf) > numbers.get("max", math.inf):
        raise refuse("needs a max, or a min, or both with min below max.")

    slices = entry.get("slices")
    if isinstance(slices, bool):
        slices = None if slices else WHOLE
    names = None if slices is None else tuple(slices) if isinstance(slices, list) else (slices,)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise refuse("needs slices such as all, subject or subject=law.")
    return [
        Rule(entry["metric"], side, numbers[side], numbers.get("param"), names) for side in sides
    ]
