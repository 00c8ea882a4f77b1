"""A run's jobs, one for each source and -m point, and the key columns that tell them apart."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep import limits, storage
from calsweep.compare.find import Sources
from calsweep.config import keys
from calsweep.config.compose import Variant
from calsweep.config.schema import Config
from calsweep.errors import InputError, listing
from calsweep.read import paths, types
from calsweep.read.parquet import ParquetSource
from calsweep.results import schema
from calsweep.results.tables import Identity, as_key


class Job(NamedTuple):
    identity: Identity
    config: Config
    captures: dict[str, str]
    swept: dict[str, Any]
    baseline: paths.Match | None  # if it is a source

    @property
    def id(self) -> str:
        return self.identity.job

    @property
    def path(self) -> str:
        """Its source, with any credentials that were typed."""
        assert self.config.data.path
        return self.config.data.path[0]

    @property
    def title(self) -> str:
        return " ".join(
            [self.identity.source, *(f"{key}={value}" for key, value in self.swept.items())]
        )


class _Draft(NamedTuple):
    match: paths.Match
    variant: Variant


def plan_jobs(
    typed_paths: Sequence[str], variants: Sequence[Variant], existing: pa.Schema | None
) -> list[Job]:
    """`existing` has the key columns of the folder that the jobs will write to, if it has any."""
    drafts = _drafts(typed_paths, variants)
    by = variants[0].config.data.by
    if any(variant.config.data.by != by for variant in variants):
        raise InputError(
            "-m cannot sweep data.by, as a folder holds one set of key columns. Use two runs."
        )
    captured = list(
        dict.fromkeys(name for draft in drafts.values() for name in draft.match.captures)
    )
    swept = list(variants[0].swept)
    names = schema.key_names([*by, *captured, *swept])
    if existing is not None and set(existing.names) != set(names):
        raise InputError(
            f"The results folder has the key columns {listing(existing.names)}, and this run has "
            f"{listing(names)}. A folder holds one set: choose another with -o."
        )

    def is_text(name: str) -> bool:
        return existing is not None and existing.field(name).type == pa.string()

    constants = {}
    for name, capture in zip(names[len(by) :], captured, strict=False):
        raw = [draft.match.captures.get(capture) for draft in drafts.values()]
        constants[name] = pa.array(raw, pa.string()) if is_text(name) else paths.typed_texts(raw)
    for name, key in zip(names[len(by) + len(captured) :], swept, strict=True):
        constants[name] = _swept_values([draft.variant for draft in drafts.values()], key)

    sources = list(dict.fromkeys(draft.match.path for draft in drafts.values()))
    kinds = [*_types_of(by, sources), *(values.type for values in constants.values())]
    fields = pa.schema(zip(names, kinds, strict=True))
    if existing is not None:
        _check_types(fields, existing, names[: len(by)])
        fields = existing
    values = {
        name: as_key(array, fields.field(name)).to_pylist() for name, array in constants.items()
    }

    jobs, everyone = [], Sources([draft.match for draft in drafts.values()])
    for index, (job, (match, variant)) in enumerate(drafts.items()):
        own = {name: column[index] for name, column in values.items()}
        identity = Identity(
            job, str(storage.locate(match.path)), fields, dict(zip(names, by, strict=False)), own
        )
        data = dataclasses.replace(variant.config.data, path=[match.path])
        jobs.append(
            Job(
                identity,
                dataclasses.replace(variant.config, data=data),
                match.captures,
                variant.swept,
                everyone.baseline_of(match, variant.config),
            )
        )
    return jobs


def job_id(source: str, swept: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([source, swept], sort_keys=True).encode()).hexdigest()[:16]


def _drafts(typed_paths: Sequence[str], variants: Sequence[Variant]) -> dict[str, _Draft]:
    """By job id, so that a source which two PATHs name is run once."""
    drafts: dict[str, _Draft] = {}
    matches: dict[str, list[paths.Match]] = {}
    for variant in variants:
        if not (typed := typed_paths or variant.config.data.path):
            raise InputError(
                "There is nothing to read. Give a PATH, or set data.path in the config."
            )
        for pattern in typed:
            if pattern not in matches:
                matches[pattern] = paths.find_sources(pattern)
            for match in matches[pattern]:
                drafts.setdefault(
                    job_id(storage.locate(match.path).absolute, variant.swept),
                    _Draft(match, variant),
                )
        limits.enforce(len(drafts), limits.JOBS, "Jobs", "Split the run.")
    return drafts


def _swept_values(variants: Sequence[Variant], key: str) -> pa.Array:
    """Numbers, truths and text keep their type. Lists, and mixtures of types, become JSON."""
    values = [variant.swept[key] for variant in variants]
    kinds = {type(value) for value in values} - {type(None)}
    if kinds and kinds <= {int, float}:
        is_float = float in kinds or "float" in str(keys.TYPES.get(key))
        return pa.array(values, pa.float64() if is_float else pa.int64())
    if kinds == {bool}:
        return pa.array(values)
    as_text = [
        v if v is None or isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values
    ]
    return pa.array(as_text, pa.string())


def _types_of(columns: Sequence[str], sources: Sequence[str]) -> list[pa.DataType]:
    """The type that each data.by column has in all sources. A faulty one fails in its own job."""

    def types_in(path: str) -> dict[str, pa.DataType]:
        with contextlib.suppress(InputError, OSError):
            source = ParquetSource(path)
            return {column: source.type_of(column) for column in columns}
        return {}

    if not columns:
        return []
    agreed = dict.fromkeys(columns, pa.null())
    everywhere = storage.each_at_once(types_in, sources, storage.is_uri(sources[0]))
    for path, found in zip(sources, everywhere, strict=True):
        for column, kind in found.items():
            if (merged := types.common(agreed[column], kind)) is None:
                raise InputError(
                    f"{path}: column {column!r} of data.by is {kind}, but {agreed[column]} in the "
                    "sources before it. Store it alike, or use two runs."
                )
            agreed[column] = merged
    return [key_type(kind) for kind in agreed.values()]


def key_type(kind: pa.DataType) -> pa.DataType:
    return {pa.null(): pa.string(), pa.float16(): pa.float32()}.get(kind, kind)


def _check_types(fields: pa.Schema, existing: pa.Schema, by: Sequence[str]) -> None:
    """Numbers of another width are checked value by value, once they have been read."""
    for name in by:
        ours, theirs = fields.field(name).type, existing.field(name).type
        if ours != theirs and not (types.is_number(ours) and types.is_number(theirs)):
            raise InputError(
                f"The key column {name!r} is {theirs} in the results folder, and {ours} in this "
                "run. Choose another folder with -o."
            )
