"""Hydra's key=value syntax, read into the settings of each point of a multirun."""

import functools
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from calsweep.config import keys, literal
from calsweep.config.literal import as_typed, written
from calsweep.core import limits
from calsweep.core.errors import InputError, without_secrets

_PATH_KEYS = ("data.path", "split.fit_path", "compare.baseline", "cluster.logs")


class Point(NamedTuple):
    settings: dict[str, Any]  # by dotted key
    swept: dict[str, Any]  # the values that tell this point from the others


def expand(overrides: Sequence[str], multirun: bool, from_file: dict[str, Any]) -> list[Point]:
    """Make a point of each combination of swept values. A later override replaces an earlier."""
    values: dict[str, list[Any]] = {}
    swept: dict[str, bool] = {}
    for text in overrides:
        key, choices, sweeps = _read(text, multirun)
        values.pop(key, None)
        values[key], swept[key] = choices, sweeps
    count = math.prod(map(len, values.values()))
    limits.enforce(count, limits.JOBS, "Points in the multirun", "Lists share a job: key=[a,b].")
    points = []
    for row in itertools.product(*values.values()):
        chosen = dict(zip(values, row, strict=True))
        varied = literal.map_texts(without_secrets, {k: chosen[k] for k in chosen if swept[k]})
        points.append(Point(keys.flatten(chosen, earlier=from_file), varied))
    return points


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _parse(text: str) -> Override:
    return _parser().parse_overrides([text])[0]


def _read(text: str, multirun: bool) -> tuple[str, list[Any], bool]:
    """Read an override into its key, its values, and whether it sweeps over them."""
    key, equals, value = text.partition("=")
    if not equals or key.startswith("~"):
        raise InputError(f"Cannot read the override {text!r}. Write key=value, or key=null.")
    key = keys.known(key.lstrip("+"))
    if key in _PATH_KEYS and os.path.exists(value):
        return key, [literal.escaped(value)], False
    try:
        override = _parse(f"{key}={value}")
    except HydraException:
        return key, *_read_unquoted(text, value, multirun and key not in _PATH_KEYS)
    if not override.is_sweep_override():
        if key in _PATH_KEYS and isinstance(override.value(), int | float | dict):
            return key, [value], False
        return key, [as_typed(override.value(), _written(value), key)], False
    if not multirun:
        if key in _PATH_KEYS:
            return key, [value], False
        raise InputError(
            f"{text!r} has several values. Add -m for a job with each, write a list as "
            f"{key}=[a,b] for one job, or quote a value that holds a comma."
        )
    try:
        choices = list(itertools.islice(override.sweep_string_iterator(), limits.JOBS + 1))
    except (HydraException, AssertionError):
        choices = []
    if not 0 < len(choices) <= limits.JOBS:
        raise InputError(f"{text!r} must list from 1 to {limits.JOBS:,} values, as a,b or range().")
    values = [_parse(f"{key}={choice}").value() for choice in choices]
    is_listed = "(" not in value  # and not range() or another function
    return key, as_typed(values, _written(f"[{value}]") if is_listed else None, key), True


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
