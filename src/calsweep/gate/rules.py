"""Ceilings, floors and margins to a baseline, as `gate.epsilon` and `gate.rules` state them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from calsweep.core.errors import InputError, listing, suggestion
from calsweep.core.needs import Traits
from calsweep.core.settings import GateSettings
from calsweep.data.keys.slices import Slice
from calsweep.io.results.schema import WHOLE
from calsweep.stats.metrics.estimate import MetricKey

WORSE_BY = "worse_by"
POOLED_ECE = "pooled_ece"

_SIDES = "max", "min", WORSE_BY
_KEYS = "metric", *_SIDES, "param", "slices"


class Rule(NamedTuple):
    metric: str
    side: str  # max, min or worse_by
    bound: float
    param: float | None = None  # None for every one
    slices: tuple[str, ...] | None = None  # `all`, `column` or `column=value`; None for every one
    only_fails: bool = False  # whether a check that is not shown to fail is skipped

    def covers(self, key: MetricKey) -> bool:
        return key.metric == self.metric and self.param in (None, key.param)

    def names_for(self, where: Slice) -> set[str | None]:
        """Return the entries of `slices` that take in this slice."""
        names = {where.by, f"{where.by}={'null' if where.value is None else where.value}"}
        return {None} if self.slices is None else set(names.intersection(self.slices))

    @property
    def is_ece_ceiling(self) -> bool:
        return (self.metric, self.side) == ("ece", "max")

    def can_pool(self, where: Slice, traits: Traits) -> bool:
        """Whether it judges the mean over that slicing, and does not single this slice out."""
        names = self.names_for(where)
        has_mean = traits.is_mean and (self.slices is None or WHOLE in self.slices)
        is_among_others = not where.is_whole and names in ({None}, {where.by})
        return is_among_others and (self.is_ece_ceiling or has_mean)

    def __str__(self) -> str:
        param = "" if self.param is None else f" at {self.param:g}"
        slices = "" if self.slices is None else f" on {', '.join(self.slices)}"
        return f"{self.metric}{param} {demand(self.side, self.bound)}{slices}"


class Gate(NamedTuple):
    """The gate of a job's plan. See conf/config.yaml for the members that are settings."""

    epsilon: float | None
    calibrator: str
    min_units: int
    is_pooled: bool
    looks_often: bool
    rules: tuple[Rule, ...]
    # These fail or pass, and need no more rows. They bind only beside rules, and a rule on the
    # metric of one takes its place.
    alarms: tuple[Rule, ...] = ()

    @classmethod
    def of(cls, settings: GateSettings, looks_often: bool) -> "Gate":
        rules, is_pooled = tuple(rules_of(settings)), settings.slices == "pooled"
        return cls(
            settings.epsilon, settings.calibrator, settings.min_units, is_pooled, looks_often, rules
        )

    @property
    def is_set(self) -> bool:
        return bool(self.rules)


class Ruling(NamedTuple):
    """A binding verdict that is given outright, as it needs no interval."""

    where: Slice
    rule: Rule
    verdict: str
    value: float | None = None


def demand(side: str, bound: float) -> str:
    return {"max": "≤", "min": "≥", WORSE_BY: "worse by ≤"}[side] + f" {bound:g}"


def has_margins(rules: Iterable[Rule]) -> bool:
    return any(rule.side == WORSE_BY for rule in rules)


def rules_of(settings: GateSettings) -> list[Rule]:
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
    numbers = {key: entry[key] for key in (*_SIDES, "param") if entry.get(key) is not None}
    for key, number in numbers.items():
        if type(number) not in (int, float) or not math.isfinite(number):
            raise refuse(f"needs a number as its {key}.")
    sides = [side for side in _SIDES if side in numbers]
    if not sides or numbers.get("min", -math.inf) > numbers.get("max", math.inf):
        raise refuse("needs a max, or a min, or both with min below max, or a worse_by.")
    if numbers.get(WORSE_BY, 0) < 0:
        raise refuse("needs a worse_by of 0 or more, also for a metric where higher is better.")

    slices = entry.get("slices")
    if isinstance(slices, bool):
        slices = None if slices else WHOLE
    names = None if slices is None else tuple(slices) if isinstance(slices, list) else (slices,)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise refuse("needs slices such as all, subject or subject=law.")
    param = numbers.get("param")
    return [Rule(entry["metric"], side, numbers[side], param, names) for side in sides]
