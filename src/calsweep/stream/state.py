"""What an Accumulator holds, and the same as tensors and plain values, which torch.load takes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core import wire
from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.data.keys import Role
from calsweep.data.keys.units import Restarts
from calsweep.engine.partial import Partial
from calsweep.io.read.chunks import Chunk
from calsweep.io.read.given import addressable
from calsweep.io.read.memory import Offset
from calsweep.io.read.source import Reduction
from calsweep.stats.summary import FarLabels, Summary
from calsweep.stats.summary.frames import from_frames, to_frames
from calsweep.stats.summary.rows import Calibrator

VERSION = 4


@dataclass(frozen=True)
class State:
    layout: Chunk | None = None  # None before the first batch
    partial: Partial | None = None  # the earliest rows
    start: Offset = field(default_factory=Offset)  # how many those are
    chunks: tuple[Chunk, ...] = ()  # the rows after them

    @property
    def end(self) -> Offset:
        return functools.reduce(Offset.after, self.chunks, self.start)

    def plain(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "layout": self.layout and _plain_chunk(self.layout),
            "folded": self.partial and _plain_partial(self.partial),
            "start": list(self.start),
            "chunks": list(map(_plain_chunk, self.chunks)),
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> State:
        if plain["version"] not in range(1, VERSION + 1):
            raise InputError(
                f"This state has the version {plain['version']}, and this calsweep reads "
                f"up to {VERSION}. Upgrade it."
            )
        return cls(
            plain["layout"] and _chunk(plain["layout"]),
            plain["folded"] and _partial(plain["folded"], plain["version"]),
            Offset(*plain["start"]),
            tuple(map(_chunk, plain["chunks"])),
        )


def settings_of(plain: Mapping[str, Any]) -> dict[str, Any]:
    """Read a state's settings. Version 1 has false for an abstention.credit_handoffs not given."""
    settings = dict(plain["settings"])
    if plain["version"] == 1:
        unsaid = '"credit_handoffs": false', '"credit_handoffs": null'
        settings["config"] = settings["config"].replace(*unsaid)
    return settings


def _plain_chunk(held: Chunk) -> dict[str, Any]:
    chunk = held.copied()
    columns: dict[str, Any] = dict(chunk.columns)
    for name, column in chunk.columns.items():
        if isinstance(column, pa.Array):
            columns[name] = {"arrow": _packed(pa.table([column], [name]))}
    reduction = chunk.reduction and list(chunk.reduction)
    return vars(chunk) | {"columns": columns, "reduction": reduction}


def _chunk(plain: Mapping[str, Any]) -> Chunk:
    columns = dict(plain["columns"])
    for name, column in plain["columns"].items():
        if isinstance(column, torch.Tensor):
            columns[name] = addressable(name, column).clone(memory_format=torch.contiguous_format)
        else:
            columns[name] = _unpacked(column["arrow"])[0].combine_chunks()
    reduction = plain["reduction"] and Reduction(*plain["reduction"])
    shapes = list(map(tuple, plain["shapes"]))
    return Chunk(
        columns, shapes, plain["role"], plain["has_sequences"], reduction, plain.get("members", 0)
    )


def _plain_partial(partial: Partial) -> dict[str, Any]:
    summary, restarts = partial.summary, partial.restarts
    return {
        "counts": partial.counts.tolist(),
        "has_ids": partial.has_ids,
        "slices": list(map(_packed, partial.slices)),
        "slicings": [
            {name: _packed(frame.to_arrow()) for name, frame in to_frames(part).items()}
            for part in summary.slicings.values()
        ],
        "dropped": summary.dropped,
        "infinite_nll": [[*calibrator, rows] for calibrator, rows in summary.infinite_nll.items()],
        "far": summary.far and list(summary.far),
        "warnings": list(summary.warnings),
        "span": partial.span,
        "remarks": dict(partial.remarks),
        "classes": partial.classes,
        "has_old_cells": partial.has_old_cells,
        "lacks_log_odds": summary.lacks_log_odds,
        "restarts": restarts and [restarts.steps, restarts.rises, restarts.seen.tolist()],
    }


def _partial(plain: Mapping[str, Any], version: int) -> Partial:
    slices, slicings = list(map(_unpacked, plain["slices"])), {}
    for number, packed in enumerate(plain["slicings"]):
        frames = {name: pl.DataFrame(_unpacked(content)) for name, content in packed.items()}
        if version == 1 and '["units"]' not in frames:
            frames['["sizes"]'] = _with_cubes(frames['["sizes"]'])
        slicings[number] = from_frames(frames, len(slices[number]))
    infinite = {Calibrator(name, fixed): rows for name, fixed, rows in plain["infinite_nll"]}
    far = FarLabels(*plain["far"]) if plain.get("far") else None
    summary = Summary(
        slicings, [], plain["dropped"], 0, infinite, far, list(plain.get("warnings", ()))
    )
    summary.lacks_log_odds = plain.get("lacks_log_odds", 0)
    restarts = None
    if plain.get("restarts"):
        steps, rises, seen = plain["restarts"]
        restarts = Restarts(steps, rises, np.array(seen, np.int64).reshape(-1, 3))
    counts, span = np.array(plain["counts"]), plain.get("span")
    counts = np.insert(counts, -1, [0] * (len(Role) + 1 - len(counts)))  # for the later roles
    partial = Partial(counts, slices, summary, plain["has_ids"], restarts, span and tuple(span))
    return partial._replace(
        remarks=dict(plain.get("remarks", {})),
        classes=plain.get("classes", 0),
        has_old_cells=plain.get("has_old_cells", True),
    )


def _with_cubes(sizes: pl.DataFrame) -> pl.DataFrame:
    """Add the cubes of the units' weights, which version 1 lacks: the least its squares allow."""
    if "units" not in sizes.columns:
        rows = sizes["rows"].cast(pl.Float64)
        if rows.equals(sizes["weight"]) and rows.equals(sizes["squares"]):
            return sizes
        sizes = sizes.with_columns(units=rows, unit_squares="squares")
    cubes = pl.col("unit_squares") * (pl.col("unit_squares") / pl.col("weight"))
    return sizes.with_columns(unit_cubes=cubes.fill_nan(0))


def _packed(table: pa.Table) -> Tensor:
    return torch.frombuffer(bytearray(wire.as_stream(table)), dtype=torch.uint8)


def _unpacked(content: Tensor) -> pa.Table:
    return pa.ipc.open_stream(content.cpu().numpy().tobytes()).read_all()
