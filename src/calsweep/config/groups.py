"""Hydra's composition of groups, defaults lists and files, into the settings that they choose.

Hydra's public `compose` works through process-wide state, which may belong to the caller's app. So
this uses the loader behind it, which is why pyproject.toml holds Hydra to one minor version.
"""

import functools
import importlib.resources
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
from calsweep.config.documents import (
    GLOBAL,
    Document,
    GroupFolder,
    Loaded,
    Named,
    StrPath,
    options_in,
)
from calsweep.config.keys import ROLES
from calsweep.core.errors import InputError, listing, suggestion

PACKAGED = str(importlib.resources.files("calsweep.conf"))
_ROOT, _PRIMARY = "_calsweep_", "config"
_EXPERIMENT, _LAUNCHER = "experiment", "hydra/launcher"
_LAUNCHING = keys.CLUSTER, _LAUNCHER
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
    choices: dict[str, Any]  # the option of each group


class _Layer(NamedTuple):
    document: Document
    group: str
    settings: dict[str, Any]


class Composer(ConfigLoaderImpl):
    def __init__(self, own: OwnConfigs) -> None:
        super().__init__(ConfigSearchPathImpl())
        for folder in own.folders:
            if not os.path.isdir(folder):
                raise InputError(f"--config-dir {folder}: there is no such folder.")
        files = {
            f"_file_{at}_": one._replace(package=GLOBAL) for at, one in enumerate(own.documents)
        }
        # A file with a defaults list may name those beside it.
        beside = [one.name for one in own.documents if one.written and "defaults" in one.content]
        folders = [*own.folders, *(os.path.dirname(name) or "." for name in beside)]
        self._named = Named(files | _hydras_own())
        self._folders = list(map(GroupFolder, folders))
        self.repository.sources = [*self._folders, self._named, GroupFolder(PACKAGED, False)]
        has_primary = any(GroupFolder(folder).is_config(_PRIMARY) for folder in own.folders)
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
        chosen |= {group: added.pop(group) for group in _LAUNCHING if group in added}
        placed: list[str] = []
        while True:
            try:
                return self._merged(self._defaults_list(placed, chosen, added), chosen)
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
                    said = " ".join(str(error).split()).removeprefix(f"In '{_ROOT}': ")
                    raise InputError(said[:300]) from None

    def _defaults_list(
        self, placed: list[str], chosen: dict[str, Any], added: dict[str, Any]
    ) -> list[Any]:
        """List the layers in order. A group that only an override names goes where + would."""
        # Without the slash, Hydra 1.1 would take a place under hydra/ for an override.
        places = {group: {f"/{group}": None} for group in placed}
        first = [places.pop(group) for group in (keys.SWEEP, *_LAUNCHING) if group in places]
        experiment = [places.pop(_EXPERIMENT)] if _EXPERIMENT in places else []
        last = [places.pop(group) for group in chosen if group in places]
        others = {group: option for group, option in added.items() if group != keys.SWEEP}
        return [
            *first,
            *(f"{keys.SWEEP}/{name}" for name in options_in(added.get(keys.SWEEP))),
            *self._primary,
            *places.values(),
            *experiment,
            *({group: option} for group, option in others.items()),
            *last,
            *self._files,
            *({f"override {group}": option} for group, option in chosen.items()),
        ]

    def _merged(self, defaults: list[Any], chosen: Mapping[str, Any]) -> Composed:
        self._named.documents[_ROOT] = Document("", {"defaults": defaults})
        repository = CachingConfigRepository(self.repository)
        listed = create_defaults_list(
            repository, _ROOT, [], prepend_hydra=False, skip_missing=False
        )
        self._layers: list[_Layer] = []
        merged: Any = self._compose_config_from_defaults_list(listed.defaults, repository)
        settings = literal.map_texts(literal.shown, OmegaConf.to_container(merged))
        typed: dict[str, Document | None] = {}
        for document, _, own in self._layers:
            if document.is_the_users:
                kept = keys.laid_over(typed, own)
                typed = {key: document if key in own else kept[key] for key in kept}
        for key in ROLES - typed.keys():
            settings.pop(key, None)
        if keys.SWEEP not in chosen:
            _require_presets_kept([layer.document for layer in self._layers])
        settings |= _launcher(self._layers, chosen)
        texts = [json.dumps(layer.settings, default=str) for layer in self._layers]
        return Composed(settings, typed, texts, listed.overrides.known_choices)

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        """Give Hydra a document's settings to merge, checked and under their dotted keys."""
        path, package = str(default.config_path), default.package or ""
        files = {file.resolve() for one in self._folders if (file := one.file_of(path))}
        if len(files) > 1:
            raise InputError(f"{path!r} could be {listing(sorted(map(str, files)))}. Rename one.")
        loaded = cast(Loaded, repo.load_config(path))
        document = loaded.document
        content = literal.as_typed(document.content, document.written, package)
        try:
            settings = keys.flatten({package: content} if package and content else content)
        except InputError as error:
            raise document.error(error) from None
        self._layers.append(_Layer(document, path.rpartition("/")[0], settings))
        config = OmegaConf.create(literal.map_texts(literal.hidden, settings))
        return ConfigResult(loaded.provider, loaded.path, config, loaded.header)

    def _missing(self, path: str, options: Sequence[str] | None) -> InputError:
        group, _, name = path.rpartition("/")
        if group and not self.is_group(group):
            return InputError(f"There is no group {group!r}.{suggestion(group, self.groups())}")
        options = options or self.repository.get_group_options(group)
        noun = _NOUNS.get(group, "options" if group else "configs")
        hint = suggestion(name, options) or f" The {noun} are {listing(options, 25)}."
        own = " Your own need --config-dir." if not self._folders else ""
        return InputError(f"{group or 'config'}={name}: there is no such config.{hint}{own}")


