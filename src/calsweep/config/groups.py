"""Hydra's composition of groups, defaults lists and files, into the settings that they choose.

Hydra's public `compose` works through process-wide state, which may belong to the caller's app. So
this uses the loader behind it, which is why pyproject.toml holds Hydra to one minor version.
"""

import functools
import importlib.resources
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, IConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calsweep.config import keys, literal
from calsweep.config.documents import GLOBAL, Document, Folder, Loaded, Named, StrPath
from calsweep.config.keys import ROLES
from calsweep.core.errors import InputError, listing, suggestion

PACKAGED = str(importlib.resources.files("calsweep.conf"))
_ROOT, _PRIMARY = "_calsweep_", "config"
_EXPERIMENT, _LAUNCHER = "experiment", "hydra/launcher"
_FIRST = keys.SWEEP, keys.CLUSTER, _LAUNCHER  # the groups that the user's files go over
# In conf/, these would hide Hydra's own plugins from an app that has it on its search path.
_LAUNCHERS = {"basic": "none", "joblib": "local", "submitit_local": "local"}
_LAUNCHERS |= {"submitit_slurm": "slurm"}
_NOUNS = {keys.SWEEP: "presets", keys.CLUSTER: "clusters", _EXPERIMENT: "experiments"}


class OwnConfigs(NamedTuple):
    """What the user gives beside overrides."""

    documents: Sequence[Document] = ()  # of --config, in order
    folders: Sequence[StrPath] = ()  # of --config-dir
    name: str | None = None  # of the primary config in those


class Composed(NamedTuple):
    settings: dict[str, Any]  # by dotted key
    typed: dict[str, Document | None]  # the keys that the user has written, and in which file
    texts: list[str]  # of all documents, in which interpolations refer to variables


