"""The units and slices that a model lacks and others have, in its own source or in theirs.

Models that share no unit, or no slice of a column, are taken to be on different test sets.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from calsweep.core.arrays import take
from calsweep.core.lazy import cpu, scipy
from calsweep.core.settings import Config
from calsweep.data.keys import BatchKeys, Role
from calsweep.data.keys.counts import Grouped
from calsweep.data.keys.reader import KeyReader
from calsweep.data.keys.roles import weights_due
from calsweep.data.keys.slices import Slicing
from calsweep.data.keys.units import has_no_id, identify
from calsweep.engine.datasets import open_keys
from calsweep.io.read.columns import texts_by_row
from calsweep.io.read.source import RawBatch, Source
from calsweep.io.results.schema import WHOLE
from calsweep.stats.account import DUE, OF_OUTSIDE, Absences, Absent
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Summary

_PLACE = "by", "slice"
_SIZES = "rows", "weight"


def may_lack(config: Config) -> bool:
    """Whether a gate asks what each model lacks, and there is anything to tell that by."""
    has_keys = config.slices or config.data.id
    return config.is_gated() and config.data.due == "all" and bool(has_keys)


def holdings(source: Source, config: Config, is_alone: bool, as_text: bool) -> pl.DataFrame:
    """Sum each model's rows and weight by slice and unit. The unit is null without an id.

    `as_text` tells units apart by how their ids are spelled.
    """
    (reader, census), slicings = open_keys(source, config)
    own = _own_columns(reader)
    if source.listing and source.listing.absent:  # whose slices the predictions would have told
        own |= {name for name in source.names if name not in source.listing.columns}
    if not is_alone:  # a source's own rows decide its quantiles
        own |= {name for name, bins in config.slice_bins.items() if isinstance(bins, int)}
    slicings = [slicing for slicing in slicings if own.isdisjoint(slicing.columns)]
    greatest = census.weight_range[1]
    id_names = config.data.id or []

    sides = {False: DUE, True: (Role.OUTSIDE,)} if config.needs.outside else {False: DUE}

    def of_batch(batch: tuple[RawBatch, BatchKeys]) -> dict[tuple[int, bool], Grouped]:
        raw, keys = batch
        weight = weights_due(keys, greatest)
        units, ids = keys.units, [raw.keys[name] for name in id_names]
        if as_text:
            units = functools.reduce(cpu.hash_pairs, (identify(texts_by_row(one)) for one in ids))
        has_id = ~has_no_id(ids[0]) if ids else np.zeros(len(keys), np.bool_)
        ones = np.ones(len(keys), int)
        columns = {"unit": units, "has_id": has_id, "rows": ones, "weight": weight}
        held = {}
        for slicing in slicings:
            codes = slicing.find(keys, raw.keys) if slicing.number else keys.models
            for is_outside, roles in sides.items():
                rows = pl.DataFrame(take({"code": codes} | columns, keys.has_role(*roles)))
                rows = rows.with_columns(unit=pl.when("has_id").then("unit")).drop("has_id")
                held[slicing.number, is_outside] = Grouped(rows, ["code", "unit"])
        return held

    partitions = [reader.read(partition, False, id_names) for partition in reader.partitions]
    held = reader.fold_keys("what each model has", partitions, of_batch)
    return pl.concat(
        _named(held[slicing.number, is_outside].frame(), slicing, is_outside)
        for slicing, is_outside in itertools.product(slicings, sides)
    )


def absent_from_sums(plan: Plan, summary: Summary) -> Absences:
    """Find the units and slices that each model lacks, where a state of version 1 has only sums."""
    reader, census = plan.evaluated
    held = []
    for slicing in plan.slicings:
        if not _own_columns(reader).isdisjoint(slicing.columns):
            continue
        if units := summary.slicings[slicing.number].sizes.units:
            rows = pl.lit(1, pl.Int64) if plan.is_weighted else pl.col("weight").cast(pl.Int64)
            held.append(
                _named(units.frame().select("unit", "weight", code="group", rows=rows), slicing)
            )
        elif slicing.number:
            counts = census.slices[slicing.number].counts
            columns = {
                "code": np.arange(len(counts)),
                "rows": counts,
                "weight": counts.astype(float),
            }
            held.append(_named(pl.DataFrame(columns).with_columns(unit=None), slicing))
    return absent_from([pl.concat(held)], plan.units_span_parts)[0] if held else {}


def _own_columns(reader: KeyReader) -> set[str | None]:
    """Name the columns whose slices a model's own answers decide."""
    kind = reader.kind
    answers = reader.abstained, reader.unanswered, kind.data.prediction
    return {*kind.truth_columns, *kind.columns, *answers, *reader.made_up}


def _named(held: pl.DataFrame, slicing: Slicing, is_outside: bool = False) -> pl.DataFrame:
    schema = {"model": pl.Int64, "by": pl.String, "slice": pl.String}
    names = pl.DataFrame([where.name for where in slicing.slices], schema, orient="row")
    return names[held["code"]].hstack(held.drop("code")).with_columns(is_outside=is_outside)


