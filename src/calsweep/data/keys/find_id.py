"""`data.id=auto`: find the column that names the units, by its name and by how its values fall.

A column is judged on the values with the least hashes, which are the same in every source.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core.arrays import Units
from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import cpu
from calsweep.core.settings import USUAL_IDS, Config
from calsweep.data.keys.pairs import run_starts
from calsweep.data.keys.units import Identifier, has_no_id, have_unlike_ids, identify
from calsweep.io.read import types
from calsweep.io.read.source import RawBatch, Source

_SAMPLED = 1024  # values of each column
_FEWEST_VALUES = 20  # a column with fewer is rather one to slice by
_NESTED = 0.9  # the share of a column's rows whose value goes with only one of a coarser column
_LABEL = "label "  # no column that is looked at has this name
_PLACE = "lot", "model", "split"


def with_found_id(config: Config, sources: Sequence[Source]) -> Config:
    """Settle the config's data.id, for sources that are compared or judged together."""
    if not config.origins.finds_id:
        return config
    if sources[0].is_part:
        return _without_found_id(config, sources[0])
    ids = config.data.id or common_id(config, sources)
    for source in sources:
        if lacking := [name for name in ids or [] if name not in source.names]:
            raise InputError(
                f"{source.name}: it lacks the column {lacking[0]!r}, which names the units of a "
                "source that it is compared or gated with. Add it. Or if rows are independent, set "
                "data.id=null."
            )
        _require_units_of_the_labels(source, ids or [], config)
    if ids == config.data.id:
        return config
    return dataclasses.replace(config, data=dataclasses.replace(config.data, id=ids))


def _require_units_of_the_labels(source: Source, ids: list[str], config: Config) -> None:
    """Refuse units that the predictions name alone, as they could pass repeats off as new rows."""
    file = source.listing
    if file and file.has_repeats and config.holds_to_the_labels() and set(ids) - {*file.columns}:
        raise InputError(
            f"{source.name}: its column {ids[0]!r} would name the units by which {file.name} is "
            "judged, and that file lacks it. Put it there, or set data.id."
        )


def _without_found_id(config: Config, part: Source) -> Config:
    """Leave data.id unset, as a part cannot show whether rows share a column's values."""
    part.is_scanned |= bool(candidates(part, config, or_null=True))
    if not (names := candidates(part, config)):
        return config
    part.warnings.append(  # only a state of version 1 has summed such rows
        f"This state has only sums, and rows may share values of {names[0]!r}, so there are no "
        "intervals. Give all batches to a new Accumulator."
    )
    return dataclasses.replace(config, origins=config.origins._replace(lacks_units=True))


def common_id(config: Config, sources: Sequence[Source]) -> list[str] | None:
    """Find the columns that name the units in all the sources, or else in as many as possible."""
    of_each = [candidates(source, config) for source in sources]
    holders = {name: tuple(i for i, own in enumerate(of_each) if name in own) for name in USUAL_IDS}
    for group in sorted(filter(None, dict.fromkeys(holders.values())), key=len, reverse=True):
        names = [name for name in USUAL_IDS if set(group) <= set(holders[name])]
        may_pair = len(group) > 1 or len(sources) == 1
        if ids := _choose([sources[at] for at in group], names, config, may_pair):
            return ids
    return None


def candidates(source: Source, config: Config, or_null: bool = False) -> list[str]:
    """List the columns with a usual name and no other use; with `or_null`, empty ones too."""
    data, split = config.data, config.split
    used = {data.label, data.correct, data.prediction, data.weight, data.confidence, data.logprob}
    used.update([split.column, split.fold_column], data.logits or [], data.probs or [], data.by)
    used.update([data.judge, data.uncertainty], config.needs.uses, *config.slices)
    unused = [name for name in USUAL_IDS if name not in used and name in source.names]
    return [name for name in unused if _is_plain(source, name, or_null)]


def _is_plain(source: Source, column: str | None, or_null: bool = False) -> bool:
    kind = source.type_if_any(column)
    if kind is None:
        return False
    is_text = kind == pa.string() or "binary" in str(kind) or "uuid" in str(kind)
    return types.is_number(kind) or is_text or (or_null and kind == pa.null())


def _choose(
    sources: Sequence[Source], names: list[str], config: Config, may_pair: bool
) -> list[str] | None:
    of_each = [_sample(source, number, names, config) for number, source in enumerate(sources)]
    samples = {name: _Sample.joined([one[name] for one in of_each]) for name in names}
    many = {name: samples[name] for name in names if samples[name].values >= _FEWEST_VALUES}

    def with_split(name: str) -> list[str]:
        return [name, str(config.split.column)] if many[name].restarts_in_splits else [name]

    if repeating := [name for name, sample in many.items() if sample.repeats]:
        for name in repeating:
            if all(many[other].is_nested_in(name) for other in repeating):
                return with_split(name)
        raise InputError(
            f"{sources[0].name}: rows share values of {listing(repeating)}, and none of these "
            "holds the others. Name the one that was drawn at random, as in "
            f"data.id={max(repeating, key=lambda name: many[name].values)}. Or if one starts again "
            f"within another, name both: 'data.id=[{','.join(repeating)}]'."
        )
    is_paired = config.compare.baseline is not None or config.is_gated() or bool(config.needs.unit)
    pairing = (name for name in many if many[name].pairs or have_unlike_ids(sources, [name]))
    return next(map(with_split, pairing), None) if may_pair and is_paired else None