@functools.cache
def packaged_composer() -> Composer:
    return Composer(OwnConfigs())


def _hydras_own() -> dict[str, Document]:
    """Stand in for the configs that Hydra and its plugins bring, and for conf/config.yaml, whose
    values lie under all others in any case."""
    documents = {_PRIMARY: Document("", {}), "hydra/sweeper/basic": Document("", {})}
    for launcher, cluster in _LAUNCHERS.items():
        documents[f"{_LAUNCHER}/{launcher}"] = Document("", {"launcher": cluster})
    return documents


def _launcher(layers: Sequence[_Layer], chosen: Mapping[str, Any]) -> dict[str, str]:
    """Settle which launcher holds, if both `cluster` and `hydra/launcher` name one."""
    named = {
        one.group: one.settings[keys.LAUNCHER] for one in layers if keys.LAUNCHER in one.settings
    }
    of_overrides = {named[group] for group in _LAUNCHING if group in chosen and group in named}
    launchers = of_overrides or {named[group] for group in _LAUNCHING if group in named}
    if len(launchers) > 1:
        raise InputError(
            f"`cluster` and `{_LAUNCHER}` choose {listing(sorted(launchers))}. Keep one of them."
        )
    return {keys.LAUNCHER: of_overrides.pop()} if of_overrides else {}


def _require_presets_kept(documents: Sequence[Document]) -> None:
    """Refuse a plain `sweep: NAME` that would drop an earlier file's preset, such as its gate."""
    earlier: list[str] = []
    for document in documents:
        if document.presets is None:
            continue
        if document.names_presets_plainly and not set(earlier) <= set(document.presets):
            both = ", ".join(dict.fromkeys(earlier + document.presets))
            raise InputError(
                f"{document.name}: its preset would drop that of an earlier file, "
                f"sweep={','.join(earlier)}. Keep one, or write `sweep: [{both}]`."
            )
        earlier = document.presets
