"""The columns that tell jobs and models apart: data.by, a path's captures and the keys of -m."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep.config import keys
from calsweep.config.compose import Variant
from calsweep.core.errors import InputError, listing
from calsweep.core.settings import Config
from calsweep.data.kinds.multilabel import CLASS
from calsweep.engine.inputs import types_of_models
from calsweep.io import storage
from calsweep.io.read import paths, types
from calsweep.io.read.files import FileSource, Parsed
from calsweep.io.results import schema
from calsweep.io.results.tables import key_type


class Draft(NamedTuple):
    match: paths.Match
    variant: Variant


class KeyColumns(NamedTuple):
    fields: pa.Schema
    by: dict[str, str]  # see Identity
    constants: list[dict[str, Any]]  # for each draft, before they are cast to the fields' types


def plan_keys(drafts: Sequence[Draft], existing: pa.Schema | None, parsed: Parsed) -> KeyColumns:
    """Name and type the key columns. Where the folder has `existing` ones, their types hold."""
    variants = [draft.variant for draft in drafts]
    by = variants[0].config.data.by
    swept = list(variants[0].swept)
    if any(variant.config.data.by != by for variant in variants):
        raise InputError(
            "-m cannot sweep data.by, as a folder holds one set of key columns. Use two runs."
        )
    captured = list(dict.fromkeys(name for draft in drafts for name in draft.match.captures))
    names = schema.key_names([*by, *captured, *swept])
    if existing is not None and set(existing.names) != set(names):
        raise InputError(
            f"The results folder has the key columns {listing(existing.names)}, and this run has "
            f"{listing(names)}. A folder holds one set: choose another with -o."
        )

    kinds, values = {}, {}
    for name, capture in zip(names[len(by) :], captured, strict=False):
        texts = [draft.match.captures.get(capture) for draft in drafts]
        typed = paths.typed_texts(texts)
        kinds[name], values[name] = typed.type, typed.to_pylist()
        if existing is not None and existing.field(name).type == pa.string():
            values[name] = texts
        elif existing is not None:  # one that is no number must not make the others text
            values[name] = [paths.typed_texts([text])[0].as_py() for text in texts]
    for name, key in zip(names[len(by) + len(captured) :], swept, strict=True):
        typed = _swept_values(variants, key)
        kinds[name], values[name] = typed.type, typed.to_pylist()
    if existing is None:
        sources = list({draft.match.path: draft.match for draft in drafts}.values())
        by_types = _types_of(variants[0].config, sources, parsed)
        existing = pa.schema(zip(names, [*by_types, *kinds.values()], strict=True))
    constants = [{name: column[at] for name, column in values.items()} for at in range(len(drafts))]
    return KeyColumns(existing, dict(zip(names, by, strict=False)), constants)


def _swept_values(variants: Sequence[Variant], key: str) -> pa.Array:
    """Make a column of a swept key's values. Lists and mixed types become JSON."""
    values = [variant.swept[key] for variant in variants]
    kinds = {type(value) for value in values} - {type(None)}
    if kinds and kinds <= {int, float}:
        is_float = float in kinds or "float" in str(keys.TYPES.get(key))
        return pa.array(values, pa.float64() if is_float else pa.int64())
    if kinds == {bool}:
        return pa.array(values)
    texts = [v if isinstance(v, str | None) else json.dumps(v, ensure_ascii=False) for v in values]
    return pa.array(texts, pa.string())


def _types_of(config: Config, sources: Sequence[paths.Match], parsed: Parsed) -> list[pa.DataType]:
    """The type that each data.by column has in all sources, or text where they differ."""
    columns = config.data.by

    def types_in(match: paths.Match) -> dict[str, pa.DataType]:
        with contextlib.suppress(InputError, OSError):  # its job will report that
            return types_of_models(FileSource(match.path, config, parsed), match, config)
        return {}

    if not columns or (config.data.multilabel and CLASS in columns):  # which no file has
        return [pa.string()] * len(columns)
    agreed = dict.fromkeys(columns, pa.null())
    for in_source in storage.parallel_map(types_in, sources, storage.is_uri(sources[0].path)):
        for column, kind in in_source.items():
            agreed[column] = types.common(agreed[column], kind) or pa.string()
    return [key_type(kind) for kind in agreed.values()]
