"""Names that OmegaConf would take for its own syntax: `${...}` and `???`."""

import re
from collections.abc import Callable
from typing import Any

_MISSING, _HIDDEN = "???", "\0???"  # OmegaConf has no escape for it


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
    return _HIDDEN if text == _MISSING else text


def shown(text: str) -> str:
    return _MISSING if text == _HIDDEN else text
