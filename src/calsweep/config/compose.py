"""Merge settings over the defaults: a preset, then the user's file, then overrides.

OmegaConf merges conf/'s files as Hydra would. Hydra's own composition needs its process-wide state,
which may belong to the caller's app.
"""

import dataclasses
import datetime
import functools
import importlib.resources
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calsweep.config import keys, literal
from calsweep.config.keys import ROLES
from calsweep.config.literal import as_typed, written
from calsweep.config.overrides import expand
from calsweep.config.validate import validated
from calsweep.core.errors import InputError, listing
from calsweep.core.settings import Config, Origins

_PACKAGE = "calsweep.conf"
# Hydra's parsers share their caches, and OmegaConf changes a config for a moment to merge it.
_LOCK = threading.RLock()

# Given data.path and the keys that are chosen already: the settings that the sources bring.
Carried = Callable[[tuple[str, ...], frozenset[str]], dict[str, Any]]
# Given data.path: the names of the sources' columns.
Columns = Callable[[tuple[str, ...]], Collection[str]]


class Variant(NamedTuple):
    config: Config
    swept: dict[str, Any]  # the values that -m gave it


def compose(
    overrides: Sequence[str],
    files: Sequence[str | os.PathLike[str]] = (),
    multirun: bool = False,
    carried: Carried = lambda _paths, _chosen: {},
    columns: Columns = lambda _paths: (),
) -> list[Variant]:
    """Compose a checked config for each point of the multirun, or just one."""
    from_file: dict[str, Any] = {}
    for file in files:
        settings = _read_file(Path(file), from_file)
        earlier = from_file.get(keys.SWEEP)
        if earlier and settings.get(keys.SWEEP, earlier) != earlier:
            raise InputError(
                f"{file}: its preset would drop that of an earlier file, sweep={earlier}. Keep "
                "one, and write out the other's settings."
            )
        from_file = _laid_over(from_file, settings)
    with _LOCK:
        _register_missing_resolvers()
        points = expand(overrides, multirun, from_file)
    variants = []
    for point in points:
        settings = _with_names_kept(_laid_over(from_file, point.settings), columns)
        variants.append(Variant(_resolve(settings, carried), point.swept))
    return variants


def _register_missing_resolvers() -> None:
    """Provide Hydra's ${now:...} and ${python_version:...}, unless the caller has these names."""
    if not OmegaConf.has_resolver("now"):
        OmegaConf.register_new_resolver(
            "now", lambda pattern: datetime.datetime.now().strftime(pattern), use_cache=True
        )
    if not OmegaConf.has_resolver("python_version"):
        levels = enumerate(("major", "minor", "micro"), 1)
        versions = {level: ".".join(map(str, sys.version_info[:parts])) for parts, level in levels}
        OmegaConf.register_new_resolver("python_version", lambda level="minor": versions.get(level))


