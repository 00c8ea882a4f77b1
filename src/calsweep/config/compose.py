"""From overrides and the user's configs to a checked config for each point of a multirun.

Hydra composes what the user has chosen, and the overrides go over that. The result is then laid on
the typed defaults, where interpolations are resolved.
"""

import dataclasses
import functools
import json
import os
import pickle
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calsweep.config import keys, literal
from calsweep.config.groups import PACKAGED, Composed, Composer, OwnConfigs, packaged_composer
from calsweep.config.keys import ROLES
from calsweep.config.overrides import Given, combinations, read_all
from calsweep.config.validate import validated
from calsweep.core import limits
from calsweep.core.errors import InputError, listing, require, without_secrets
from calsweep.core.settings import Config, Origins

# Hydra's parsers share their caches, and OmegaConf changes a config for a moment to merge it.
_LOCK = threading.RLock()

# Given data.path and the keys that are chosen already: the settings that the sources bring.
Carried = Callable[[tuple[str, ...], frozenset[str]], dict[str, Any]]
# Given data.path: the names of the sources' columns.
Columns = Callable[[tuple[str, ...]], Collection[str]]


class Variant(NamedTuple):
    config: Config
    swept: dict[str, Any]  # the values that tell it from the others
    as_composed: Config  # before its studies and gate added what they need
    hydra: dict[str, Any]  # the settings under `hydra`, by dotted key


def compose(
    overrides: Sequence[str],
    own: OwnConfigs = OwnConfigs(),
    multirun: bool = False,
    carried: Carried = lambda _paths, _chosen: {},
    columns: Columns = lambda _paths: (),
    role: str | None = None,
) -> list[Variant]:
    """Compose each point of the multirun, or just one. `role` names an argument of predictions."""
    with _LOCK:
        if not any(map(OmegaConf.has_resolver, ("now", "hydra", "python_version"))):
            setup_globals()
        composer = Composer(own) if any(own) else packaged_composer()
        points = list(_points(overrides, multirun, composer))
    variants = []
    for (settings, typed, _), swept in points:
        origins = Origins(typed=frozenset(typed))
        if role:
            origins = origins._replace(role_is_argument=f"data.{role}" not in typed)
            argument = keys.flatten({f"data.{role}": role})
            settings = keys.laid_over(settings, argument)
            origins = origins._replace(typed=frozenset(keys.laid_over(typed, argument)))
        config, hydra = _resolve(_with_names_kept(settings, columns), origins, carried)
        variants.append(Variant(validated(config), swept, config, hydra))
    return variants


def compose_one(overrides: Sequence[str] = (), **options: Any) -> Config:
    """Compose a single config. The options are those of `compose`."""
    first, *others = compose(overrides, **options)
    if others:
        raise InputError(f"{keys.GRID} makes several jobs, which only `run` can. Leave it out.")
    return first.config


def _points(
    overrides: Sequence[str], multirun: bool, composer: Composer
) -> Iterator[tuple[Composed, dict[str, Any]]]:
    """Yield the settings of each point, with its swept values."""
    read = functools.partial(read_all, options_of=composer.options_of)
    single = [text for text in overrides if not re.search("[,(]", text)]
    multirun = multirun or _hydras_settings(read(single, False), composer)[0] == "MULTIRUN"
    given, count = read(overrides, multirun), 0
    # Each option of a group may bring a grid of its own. Overrides replace its entries.
    for options in combinations({key: one for key, one in given.items() if one.is_group}):
        mode, grid = _hydras_settings(given | options, composer)
        of_grid = read((f"{key}={value}" for key, value in grid.items() if mode != "RUN"), True)
        for point in combinations(of_grid | given | options):
            limits.enforce(count := count + 1, limits.JOBS, "Points in the multirun", "Split it.")
            swept = {keys.canonical(key): one.values[0] for key, one in point.items() if one.sweeps}
            composed = _overridden(point, composer)
            _require_references(composed, composer)
            yield composed, literal.map_texts(without_secrets, swept)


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
    """Compose with a point's options of groups, and apply its other overrides."""
    by_use: tuple[dict[str, Any], ...] = {}, {}, {}, {}
    chosen, added, values, removed = by_use
    for key, (prefix, (value, *_), _, is_group) in point.items():
        if is_group:
            option = None if prefix == "~" or value is None else _as_names(value)
            (added if prefix == "+" else chosen)[key] = option
        else:
            (removed if prefix == "~" else values)[key] = value
    settings, typed, texts = composer.compose(chosen, added)
    settings, typed = dict(settings), dict(typed)
    for key, value in removed.items():
        typed |= dict.fromkeys(_remove(settings, keys.canonical(key), value))
    flat = keys.flatten(values, earlier=settings)
    for key in filter(keys.is_variable, flat.keys() & point.keys() - settings.keys()):
        if not point[key].prefix and "." in key:  # as in Hydra, a new one needs its +
            raise keys.unknown(key, settings)
    typed = keys.laid_over(typed, flat) | dict.fromkeys(flat)
    if keys.LAUNCHER in settings:
        typed.setdefault(keys.LAUNCHER, None)
    return Composed(keys.laid_over(settings, flat), typed, [*texts, json.dumps(flat, default=str)])


