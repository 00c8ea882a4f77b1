"""Settings by their dotted keys: which exist, and the shape that each value must have."""

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from calsweep.config.schema import Config
from calsweep.errors import InputError, listing, suggestion

SWEEP = "sweep"  # the config group of ready sweeps


def _leaves(section: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(section):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        elif not field.metadata:
            yield prefix + field.name, field.type


TYPES: dict[str, Any] = dict(_leaves(Config))
_SECTIONS = {key.partition(".")[0] for key in TYPES if "." in key}


def check_known(key: str) -> None:
    if key in TYPES or key in _SECTIONS or key == SWEEP:
        return
    by_last_word = [known for known in TYPES if known.split(".")[-1] == key.split(".")[-1]]
    hint = f" Did you mean {by_last_word[0]!r}?" if len(by_last_word) == 1 else ""
    section, _, name = key.rpartition(".")
    siblings = [known.removeprefix(f"{section}.") for known in TYPES if known.startswith(section)]
    if not hint and section in _SECTIONS and (near := suggestion(name, siblings)):
        hint = near.replace("'", f"'{section}.", 1)
    hint = hint or suggestion(key, [*TYPES, *_SECTIONS, SWEEP])
    raise InputError(f"Unknown key {key!r}.{hint or f' The keys are {listing(TYPES, 100)}.'}")


def flatten(settings: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys, with single values made lists where due."""
    flat = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        check_known(key)
        if key not in _SECTIONS:
            flat[key] = _shaped(value, TYPES.get(key))
        elif isinstance(value, Mapping):
            flat.update(flatten(value, f"{key}."))
        elif value is not None:
            inner = [known for known in TYPES if known.startswith(f"{key}.")]
            raise InputError(f"{key!r} is a section, not a value. Set one of {listing(inner)}.")
    return flat


def _shaped(value: Any, annotation: Any) -> Any:
    optional = type(None) in typing.get_args(annotation)
    kind = typing.get_args(annotation)[0] if optional else annotation
    if typing.get_origin(kind) is not list or (value is None and optional):
        return value
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [_shaped(item, typing.get_args(kind)[0]) for item in items]


def value_of(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def as_dict(config: Config) -> dict[str, Any]:
    """The settings as they would stand in a YAML file."""
    keys = {key.partition(".")[0] for key in TYPES}
    return {name: value for name, value in dataclasses.asdict(config).items() if name in keys}