def _laid_over(from_file: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge two layers of settings. A later choice of a prediction column sets aside an earlier."""
    chooses = any(overrides.get(key) for key in ROLES)
    kept = {key: value for key, value in from_file.items() if not (chooses and key in ROLES)}
    return kept | overrides


def _with_names_kept(settings: dict[str, Any], columns: Columns) -> dict[str, Any]:
    """Escape `${` in the names of existing files and columns, to prevent interpolation."""
    paths = tuple(map(literal.unescaped, map(str, settings.get("data.path") or ())))

    def kept(text: str) -> str:
        is_name = "${" in text and (os.path.exists(text) or text in columns(paths))
        return literal.escaped(text) if is_name else text

    return dict(literal.map_texts(kept, settings))


def choices(group: str) -> list[str]:
    files = (importlib.resources.files(_PACKAGE) / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def _read_file(path: Path, earlier: dict[str, Any]) -> dict[str, Any]:
    try:
        # As bytes, so that YAML's own rules find the encoding.
        content = path.read_bytes()
        loaded = OmegaConf.load(io.BytesIO(content))
        if not isinstance(loaded, DictConfig):
            raise InputError("It must hold keys and values, such as `metrics: [ece]`.")
        nested = as_typed(OmegaConf.to_container(loaded), written(content))
        settings = keys.flatten(nested, earlier=earlier)
        for key in keys.MAPPINGS.keys() & settings.keys() & earlier.keys():
            if isinstance(settings[key], dict) and isinstance(earlier[key], dict):
                settings[key] = earlier[key] | settings[key]
        return settings
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError, InputError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        if isinstance(error, yaml.reader.ReaderError):
            reason += ". Save it as UTF-8."
        raise InputError(f"{path}: cannot use this config file. {reason}") from None


def schema() -> DictConfig:
    """Make the typed config that settings are merged into. As it comes, it is frozen too."""
    typed: DictConfig = OmegaConf.structured(keys.ConfigWithStudies)
    for node in typed, *map(typed._get_node, keys.SECTIONS):
        OmegaConf.set_readonly(cast(DictConfig, node), False)
    return typed


@functools.cache
def _packaged(sweep: str | None, cluster: str) -> tuple[bytes, Config]:
    """Load the defaults under a preset and a cluster: for OmegaConf, and as a dataclass.

    The first is pickled, as loading it is five times as fast as a deep copy.
    """
    if sweep is not None and sweep not in choices(keys.SWEEP):
        raise InputError(f"sweep={sweep}: the presets are {listing(choices(keys.SWEEP))}.")
    if cluster not in choices(keys.CLUSTER):
        raise InputError(f"cluster={cluster}: the clusters are {listing(choices(keys.CLUSTER))}.")
    defaults = _load_packaged("config")
    del defaults["defaults"]  # Hydra's list of the layers that are merged here
    composed = OmegaConf.merge(
        schema(),
        defaults,
        _load_packaged(f"{keys.SWEEP}/{sweep}") if sweep else {},
        {keys.CLUSTER: _load_packaged(f"{keys.CLUSTER}/{cluster}")},
    )
    OmegaConf.set_struct(composed, True)
    return pickle.dumps(composed), cast(Config, OmegaConf.to_object(composed))


def _load_packaged(name: str) -> DictConfig:
    text = (importlib.resources.files(_PACKAGE) / f"{name}.yaml").read_text("utf-8")
    return cast(DictConfig, OmegaConf.create(text))


def _resolve(settings: dict[str, Any], carried: Carried) -> Config:
    sweep = settings.pop(keys.SWEEP, None)
    cluster = str(settings.get(keys.LAUNCHER, "none"))
    groups = None if sweep is None else str(sweep), cluster
    config, changed = _updated(*groups, settings)
    chosen = frozenset({*settings, *changed - {"studies"}})
    chosen |= ROLES if any(settings.get(key) for key in ROLES) else set()
    if brought := keys.flatten(carried(tuple(config.data.path or ()), chosen)):
        if "studies" in brought:  # a preset's are added to them
            brought["studies"] = [*brought["studies"], *config.studies]
        config, changed = _updated(*groups, brought | settings)
    origins = Origins(typed=frozenset(settings), changed=frozenset(changed))
    return validated(dataclasses.replace(config, origins=origins))


def _updated(sweep: str | None, cluster: str, settings: dict[str, Any]) -> tuple[Config, set[str]]:
    """Build the config with these settings, and name its keys that differ from the defaults."""
    with _LOCK:
        composed, key = pickle.loads(_packaged(sweep, cluster)[0]), ""
        defaults = _packaged(None, cluster)[1]
    try:
        for key, value in settings.items():
            OmegaConf.update(composed, key, literal.map_texts(literal.hidden, value), merge=False)
        key = ""
        config = cast(Config, OmegaConf.to_object(composed))
    except OmegaConfBaseException as error:
        raise InputError(f"{key or error.full_key}: {str(error).splitlines()[0]}.") from None
    typed = {key: keys.value_of(config, key) for key in settings.keys() & keys.TYPES}
    config = keys.with_values(config, literal.map_texts(literal.shown, typed))
    changed = {k for k in keys.TYPES if keys.value_of(config, k) != keys.value_of(defaults, k)}
    return config, changed