class _Sample:
    """A row for each sampled value, model and split: its rows, and the other columns' ranges."""

    def __init__(self, rows: pl.DataFrame, has_repeats: bool) -> None:
        self._rows, self._has_repeats = rows, has_repeats
        self._merge()

    @classmethod
    def joined(cls, samples: Sequence[Self]) -> Self:
        rows = pl.concat(sample._rows for sample in samples)
        return cls(rows, any(sample._has_repeats for sample in samples))

    def __iadd__(self, other: Self) -> Self:
        return self.joined([self, other])

    def _merge(self) -> None:
        lots = self._rows["lot"].unique().bottom_k(_SAMPLED)
        self._rows = self._by(*_PLACE).filter(pl.col("lot").is_in(lots.implode()))

    def _by(self, *keys: str) -> pl.DataFrame:
        ranges = pl.col("^least .*$").min(), pl.col("^most .*$").max()
        return self._rows.group_by(keys).agg(pl.sum("rows"), *ranges)

    @property
    def values(self) -> int:
        return self._rows["lot"].n_unique()

    @property
    def repeats(self) -> bool:
        """Whether rows of one model share a value."""
        if self._repeats_in_a_split:
            return True
        return not (self._in_splits.is_empty() or self.restarts_in_splits)

    @property
    def restarts_in_splits(self) -> bool:
        """Whether each split numbers its own rows or units.

        Their labels then differ. With no labels, each split has the values of the smallest, once.
        """
        if self._in_splits.is_empty():
            return False
        if self._rows[f"least {_LABEL}"].n_unique() > 1:
            of_labels = self._rows[f"least {_LABEL}"] == self._rows[f"most {_LABEL}"]
            is_by_unit = float(of_labels.sum()) >= _NESTED * len(of_labels)
            return is_by_unit and self._share_with_one(self._in_splits, _LABEL) < _NESTED
        smallest = self._rows.group_by("model", "split").len().group_by("model").min()["len"].sum()
        return not self._repeats_in_a_split and len(self._in_splits) >= _NESTED * float(smallest)

    @property
    def _repeats_in_a_split(self) -> bool:
        return self._has_repeats or bool((self._rows["rows"] > 1).any())

    @property
    def _in_splits(self) -> pl.DataFrame:
        """The values that a model has in several splits."""
        several = self._rows.filter(pl.len().over("lot", "model") > 1)
        return self._by("lot", "model").join(several, ["lot", "model"], "semi")

    @property
    def pairs(self) -> bool:
        """Whether some model shares most of its values with others."""
        held = self._by("lot", "model").with_columns(is_shared=pl.len().over("lot") > 1)
        return bool((held.group_by("model").agg(pl.mean("is_shared"))["is_shared"] >= 0.5).any())

    def is_nested_in(self, column: str) -> bool:
        return self._share_with_one(self._by("lot", "model"), column) >= _NESTED

    @staticmethod
    def _share_with_one(groups: pl.DataFrame, column: str) -> float:
        has_one = groups[f"least {column}"] == groups[f"most {column}"]
        return float(groups["rows"].filter(has_one).sum()) / float(groups["rows"].sum())


def _sample(source: Source, number: int, names: list[str], config: Config) -> dict[str, _Sample]:
    """Sample each named column. `number` tells this source's models from those of the others."""
    data, split_column = config.data, config.split.column
    label = [data.label] if data.label and _is_plain(source, data.label) else []
    split = [split_column] if split_column and _is_plain(source, split_column) else []
    by = [name for name in data.by if name in source.names and not source.type_of(name).num_fields]
    identifiers = {name: Identifier(source, [name]) for name in names}
    step = source.rows_an_example  # several labels of one example are no repeats

    def of_batch(batch: RawBatch) -> dict[str, _Sample]:
        def hashed(columns: list[str], start: int) -> Units:
            parts = (np.ascontiguousarray(identify(batch.keys[name])[::step]) for name in columns)
            return functools.reduce(cpu.hash_pairs, parts, np.full(batch.rows // step, start))

        values = {name: identifiers[name](batch.keys)[::step].copy() for name in names}
        model, side = hashed(by, number), hashed(split, 0)
        others, group = values | {_LABEL: hashed(label, 0)}, cpu.hash_pairs(model, side)
        samples = {}
        for name in names:
            rows = np.flatnonzero(~has_no_id(batch.keys[name])[::step])
            lots = cpu.hash_pairs(values[name][rows], np.zeros(len(rows), np.int64))
            placed = np.sort(cpu.hash_pairs(lots, group[rows]))
            ordered = np.sort(lots)  # np.unique would take many times as long
            least = ordered[run_starts(ordered)[:_SAMPLED]]
            is_kept = lots <= least.max(initial=np.iinfo(np.int64).min)
            rows = rows[is_kept]
            columns = dict(zip(_PLACE, (lots[is_kept], model[rows], side[rows]), strict=True))
            columns["rows"] = np.ones(len(rows), np.int64)
            for end in "least", "most":
                columns |= {f"{end} {other}": own[rows] for other, own in others.items()}
            samples[name] = _Sample(pl.DataFrame(columns), bool((placed[1:] == placed[:-1]).any()))
        return samples

    columns = list(dict.fromkeys([*names, *by, *split, *label]))
    return source.fold_columns("the columns that may be ids", columns, of_batch)
