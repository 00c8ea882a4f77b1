"""Names that must stay as they were typed: the model 1.10, or a column with `${` in its name."""

import contextlib
import re
import typing
from collections.abc import Callable
from typing import Any

import yaml

from calsweep.config import keys

MISSING, _HIDDEN = "???", "\0???"  # OmegaConf has no escape for it
# Besides the settings of text, these take a value of any type.
_OF_ANY_TYPE = (
    *("compare.baseline", "compare.reference", "robustness.baseline", "robustness.order"),
    *("data.classes", "data.success", keys.SWEEP, keys.GRID),
)


def map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: map_texts(function, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [map_texts(function, inner) for inner in value]
    return function(value) if isinstance(value, str) else value


def escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def unescaped(text: str) -> str:
    return re.sub(r"((?:\\\\)*)\\\$\{", lambda match: match[1][::2] + "${", text)


def hidden(text: str) -> str:
    return _HIDDEN if text == MISSING else text


def shown(text: str) -> str:
    return MISSING if text == _HIDDEN else text


def written(text: str | bytes) -> Any:
    """Read YAML, with every scalar as text. None if it is not YAML."""
    with contextlib.suppress(yaml.YAMLError):
        return yaml.load(text, yaml.BaseLoader)
    return None


def as_typed(value: Any, text: Any, key: str = "") -> Any:
    """Restore each name in a key or a section to how it stands in `text`, from `written`."""
    if isinstance(value, dict) and isinstance(text, dict):
        return {
            name: as_typed(inner, text.get(str(name)), f"{key}.{name}".lstrip("."))
            for name, inner in value.items()
        }
    if isinstance(value, list) and isinstance(text, list) and len(value) == len(text):
        return [as_typed(*pair, key) for pair in zip(value, text, strict=True)]
    is_changed = type(value) in (int, float) and isinstance(text, str) and text != str(value)
    return text if is_changed and _is_name(key) else value


def _is_name(key: str) -> bool:
    is_of_any_type = any(f"{key}.".startswith(f"{named}.") for named in _OF_ANY_TYPE)
    return is_of_any_type or _holds_text(keys.TYPES.get(key))


def _holds_text(annotation: Any) -> bool:
    is_mapping = typing.get_origin(annotation) is dict
    inner = () if is_mapping else typing.get_args(annotation)
    return annotation is str or any(map(_holds_text, inner))
