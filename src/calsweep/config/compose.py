"""Lay the user's settings over the defaults: a ready sweep, then their file, then overrides."""

import copy
import dataclasses
import functools
import importlib.resources
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calsweep.config import keys
from calsweep.config.overrides import expand
from calsweep.config.schema import ROLES, Config
from calsweep.config.validate import validate
from calsweep.errors import InputError, listing

_PACKAGE = "calsweep.conf"

# Given data.path and the keys that are chosen already: the settings that the sources bring.
Carried = Callable[[tuple[str, ...], frozenset[str]], dict[str, Any]]


class Variant(NamedTuple):
    config: Config
    swept: dict[str, Any]  # the values that -m gave it


def compose(
    overrides: Sequence[str],
    file: str | os.PathLike[str] | None = None,
    multirun: bool = False,
    carried: Carried = lambda _paths, _chosen: {},
) -> list[Variant]:
    """One checked config for each point of the multirun, or just one."""
    from_file = {} if file is None else _read_file(Path(file))
    return [
        Variant(_resolve(_laid_over(from_file, point.settings), carried), point.swept)
        for point in expand(overrides, multirun)
    ]


def _laid_over(from_file: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Choosing a prediction column on the command line sets aside the file's choice."""
    chooses = any(overrides.get(key) for key in ROLES)
    return {
        key: value for key, value in from_file.items() if not (chooses and key in ROLES)
    } | overrides


def choices(group: str) -> list[str]:
    files = (importlib.resources.files(_PACKAGE) / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


def _read_file(path: Path) -> dict[str, Any]:
    try:
        # As bytes, so that YAML's own rules find the encoding.
        with path.open("rb") as stream:
            loaded = OmegaConf.load(stream)
        if not isinstance(loaded, DictConfig):
            raise InputError("It must hold keys and values, such as `metrics: [ece]`.")
        return keys.flatten(cast(dict[str, Any], OmegaConf.to_container(loaded)))
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError, InputError) as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        if isinstance(error, yaml.reader.ReaderError):
            reason += ". Save it as UTF-8."
        raise InputError(f"{path}: cannot use this config file. {reason}") from None


@functools.cache
def _packaged(sweep: str | None, cluster: str) -> tuple[DictConfig, Config]:
    """The defaults under a ready sweep and a cluster, from Hydra and as a dataclass."""
    if sweep is not None and sweep not in choices(keys.SWEEP):
        raise InputError(f"sweep={sweep}: the ready sweeps are {listing(choices(keys.SWEEP))}.")
    if cluster not in choices(keys.CLUSTER):
        raise InputError(f"cluster={cluster}: the clusters are {listing(choices(keys.CLUSTER))}.")
    groups = [f"{keys.CLUSTER}={cluster}", *([f"{keys.SWEEP}={sweep}"] if sweep else [])]
    ConfigStore.instance().store(name="calsweep_schema", node=keys.ConfigWithStudies)
    # The caller may be a Hydra app itself, so its state is put aside and then back.
    theirs = {kind: Singleton._instances.pop(kind, None) for kind in (GlobalHydra, VersionBase)}
    try:
        with hydra.initialize_config_module(_PACKAGE, version_base="1.3"):
            composed = hydra.compose("config", groups)
    finally:
        for kind, instance in theirs.items():
            Singleton._instances.pop(kind, None)
            if instance is not None:
                Singleton._instances[kind] = instance
    return composed, cast(Config, OmegaConf.to_object(composed))


def _resolve(settings: dict[str, Any], carried: Carried) -> Config:
    sweep = settings.pop(keys.SWEEP, None)
    cluster = str(settings.get(keys.LAUNCHER, "none"))
    packaged = _packaged(None if sweep is None else str(sweep), cluster)[0]
    config, changed = _updated(packaged, settings)
    chosen = frozenset({*settings, *changed - {"studies"}})
    if brought := keys.flatten(carried(tuple(config.data.path or ()), chosen)):
        if "studies" in brought:  # a ready sweep's are added to them
            brought["studies"] = [*brought["studies"], *config.studies]
        config, changed = _updated(packaged, brought | settings)
    typed = frozenset(settings)
    config = dataclasses.replace(
        config, given=typed | changed, changed=frozenset(changed), typed=typed
    )
    validate(config)
    return config


def _updated(packaged: DictConfig, settings: dict[str, Any]) -> tuple[Config, set[str]]:
    """And the keys in which it differs from the defaults."""
    composed, key = copy.deepcopy(packaged), ""
    try:
        for key, value in settings.items():
            OmegaConf.update(composed, key, value, merge=False)
        key = ""
        config = cast(Config, OmegaConf.to_object(composed))
    except OmegaConfBaseException as error:
        raise InputError(f"{key or error.full_key}: {str(error).splitlines()[0]}.") from None
    defaults = _packaged(None, packaged.cluster.launcher)[1]
    return config, {
        key for key in keys.TYPES if keys.value_of(config, key) != keys.value_of(defaults, key)
    }
