"""Hydra's key=value syntax, with values that need no quotes."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException

from calsweep.config import keys, literal
from calsweep.config.documents import options_in
from calsweep.config.literal import as_typed, written
from calsweep.core import limits
from calsweep.core.errors import InputError

_PATH_KEYS = (
    "data.path",
    "data.labels_path",
    "split.fit_path",
    "compare.baseline",
    "cluster.logs",
    keys.RUN_DIR,
    keys.SWEEP_DIR,
)


class Given(NamedTuple):
    """An override, but for its key."""

    prefix: str  # + adds a key or a group, and ~ removes one
    values: list[Any]
    sweeps: bool = False
    is_group: bool = False


def read_all(
    overrides: Iterable[str], multirun: bool, options_of: Callable[[str], list[str] | None]
) -> dict[str, Given]:
    """Read overrides by their keys. A later one replaces an earlier."""
    given: dict[str, Given] = {}
    for text in overrides:
        prefixed, equals, value = text.partition("=")
        key = prefixed.lstrip("+~")
        prefix = prefixed.removesuffix(key)
        if not (key and (equals or prefix == "~")):
            raise InputError(f"Cannot read the override {text!r}. Write key=value, or key=null.")
        options = options_of(key)
        chooses = options is not None and not value.startswith("{")
        read_as = keys.SWEEP if chooses else keys.canonical(key)
        values, sweeps = _read(text, read_as, value if equals else "null", multirun, options or [])
        earlier = given.pop(key, None)
        if chooses and earlier and earlier.prefix == prefix == "+":
            both = itertools.product(earlier.values, values)
            values = [options_in(first) + options_in(second) for first, second in both]
            sweeps |= earlier.sweeps
        given[key] = Given(prefix, values, sweeps, chooses)
    return given


def combinations(given: Mapping[str, Given]) -> Iterator[dict[str, Given]]:
    """Yield the overrides with one value each, for every combination of their values."""
    count = math.prod(len(one.values) for one in given.values())
    limits.enforce(count, limits.JOBS, "Points in the multirun", "Lists share a job: key=[a,b].")
    for row in itertools.product(*(one.values for one in given.values())):
        pairs = zip(given.items(), row, strict=True)
        yield {key: one._replace(values=[value]) for (key, one), value in pairs}


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _parse(text: str) -> Override:
    return _parser().parse_overrides([text])[0]


def _read(
    text: str, key: str, value: str, multirun: bool, options: list[str]
) -> tuple[list[Any], bool]:
    """Read an override's values, and whether it sweeps over them."""
    may_be_path = key in _PATH_KEYS or (
        key != keys.SWEEP and keys.is_variable(key) and "," in value
    )
    if may_be_path and os.path.exists(value):
        return [literal.escaped(value)], False
    try:
        override = _parse(f"key={value}")
    except HydraException:
        return _read_unquoted(text, value, multirun and key not in _PATH_KEYS)
    if not override.is_sweep_override():
        if key in _PATH_KEYS and isinstance(override.value(), int | float | dict):
            return [value], False
        return [as_typed(override.value(), _written(value), key)], False
    if not multirun:
        if key in _PATH_KEYS:
            return [value], False
        raise InputError(
            f"{text!r} has several values. Add -m for a job with each, write a list as "
            f"{text.partition('=')[0]}=[a,b] for one job, or quote a value that holds a comma."
        )
    try:
        glob = override.value()
        every = glob.filter(options) if isinstance(glob, Glob) else override.sweep_string_iterator()
        choices = list(itertools.islice(every, limits.JOBS + 1))
    except (HydraException, AssertionError):
        choices = []
    if not 0 < len(choices) <= limits.JOBS:
        raise InputError(f"{text!r} must list from 1 to {limits.JOBS:,} values, as a,b or range().")
    values = [_parse(f"key={choice}").value() for choice in choices]
    is_listed = "(" not in value  # and not range() or another function
    return as_typed(values, _written(f"[{value}]") if is_listed else None, key), True


def _written(value: str) -> Any:
    """Read a value as `written` does. Hydra's {a:1} is YAML once a space follows each colon."""
    return written(value.replace(":", ": ") if "{" in value else value)


def _read_unquoted(text: str, value: str, may_sweep: bool) -> tuple[list[Any], bool]:
    """Read a value that Hydra would need quoted, as the shell has usually removed the quotes."""
    if not may_sweep and not value.startswith(("[", "'", '"')):
        return [value], False
    try:
        choices = yaml.safe_load(f"[{value}]")
    except yaml.YAMLError:
        choices = []
    if len(choices) != 1 and not (choices and may_sweep):
        raise InputError(f"Cannot read the value of {text!r}. Check its brackets and quotes.")
    return choices, len(choices) > 1
