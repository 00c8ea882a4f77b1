"""The points of a multirun: what Hydra composes, under each combination of overrides and grid."""

import copy
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from calsweep.config import keys, literal
from calsweep.config.documents import options_in
from calsweep.config.groups import Composed, Composer
from calsweep.config.overrides import Given, combinations, read_all
from calsweep.core import limits
from calsweep.core.errors import InputError, listing, require, without_secrets

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*|hydra:runtime\.choices)?\.*([\w.-]+)")


def points_of(
    overrides: Sequence[str], multirun: bool, composer: Composer
) -> Iterator[tuple[Composed, dict[str, Any]]]:
    """Yield the settings of each point, with its swept values."""
    single = [text for text in overrides if not re.search("[,(]", text)]
    mode, _ = _hydras_settings(read_all(single, False, composer.options_of), composer)
    given = read_all(overrides, multirun or mode == "MULTIRUN", composer.options_of)
    for count, point in enumerate(_with_grids(given, composer), 1):
        limits.enforce(count, limits.JOBS, "Points in the multirun", "Split it.")
        swept = {keys.canonical(key): one.values[0] for key, one in point.items() if one.sweeps}
        composed = _overridden(point, composer)
        _require_references(composed, composer)
        yield composed, literal.map_texts(without_secrets, swept)


def _with_grids(given: dict[str, Given], composer: Composer) -> Iterator[dict[str, Given]]:
    """Yield every combination of the overrides, and of what they leave of the grid."""
    sections = {key: one.values[0] for key, one in given.items() if isinstance(one.values[0], dict)}
    removed = tuple(f"{key}." for key, one in given.items() if one.prefix == "~")
    replaced = {*given, *keys.flatten(sections)}
    for options in combinations({key: one for key, one in given.items() if one.is_group}):
        mode, params = _hydras_settings(given | options, composer)
        texts = (f"{key}={value}" for key, value in params.items() if mode != "RUN")
        grid = read_all(texts, True, composer.options_of)
        grid = {k: grid[k] for k in grid if k not in replaced and not k.startswith(removed)}
        if groups := {key: one for key, one in grid.items() if one.is_group}:
            yield from _with_grids(groups | given | options, composer)  # they may bring more
        else:
            yield from combinations(grid | given | options)


def _hydras_settings(given: Mapping[str, Given], composer: Composer) -> tuple[Any, dict[str, Any]]:
    """Give hydra.mode and the grid, whose values are as on the command line."""
    deciding = {key: one for key, one in given.items() if one.is_group or key.startswith("hydra")}
    settings = _overridden(deciding, composer).settings
    mode, grid = settings.get(keys.MODE), settings.get(keys.GRID, {})
    require(mode in (None, "RUN", "MULTIRUN"), keys.MODE, "be RUN or MULTIRUN")
    require(isinstance(grid, dict), keys.GRID, "be written out")
    as_text = functools.partial(json.dumps, ensure_ascii=False)
    return mode, {key: one if isinstance(one, str) else as_text(one) for key, one in grid.items()}


def _overridden(point: Mapping[str, Given], composer: Composer) -> Composed:
    """Compose with a point's options of groups, and apply its other overrides in order."""
    (settings, typed, texts, choices), others = _with_groups(point, composer)
    settings, typed, texts = dict(settings), dict(typed), list(texts)
    for removes, run in itertools.groupby(others, lambda key: point[key].prefix == "~"):
        values = {key: point[key].values[0] for key in run}
        if removes:
            for key, value in values.items():
                typed |= dict.fromkeys(_remove(settings, keys.canonical(key), value))
            continue
        flat = keys.flatten(values, earlier=settings)
        for key in filter(keys.is_variable, flat.keys() & values.keys() - settings.keys()):
            if not point[key].prefix and "." in key:  # as in Hydra, a new one needs its +
                raise keys.unknown(key, settings)
        settings = keys.laid_over(settings, flat)
        typed = keys.laid_over(typed, flat) | dict.fromkeys(flat)
        texts.append(json.dumps(flat, default=str))
    if keys.LAUNCHER in settings:
        typed.setdefault(keys.LAUNCHER, None)
    return Composed(settings, typed, texts, choices)


def _with_groups(point: Mapping[str, Given], composer: Composer) -> tuple[Composed, list[str]]:
    """Compose with the overrides that choose, add or remove groups. List the others' keys."""
    chosen: dict[str, Any] = {}
    added: dict[str, Any] = {}
    for key, (prefix, (value, *_), _, is_group) in point.items():
        if is_group and prefix != "~":
            names = options_in(value)
            option: Any = names[0] if len(names) == 1 else names or None
            (added if prefix == "+" else chosen)[key] = option
    for key, (prefix, (value, *_), _, is_group) in point.items():
        if is_group and prefix == "~":
            option = composer.compose(chosen, added).choices.get(key)
            if value is not None and options_in(value) != options_in(option):
                raise InputError(f"~{key}={value}: that is not its option. Write ~{key}.")
            if option or key not in keys.SECTIONS or key == keys.CLUSTER:  # or else its keys go
                chosen[key] = None
    return composer.compose(chosen, added), [key for key in point if key not in chosen | added]


def _remove(settings: dict[str, Any], key: str, value: Any) -> list[str]:
    """Take out a key, a section or an entry, so that its default holds. Give the keys affected."""
    if mapping := keys.mapping_of(key):
        entries = settings[mapping] = copy.deepcopy(settings.get(mapping, {}))
        entry = key.removeprefix(f"{mapping}.")
        outer, _, inner = entry.partition(".")
        if entry not in entries and inner and isinstance(entries.get(outer), dict):
            entries, entry = entries[outer], inner
        if entry not in entries:
            raise InputError(
                f"~{key}: {key.removesuffix(f'.{entry}')} has only {listing(entries)}."
            )
        del entries[entry]
        return []
    known = dict.fromkeys([*keys.TYPES, *keys.HYDRA, *settings])
    if not (within := [one for one in known if f"{one}.".startswith(f"{key}.")]):
        raise keys.unknown(key)
    if value is not None and keys.flatten({key: value}) != {key: settings.get(key)}:
        raise InputError(f"~{key}={value}: that is not its value. Write ~{key}, or key=null.")
    for one in within:
        settings.pop(one, None)
    return [f"~{one}" for one in within]


def _require_references(composed: Composed, composer: Composer) -> None:
    """Refuse a key that is no setting, unless an interpolation refers to it as a variable."""
    referred = set(_REFERENCE.findall(" ".join(composed.texts)))
    names = {path.partition(".")[0] for path in referred}
    for key in filter(keys.is_variable, [*composed.typed, *composed.settings]):
        name, _, within = key.partition(".")
        document = composed.typed.get(key)
        is_plain_word = "." not in within and name not in ("experiment", keys.SWEEP)
        may_lack_header = within in keys.TYPES and not is_plain_word
        is_used = key in referred or (name in names and not may_lack_header)
        if is_used or key not in composed.settings:
            continue
        if document and within and composer.is_group(name):
            raise document.error(
                f"Nothing refers to its key {key!r}. If it holds settings, begin the file with the "
                "line `# @package _global_`."
            )
        error = keys.unknown(key, composer.groups())
        raise document.error(error) if document else error
