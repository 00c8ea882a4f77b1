"""The items of paired evidence, from a bundled file or from the user's."""

import importlib.resources
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from calsweep.core.errors import InputError


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Item(_Strict):
    evidence: str
    warranted: Annotated[int, Field(ge=1, le=5)]
    abstain: bool
    reason: str


class Pair(_Strict):
    family: str
    claim: str
    strong: Item
    thin: Item


class _File(_Strict):
    provenance: str = ""
    pairs: Annotated[dict[str, Pair], Field(min_length=1)]


class _UniqueKeys(yaml.SafeLoader):
    """A loader that refuses a repeated key, where YAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [str(key.value) for key, _ in node.value]
        if twice := [name for name in names if names.count(name) > 1]:
            raise yaml.YAMLError(f"{twice[0]!r} is there twice")
        return super().construct_mapping(node, deep)


def read_pairs(path: str | None = None) -> dict[str, Pair]:
    file = Path(path) if path else importlib.resources.files(__package__) / "evidence.yaml"
    try:
        return _File.model_validate(yaml.load(file.read_bytes(), _UniqueKeys)).pairs
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{file}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{file}: {' '.join(str(error).split())}.") from None
