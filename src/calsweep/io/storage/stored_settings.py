"""Settings that a Parquet file carries in its metadata, so that it runs with no others."""

import json
import re
from typing import Any

import pyarrow as pa

from calsweep.core.errors import InputError

_KEY = b"calsweep.settings"
# A file may describe its columns, but may not set gates, paths or clusters.
_ALLOWED = (
    *("data.by", "data.id", "data.pass_mark", "data.resources", "data.members"),
    *("data.top_logprobs", "data.confidence", "data.answers", "data.prediction"),
    *("slices", "studies", "metrics", "calibrators", "compare.baseline"),
)


def with_settings(table: pa.Table, settings: dict[str, Any]) -> pa.Table:
    return table.replace_schema_metadata(settings_metadata(settings)) if settings else table


def settings_metadata(settings: dict[str, Any]) -> dict[bytes, str]:
    return {_KEY: json.dumps(_vetted(settings, "The task"))} if settings else {}


def settings_in(metadata: dict[bytes, bytes] | None, file: object) -> dict[str, Any]:
    """Read the settings in a file's metadata, and refuse any that a file may not set."""
    try:
        stored = json.loads((metadata or {}).get(_KEY, b"{}"))
    except (ValueError, RecursionError):
        stored = None
    if isinstance(stored, dict):
        stored.pop("data.invalid", None)  # only the user may have rows dropped
    return _vetted(stored, file)


def _vetted(settings: Any, whose: object) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        words = value if isinstance(value, list) else [value]
        return all(re.fullmatch(r"\w[\w -]*|\d*\.\d+", str(word)) for word in words)

    is_known = isinstance(settings, dict) and all(key in _ALLOWED for key in settings)
    if is_known and all(map(is_plain, settings.values())):
        return dict(settings)
    way_out = "Upgrade it, or import again."
    raise InputError(f"{whose} carries settings that this calsweep does not take. {way_out}")