class Composer(ConfigLoaderImpl):
    def __init__(self, own: OwnConfigs) -> None:
        super().__init__(ConfigSearchPathImpl())
        for folder in own.folders:
            if not os.path.isdir(folder):
                raise InputError(f"--config-dir {folder}: there is no such folder.")
        _require_one_preset(own.documents)
        files = {
            f"_file_{at}_": one._replace(package=GLOBAL) for at, one in enumerate(own.documents)
        }
        # A file with a defaults list may name those beside it.
        beside = [one.name for one in own.documents if one.written and "defaults" in one.content]
        folders = [*own.folders, *(os.path.dirname(name) or "." for name in beside)]
        self._named = Named(files | _hydras_own())
        self.repository.sources = [*map(Folder, folders), self._named, Folder(PACKAGED, False)]
        has_primary = any(Folder(folder).is_config(_PRIMARY) for folder in own.folders)
        self._primary = [own.name or _PRIMARY] if own.name or has_primary else []
        self._files = list(files)
        self._composed = functools.lru_cache(1024)(self._compose)

    def is_group(self, name: str) -> bool:
        return self.repository.group_exists(name)

    def options_of(self, key: str) -> list[str] | None:
        """List a group's configs, or give None if the key names no group."""
        group = key.partition("@")[0]
        return self.repository.get_group_options(group) if self.is_group(group) else None

    def groups(self) -> list[str]:
        return [*self.repository.get_group_options("", ObjectType.GROUP), _LAUNCHER]

    def compose(self, chosen: Mapping[str, Any], added: Mapping[str, Any]) -> Composed:
        """Compose with these options of groups. `added` ones were given as +group=option."""
        return self._composed(json.dumps([chosen, added]))

    def _compose(self, choices: str) -> Composed:
        chosen, added = json.loads(choices)
        chosen |= {group: added.pop(group) for group in _FIRST if group in added}
        placed: list[str] = []
        while True:
            try:
                return self._merged(self._defaults_list(placed, chosen, added))
            except MissingConfigException as error:
                raise self._missing(str(error.missing_cfg_file), error.options) from None
            except (HydraException, OmegaConfBaseException, ValueError, RecursionError) as error:
                # A group can be overridden though no defaults list has it: it then gets a place.
                unplaced = re.search(r"Could not override '(.+?)'\. No match", str(error))
                if unplaced and unplaced[1] not in placed:
                    placed.insert(0, unplaced[1])
                elif isinstance(error, InputError):
                    raise
                else:
                    raise InputError(" ".join(str(error).split())[:300]) from None

    def _defaults_list(
        self, placed: list[str], chosen: dict[str, Any], added: dict[str, Any]
    ) -> list[Any]:
        last = [group for group in placed if group == _EXPERIMENT]
        # Without the slash, Hydra 1.1 would take a place under hydra/ for an override.
        return [
            *({f"/{group}": None} for group in placed if group not in last),
            *self._primary,
            *({group: None} for group in last),
            *({group: option} for group, option in added.items()),
            *self._files,
            *({f"override {group}": option} for group, option in chosen.items()),
        ]

    def _merged(self, defaults: list[Any]) -> Composed:
        self._named.documents[_ROOT] = Document("", {"defaults": defaults})
        repository = CachingConfigRepository(self.repository)
        self._seen = Composed({}, {}, [])
        listed = create_defaults_list(
            repository, _ROOT, [], prepend_hydra=False, skip_missing=False
        )
        merged: Any = self._compose_config_from_defaults_list(listed.defaults, repository)
        settings = literal.map_texts(literal.shown, OmegaConf.to_container(merged))
        set_aside = ROLES - self._seen.typed.keys()
        return self._seen._replace(
            settings={k: settings[k] for k in settings if k not in set_aside}
        )

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        """Give Hydra a document's settings to merge, checked and under their dotted keys."""
        loaded = cast(Loaded, repo.load_config(str(default.config_path)))
        document, package = loaded.document, default.package or ""
        content = literal.as_typed(document.content, document.written, package)
        try:
            settings = keys.flatten({package: content} if package and content else content)
        except InputError as error:
            raise document.error(error) from None
        if document.is_the_users:
            kept = keys.laid_over(self._seen.typed, settings)
            typed = {key: document if key in settings else kept[key] for key in kept}
            self._seen = self._seen._replace(typed=typed)
        self._seen.texts.append(json.dumps(settings, default=str))
        config = OmegaConf.create(literal.map_texts(literal.hidden, settings))
        return ConfigResult(loaded.provider, loaded.path, config, loaded.header)

    def _missing(self, path: str, options: Sequence[str] | None) -> InputError:
        group, _, name = path.rpartition("/")
        if group and not self.is_group(group):
            return InputError(f"There is no group {group!r}.{suggestion(group, self.groups())}")
        options = options or self.repository.get_group_options(group)
        noun = _NOUNS.get(group, "options" if group else "configs")
        hint = suggestion(name, options) or f" The {noun} are {listing(options, 25)}."
        own = " Your own need --config-dir." if len(self.repository.sources) == 2 else ""
        return InputError(f"{group or 'config'}={name}: there is no such config.{hint}{own}")


@functools.cache
def packaged_composer() -> Composer:
    return Composer(OwnConfigs())


def _hydras_own() -> dict[str, Document]:
    """Stand in for the configs that Hydra and its plugins bring, and for conf/config.yaml, whose
    values lie under all others in any case."""
    documents = {_PRIMARY: Document("", {}), "hydra/sweeper/basic": Document("", {})}
    for launcher, cluster in _LAUNCHERS.items():
        choice = {"defaults": [{f"override /{keys.CLUSTER}@{GLOBAL}.{keys.CLUSTER}": cluster}]}
        documents[f"{_LAUNCHER}/{launcher}"] = Document("", choice)
    return documents


def _require_one_preset(documents: Sequence[Document]) -> None:
    named = [one for one in documents if keys.SWEEP in one.content]
    for earlier, later in itertools.pairwise(named):
        first, second = earlier.content[keys.SWEEP], later.content[keys.SWEEP]
        if first and first != second:
            raise InputError(
                f"{later.name}: its preset would drop that of an earlier file, sweep={first}. Keep "
                f"one, or name both in each, as `sweep: [{first}, {second}]`."
            )
