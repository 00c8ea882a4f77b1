"""From overrides and the user's configs to a checked config for each point of a multirun.

Hydra composes what the user has chosen, and the overrides go over that. The result is then laid on
the typed defaults, where interpolations are resolved.
"""

import dataclasses
import functools
import os
import pickle
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calsweep.config import keys, literal
from calsweep.config.documents import options_in
from calsweep.config.groups import PACKAGED, Composed, Composer, OwnConfigs, packaged_composer
from calsweep.config.keys import ROLES
from calsweep.config.points import points_of
from calsweep.config.validate import check_entries, validated
from calsweep.config.ways import WAY, settings_by_way
from calsweep.core.errors import InputError, listing, require
from calsweep.core.settings import Config, Origins

# Hydra's parsers share their caches, and OmegaConf changes a config for a moment to merge it.
_LOCK = threading.RLock()

NO_GRID = f"{keys.GRID} makes several jobs, which only `run` can. Leave it out."
_RUNTIME = re.compile(r"(?<!\\)\$\{hydra:runtime\.(cwd|choices\.([\w/@.-]+))\}")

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
    variants = []
    for (settings, typed, _, choices), swept in _points(overrides, own, multirun):
        origins = Origins(typed=frozenset(typed))
        if role:
            origins = origins._replace(role_is_argument=f"data.{role}" not in typed)
            argument = keys.flatten({f"data.{role}": role})
            settings = keys.laid_over(settings, argument)
            origins = origins._replace(typed=frozenset(keys.laid_over(typed, argument)))
        settings = _with_plain_texts(settings, choices, columns)
        config, hydra = _resolve(settings, origins, carried)
        if not config.ways:
            variants.append(Variant(validated(config), swept, config, hydra))
            continue
        for name, of_way in _by_way(config, settings, origins, carried).items():
            variants.append(Variant(of_way, swept | {WAY: name}, config, hydra))
    return variants


def drafts(
    overrides: Sequence[str], own: OwnConfigs, multirun: bool, carried: Carried, columns: Columns
) -> list[Config]:
    """Compose each point as `compose` does, but allow it to lack what a job would need."""
    configs = []
    for (settings, typed, _, choices), _ in _points(overrides, own, multirun):
        settings = _with_plain_texts(settings, choices, columns)
        config, _ = _resolve(settings, Origins(typed=frozenset(typed)), carried)
        check_entries(config)
        configs.append(config)
    return configs


def _points(
    overrides: Sequence[str], own: OwnConfigs, multirun: bool
) -> list[tuple[Composed, dict[str, Any]]]:
    with _LOCK:
        if not any(map(OmegaConf.has_resolver, ("now", "hydra", "python_version"))):
            setup_globals()
        composer = Composer(own) if any(own) else packaged_composer()
        return list(points_of(overrides, multirun, composer))


def _by_way(
    config: Config, settings: dict[str, Any], origins: Origins, carried: Carried
) -> dict[str, Config]:
    """Make a checked config for each of `ways`, with the baseline's in the others."""
    configs = {}
    for name, own in settings_by_way(config):
        own = literal.map_texts(literal.escaped, own)  # they have been resolved
        typed = keys.laid_over(
            dict.fromkeys(origins.typed), {k: v for k, v in own.items() if k != "metrics"}
        )
        of_way = Origins(typed=frozenset(typed))
        configs[name] = validated(_resolve(keys.laid_over(settings, own), of_way, carried)[0])
    baseline = configs.get(str(next(iter(configs.values())).compare.baseline))
    return {
        name: own if own is baseline else dataclasses.replace(own, baseline_way=baseline)
        for name, own in configs.items()
    }


def compose_one(overrides: Sequence[str] = (), **options: Any) -> Config:
    """Compose a single config. The options are those of `compose`."""
    first, *others = compose(overrides, **options)
    if others:
        raise InputError(NO_GRID)
    return first.config


def _with_plain_texts(
    settings: dict[str, Any], choices: Mapping[str, Any], columns: Columns
) -> dict[str, Any]:
    """Keep `${` and `???` as they are in the names of existing files and columns. Outside an app,
    fill in what Hydra would know of its run."""
    if settings.get("data.path") == [literal.MISSING] and not os.path.exists(literal.MISSING):
        settings = settings | {"data.path": None}  # PATH will do, and its lack has a message
    paths = tuple(map(literal.unescaped, options_in(settings.get("data.path"))))

    def of_runtime(match: re.Match[str]) -> str:
        value = choices.get(match[2]) if match[2] else os.getcwd()
        return match[0] if value is None or HydraConfig.initialized() else literal.escaped(value)

    def plain(text: str) -> str:
        is_special = "${" in text or text == literal.MISSING
        if is_special and (os.path.exists(text) or text in columns(paths)):
            return literal.hidden(literal.escaped(text))
        return _RUNTIME.sub(of_runtime, text)

    return dict(literal.map_texts(plain, settings))


def _resolve(
    settings: dict[str, Any], origins: Origins, carried: Carried
) -> tuple[Config, dict[str, Any]]:
    """Make the config, with what its sources carry, and give the settings under `hydra` too."""
    typed = origins.typed & keys.TYPES.keys()
    config, changed, hydra = _on_defaults(settings)
    removed = {key[1:] for key in origins.typed if key.startswith("~")}
    chosen = frozenset({*typed, *removed, *changed - {"studies"}})
    chosen |= ROLES if any(settings.get(key) for key in ROLES) else set()
    chosen |= {"data.prediction"} if any(map(settings.get, keys.ANSWERING_ROLES)) else set()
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

    def resolved(key: str) -> Any:
        value = OmegaConf.select(composed, key, throw_on_missing=True)
        if not OmegaConf.is_config(value):
            return value
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)

    try:
        for key, value in settings.items():
            value = value if keys.is_interpolation(value) else keys.shaped(key, value)
            OmegaConf.update(composed, key, value, merge=False, force_add=key not in keys.TYPES)
        for key in [key for key in settings if not (keys.is_variable(key) or key == keys.GRID)]:
            if keys.is_interpolation(settings[key]) and key not in keys.MAPPINGS:  # to type it
                value = literal.map_texts(literal.escaped, keys.shaped(key, resolved(key)))
                OmegaConf.update(composed, key, value, merge=False, force_add=key not in keys.TYPES)
            values[key] = resolved(key)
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