def _as_names(option: Any) -> str | list[str]:
    return list(map(str, option)) if isinstance(option, list) else str(option)


def _remove(settings: dict[str, Any], key: str, value: Any) -> list[str]:
    """Take out a key, a section or an entry, so that its default holds. Give the keys affected."""
    if mapping := keys.mapping_of(key):
        entries, entry = dict(settings.get(mapping, {})), key.removeprefix(f"{mapping}.")
        if entry not in entries:
            raise InputError(f"~{key}: {mapping} has only {listing(entries)}.")
        del entries[entry]
        settings[mapping] = entries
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
    referred = set(re.findall(r"\$\{\s*\.*([\w-]+)", " ".join(composed.texts)))
    for key in filter(keys.is_variable, [*composed.typed, *composed.settings]):
        name, _, within = key.partition(".")
        document = composed.typed.get(key)
        if name in referred or key not in composed.settings:
            continue
        if document and within and composer.is_group(name):
            raise document.error(
                f"Its keys are under `{name}`, to which nothing refers. If they are settings, "
                "begin the file with the line `# @package _global_`."
            )
        error = keys.unknown(key, composer.groups())
        raise document.error(error) if document else error


def _with_names_kept(settings: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Escape `${` in the names of existing files and columns, to prevent interpolation."""
    paths = tuple(map(literal.unescaped, map(str, settings.get("data.path") or ())))

    def kept(text: str) -> str:
        is_name = "${" in text and (os.path.exists(text) or text in columns(paths))
        return literal.escaped(text) if is_name else text

    return dict(literal.map_texts(kept, settings))


def _resolve(
    settings: dict[str, Any], origins: Origins, carried: Carried
) -> tuple[Config, dict[str, Any]]:
    """Make the config, with what its sources carry, and give the settings under `hydra` too."""
    typed = origins.typed & keys.TYPES.keys()
    config, changed, hydra = _on_defaults(settings)
    removed = {key[1:] for key in origins.typed if key.startswith("~")}
    chosen = frozenset({*typed, *removed, *changed - {"studies"}})
    chosen |= ROLES if any(settings.get(key) for key in ROLES) else set()
    if brought := keys.flatten(carried(tuple(config.data.path or ()), chosen)):
        if "studies" in brought:  # a preset's are added to them
            brought["studies"] = [*brought["studies"], *config.studies]
        config, changed, hydra = _on_defaults(settings | brought)
    origins = origins._replace(typed=typed, changed=frozenset(changed))
    return dataclasses.replace(config, origins=origins), hydra


def _on_defaults(settings: dict[str, Any]) -> tuple[Config, set[str], dict[str, Any]]:
    """Type and resolve the settings. Give the config, the keys that are not at their defaults,
    and the settings under `hydra`."""
    with _LOCK:
        pickled, defaults = _defaults(str(settings.get(keys.LAUNCHER, "none")))
        composed, key, values = pickle.loads(pickled), "", {}
    try:
        for key, value in settings.items():
            value = literal.map_texts(literal.hidden, value)
            OmegaConf.update(composed, key, value, merge=False, force_add=key not in keys.TYPES)
        for key in settings:
            if not (keys.is_variable(key) or key == keys.GRID):
                value = OmegaConf.select(composed, key)
                is_nested = OmegaConf.is_config(value)
                values[key] = OmegaConf.to_container(value, resolve=True) if is_nested else value
    except OmegaConfBaseException as error:
        raise InputError(f"{key}: {str(error).splitlines()[0]}.") from None
    values = literal.map_texts(literal.shown, values)
    hydra = {key: values.pop(key, settings[key]) for key in keys.HYDRA if key in settings}
    changed = {key for key in values if values[key] != keys.value_of(defaults, key)}
    return keys.with_values(defaults, values), changed, hydra


@functools.cache
def _defaults(launcher: str) -> tuple[bytes, Config]:
    """Load the defaults under a launcher: typed for OmegaConf, and as a dataclass.

    The first is pickled, as loading it is five times as fast as a deep copy.
    """
    files = {file.stem: file for file in sorted(Path(PACKAGED, keys.CLUSTER).glob("*.yaml"))}
    require(launcher in files, keys.LAUNCHER, f"be one of {listing(files)}")
    typed: DictConfig = OmegaConf.structured(keys.ConfigWithStudies)
    for node in typed, *map(typed._get_node, keys.SECTIONS):
        OmegaConf.set_readonly(cast(DictConfig, node), False)  # as it comes, it is frozen too
    defaults = OmegaConf.load(Path(PACKAGED, "config.yaml"))
    composed = OmegaConf.merge(typed, defaults, {keys.CLUSTER: OmegaConf.load(files[launcher])})
    return pickle.dumps(composed), cast(Config, OmegaConf.to_object(composed))
