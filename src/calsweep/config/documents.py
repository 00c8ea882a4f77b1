"""Config files and mappings, read as people save them, and offered to Hydra as its sources."""

import dataclasses
import datetime
import io
import itertools
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calsweep.config import keys, literal
from calsweep.core.errors import InputError

StrPath = str | os.PathLike[str]
_OneConfig = StrPath | Mapping[str, Any] | DictConfig
GivenConfig = _OneConfig | Sequence[_OneConfig] | None
GLOBAL = "_global_"  # Hydra's name for the package of the top level
# Among a file's first comments.
_HEADER = re.compile(r"\ufeff?(?:#.*\n|(?:---)?[ \t\r]*\n)*?[ \t]*#[ \t]*@package[ \t]+(\S+)")


class Document(NamedTuple):
    """One file's content, or one mapping's."""

    name: str  # for messages
    content: dict[Any, Any]
    written: Any = None  # see `literal.written`
    package: str | None = None  # from its header
    is_the_users: bool = True
    presets: list[str] | None = None  # that it chooses, once `with_choices_listed`
    names_presets_plainly: bool = False  # by the key `sweep`, and not in its defaults list

    def error(self, reason: object) -> InputError:
        return InputError(f"{self.name}: cannot use this config. {' '.join(str(reason).split())}")

    def with_choices_listed(self) -> "Document":
        """Move `sweep: NAME` and `cluster: NAME` into the defaults list, as overrides."""
        content, choices = dict(self.content), {}
        if keys.SWEEP in content:
            choices[keys.SWEEP] = content.pop(keys.SWEEP)
        cluster = content.get(keys.CLUSTER, {})
        if not isinstance(cluster, dict):
            choices[keys.CLUSTER] = content.pop(keys.CLUSTER) or "none"
        elif "launcher" in cluster:
            content[keys.CLUSTER] = cluster = dict(cluster)
            choices[keys.CLUSTER] = cluster.pop("launcher") or "none"
        listed = content.get("defaults") or []
        if not isinstance(listed, list):
            raise self.error("Its `defaults` must be a list.")
        content["defaults"] = listed + [{f"override /{key}": choices[key]} for key in choices]
        entries = (one.items() for one in content["defaults"] if isinstance(one, dict))
        of_presets = [
            v for k, v in itertools.chain(*entries) if re.split("[ /]", k)[-1] == keys.SWEEP
        ]
        presets = options_in(of_presets[-1]) if of_presets else None
        is_plain = keys.SWEEP in choices
        return self._replace(content=content, presets=presets, names_presets_plainly=is_plain)


def options_in(choice: Any) -> list[str]:
    """List the options that a group is given: none, one or several."""
    if choice is None:
        return []
    return list(map(str, choice)) if isinstance(choice, list) else [str(choice)]


def read_file(path: Path) -> Document:
    document = Document(str(path), {})
    try:
        content = path.read_bytes()  # so that YAML's own rules find the encoding
        loaded = OmegaConf.load(io.BytesIO(content))
        if not isinstance(loaded, DictConfig):
            raise ValueError("It must hold keys and values, such as `metrics: [ece]`.")
        header = _HEADER.match(yaml.reader.Reader(content).prefix(len(content)))
    except yaml.reader.ReaderError as error:
        raise document.error(f"{error}. Save it as UTF-8.") from None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise document.error(getattr(error, "strerror", None) or error) from None
    nested: Any = OmegaConf.to_container(loaded)
    return Document(str(path), nested, literal.written(content), header and header[1])


def read_given(config: GivenConfig) -> list[Document]:
    """Read the argument `config`: a file, a dict or a DictConfig, or a list of those."""
    if isinstance(config, str | os.PathLike):
        return [read_file(Path(config))]
    if isinstance(config, list | tuple):
        return [document for one in config for document in read_given(one)]
    if config is None:
        return []
    document = Document("config", {})
    if not isinstance(config, Mapping):
        raise document.error("It must be a YAML file's path, a dict or a DictConfig.")
    try:  # which also copies it
        return [document._replace(content=json.loads(json.dumps(config, default=_plain)))]
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise document.error(str(error).splitlines()[0]) from None


def _plain(value: Any) -> Any:
    """Convert a value that JSON does not know."""
    if OmegaConf.is_config(value):
        # A node of the caller's config may refer to the rest of that, and a whole one to ours.
        is_node = value._get_parent() is not None
        plain = OmegaConf.to_container(
            value, resolve=is_node, throw_on_missing=True, enum_to_str=True
        )
        return literal.map_texts(literal.escaped, plain) if is_node else plain
    if isinstance(value, os.PathLike):
        return literal.escaped(os.fspath(value))
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping | range):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if hasattr(value, "__qualname__"):  # as a _target_
        return f"{value.__module__}.{value.__qualname__}"
    raise TypeError(f"It holds a {type(value).__name__}, which is no number, text, list or dict.")


@dataclasses.dataclass(kw_only=True)
class Loaded(ConfigResult):
    """A document as Hydra first takes it: with its defaults list alone."""

    document: Document

    @classmethod
    def of(cls, document: Document, config_path: str) -> "Loaded":
        if document.package == GLOBAL or "/" not in config_path:
            document = document.with_choices_listed()
        content = dict(document.content)
        config = OmegaConf.create({"defaults": content.pop("defaults", None) or []})
        header = {"package": document.package}
        return cls("", config_path, config, header, document=document._replace(content=content))


class GroupFolder(FileConfigSource):
    """A folder of groups. Hydra's own reader takes only UTF-8, and no `.yml`."""

    def __init__(self, path: StrPath, is_the_users: bool = True) -> None:
        super().__init__("", f"file://{path}")
        self._is_the_users = is_the_users

    def file_of(self, config_path: str) -> Path | None:
        files = (Path(self.path, config_path + suffix) for suffix in (".yaml", ".yml", ""))
        return next((f for f in files if f.suffix in (".yaml", ".yml") and f.is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self.file_of(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file_of(config_path)
        assert file
        return Loaded.of(read_file(file)._replace(is_the_users=self._is_the_users), config_path)


class Named(FileConfigSource):
    """Documents that are in no folder, by the paths that defaults lists give them."""

    def __init__(self, documents: Mapping[str, Document]) -> None:
        super().__init__("", "")
        self.documents = dict(documents)

    def is_config(self, config_path: str) -> bool:
        return config_path in self.documents

    def is_group(self, config_path: str) -> bool:
        return bool(self.list(config_path, None))

    def list(self, config_path: str, results_filter: object) -> list[str]:
        places = (path.rpartition("/") for path in self.documents)
        return [name for group, _, name in places if group and group == config_path]

    def load_config(self, config_path: str) -> ConfigResult:
        return Loaded.of(self.documents[config_path], config_path)