def absent_from(held: Sequence[pl.DataFrame], has_ids: bool) -> list[Absences]:
    """Find what the models of each source lack, given the `holdings` of them all."""
    every = pl.concat(one.with_columns(source=number) for number, one in enumerate(held))
    every = every.with_columns(who=pl.struct("source", "model").rank("dense").cast(pl.Int64) - 1)
    found: list[pl.DataFrame] = []
    for (is_outside,), side in every.partition_by("is_outside", as_dict=True).items():
        named, prefix = side.drop_nulls("unit"), OF_OUTSIDE if is_outside else ""
        frames = [*(_absent_units(named) if len(named) else ()), *_absent_slices(side, has_ids)]
        found += (frame.with_columns(by=prefix + pl.col("by")) for frame in frames)
    models = dict(every.select("who", pl.struct("source", "model")).unique().rows())
    absences: list[dict[tuple[int, str, str | None], Absent]] = [{} for _ in held]
    for who, by, value, *sizes in (row for frame in found for row in frame.rows()):
        of_source = absences[models[who]["source"]]
        name = models[who]["model"], by, value
        earlier = of_source.get(name, Absent())
        of_source[name] = max(earlier, Absent(*sizes), key=lambda one: one.share)
    return [dict(sorted(one.items(), key=str)) for one in absences]


def _groups(held: pl.DataFrame, item: str) -> pl.DataFrame:
    """Add the column `group`, which models share if a chain of common items links them."""
    links = held.select("who", first=pl.min("who").over(item)).unique()
    size = int(held["who"].max()) + 1  # type: ignore[arg-type]
    graph = scipy.sparse.coo_array((np.ones(len(links)), links.to_numpy().T), (size, size))
    _, groups = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return held.with_columns(group=pl.Series(groups).gather(held["who"]))


def _lacking(held: pl.DataFrame, item: str) -> pl.DataFrame:
    """List each model with the items that only others of its group have."""
    due = held.select("group", item).unique()
    counts = held.group_by("group", "who").agg(own=pl.n_unique(item))
    short = counts.join(due.group_by("group").len(), "group").filter(pl.col("own") < pl.col("len"))
    owed = short.select("group", "who").join(due, "group")
    return owed.join(held, ["who", item], "anti", nulls_equal=True)


def _absent_units(every: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the rows, units and share that each model lacks in each slice. The share is the
    greater of that by units and that by weight, so repeats cannot dilute it."""
    wholes = _groups(every.filter(by=WHOLE, slice=WHOLE), "unit")
    lacking = _lacking(wholes, "unit")
    if lacking.is_empty():
        return
    grouped = every.join(wholes.select("who", "group").unique(), "who")
    mean = (pl.col("weight") / pl.col("rows")).max().alias("mean")
    due = grouped.group_by("group", *_PLACE, "unit").agg(pl.min("rows"), pl.max("weight"), mean)
    totals = due.group_by("group", *_PLACE).agg(pl.sum("weight", "mean").name.prefix("all_"))
    by_slice = lacking.join(due, ["group", "unit"]).group_by("who", "group", *_PLACE)
    absent = by_slice.agg(pl.sum("rows", "weight", "mean"), units=pl.len())
    absent = absent.join(totals, ["group", *_PLACE], nulls_equal=True)
    share = pl.max_horizontal(pl.col(name) / pl.col(f"all_{name}") for name in ("weight", "mean"))
    # Sums in another order must not change a job's fingerprint.
    yield absent.select("who", *_PLACE, "rows", "units", share.round_sig_figs(9))


def _absent_slices(every: pl.DataFrame, has_ids: bool) -> Iterator[pl.DataFrame]:
    """Yield the slices that each model lacks. Without ids, its whole also lacks their rows.

    A slice whose units a model has under another name, such as its own reason to stop, is left to
    `_absent_units`.
    """
    slices = every.filter((pl.col("by") != WHOLE) | pl.col("slice").ne_missing(WHOLE))
    slices = slices.group_by("who", *_PLACE).agg(pl.sum(*_SIZES))
    for held in slices.partition_by("by"):
        held = _groups(held, "slice")
        due = held.group_by("group", *_PLACE).agg(pl.max(*_SIZES))
        absent = _lacking(held, "slice").join(due, ["group", "slice"], nulls_equal=True)
        if has_ids and len(absent):
            of_slices = every.join(absent, _PLACE, "semi", nulls_equal=True).select(*_PLACE, "unit")
            elsewhere = of_slices.unique().join(every.select("who", "unit").unique(), "unit")
            absent = absent.join(elsewhere, ["who", *_PLACE], "anti", nulls_equal=True)
        yield absent.select("who", *_PLACE, "rows", units=0, share=1.0)
        if not has_ids:
            own = held.group_by("who").agg(own=pl.sum("weight"))
            share = (pl.col("weight") / (pl.col("weight") + pl.col("own"))).round_sig_figs(9)
            totals = absent.group_by("who").agg(pl.sum(*_SIZES)).join(own, "who")
            whole = pl.lit(WHOLE)
            yield totals.select("who", by=whole, slice=whole, rows="rows", units=0, share=share)
