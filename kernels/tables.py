"""The tables that kernels sum rows into, on any back end.

A table has some terms in each of its slots. Under a slicing of S slices, a row's slot is
(cell·S + slice)·buckets + bucket, where the cell is its bin, say, and the bucket a hash of its
unit. Invalid rows are counted in `faults`, and nowhere else.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import numpy.typing as npt

from calsweep.core.lazy import Tensor, torch
from calsweep.kernels.errors import NO_ERROR
from calsweep.kernels.rows import ORDERS, SCORES

FAR = 700  # in log-probability: at about this distance, float64 rounds a probability to 0
NO_ROW = 2**63 - 1
MEANS = "weight", *SCORES, "confidence_if_so", "rows"  # the terms of ScoreTables.means
_FINEST = 2.0**-78  # of the least weight: finer than that, a back end need not sum


class Table(NamedTuple):
    """On the host. Either every slot's terms, or a list of entries in which a slot may recur."""

    slots: npt.NDArray[np.int64] | None
    terms: npt.NDArray[np.float64]  # [slots or entries, terms]

    def of(self, terms: list[int]) -> Table:
        """With only these terms."""
        return Table(self.slots, self.terms.take(terms, axis=1))

    def totals(self, term: int, slices: int, buckets: int) -> npt.NDArray[np.float64]:
        """One term's sum in each slice, over all cells and buckets."""
        column = self.terms[:, term]
        if self.slots is None or slices == 1:
            shape = (-1, slices, buckets) if self.slots is None else (-1, 1, 1)
            return np.asarray(column.reshape(shape).sum(axis=(0, 2)))
        return np.bincount(self.slots // buckets % slices, column, slices).astype(float)


class Tables(Protocol):
    """Several tables that have the same terms."""

    def read(self) -> list[Table]: ...


class Shape(NamedTuple):
    sizes: Sequence[int]  # the slots of each table
    width: int  # the terms of a slot
    finest: float  # the least part of a term that matters
    greatest: float  # that a finite term can be


class Layout(NamedTuple):
    """How rows are parted, and where they are summed."""

    slices: tuple[int, ...]  # of each slicing
    buckets: int
    seed: int  # of the hash from unit to bucket
    weights: tuple[float, float] | None  # the least and the greatest, if rows have any

    def shape(self, cells: Sequence[int], width: int, greatest: float = math.inf) -> Shape:
        """A table for each of `cells` and each slicing, of terms up to `greatest` × a weight."""
        sizes = [count * slices * self.buckets for count in cells for slices in self.slices]
        lightest, heaviest = self.weights or (1, 1)
        greatest = min(greatest * max(1, heaviest**2), sys.float_info.max)
        return Shape(sizes, width, min(1, lightest**2) * _FINEST, greatest)


Allocate = Callable[[Shape], Tables]


class Faults(NamedTuple):
    """Counts of rows, each with the first one's number, or NO_ROW."""

    invalid: int = 0
    first_invalid: int = NO_ROW
    far: int = 0  # whose label is over FAR below the rest at the first β, but not impossible
    first_far: int = NO_ROW

    def __iadd__(self, other: Faults) -> Faults:  # type: ignore[misc,override]
        return Faults(
            self.invalid + other.invalid,
            min(self.first_invalid, other.first_invalid),
            self.far + other.far,
            min(self.first_far, other.first_far),
        )


class ScoreTables(NamedTuple):
    """For each β and then each slicing. All terms but counts of rows are weighted."""

    layout: Layout
    cuts: Tensor  # [M, cells]: cell i has cuts[i − 1] < confidence <= cuts[i]. They end in inf
    most_nll: float  # that a row counts with
    means: Tables  # of MEANS, in one cell
    bins: Tables  # of the weight, confidence and outcome; with weights also of w² and the rows
    worst_nll: Tensor  # [M, the slices of all slicings], or NaN if any is
    infinite_nll: Tensor  # [M] rows
    faults: Tensor
    errors: Tensor  # [models, any]: the greatest keys of errors.py at the first β, descending
    is_of_class_1: bool  # whether the confidence is, so that a low one can be an error too

    @classmethod
    def empty(
        cls,
        layout: Layout,
        allocate: Allocate,
        send: Callable[[np.ndarray], Tensor],
        cuts: Sequence[npt.NDArray[np.float64]],
        most_nll: float = math.inf,
        errors: int = 0,
        is_of_class_1: bool = False,
    ) -> Self:
        """`cuts` are the inner edges under each β, and `send` copies an array to the device."""
        cells = [len(inner) + 1 for inner in cuts]
        padded = np.full((len(cuts), max(cells)), np.inf)
        for row, inner in zip(padded, cuts, strict=True):
            row[: len(inner)] = inner
        return cls(
            layout,
            send(padded),
            most_nll,
            allocate(layout.shape([1] * len(cuts), len(MEANS))),
            allocate(layout.shape(cells, 5 if layout.weights else 3, greatest=2)),
            send(np.full((len(cuts), sum(layout.slices)), -np.inf)),
            send(np.zeros(len(cuts), np.int64)),
            send(np.array(Faults())),
            send(np.full((layout.slices[0], errors), NO_ERROR)),
            is_of_class_1,
        )


class DerivativeTables(NamedTuple):
    """Of the rows that `Derivatives` uses. The layout's only slicing is by model."""

    layout: Layout
    # For each β, with a slot for each group: the weight, the ORDERS times it, w², and the rows.
    groups: Tables
    # At the first β: the weight, the first two derivatives times it, and with weights the rows.
    slopes: Tables
    steepest: Tensor  # [2, models]: the greatest of minus those slopes, and of the slopes
    impossible: Tensor  # [groups] valid rows whose label has probability 0
    faults: Tensor

    @classmethod
    def empty(
        cls,
        layout: Layout,
        allocate: Allocate,
        send: Callable[[np.ndarray], Tensor],
        groups: int,
        betas: int,
    ) -> Self:
        # The slope of saturated rows must keep its sign, however small it is.
        by_group = Shape([groups] * betas, ORDERS + 3, math.ulp(0), sys.float_info.max)
        return cls(
            layout,
            allocate(by_group),
            allocate(layout.shape([1], 4 if layout.weights else 3)),
            send(np.full((2, *layout.slices), -np.inf)),
            send(np.zeros(groups, np.int64)),
            send(np.array(Faults())),
        )


class ColumnTables(NamedTuple):
    """For each slicing: the weight, each column times it, and with weights the rows."""

    layout: Layout
    cells: int
    columns: int
    sums: Tables

    @classmethod
    def empty(
        cls, layout: Layout, allocate: Allocate, _send: object, cells: int, columns: int
    ) -> Self:
        width = 1 + columns + bool(layout.weights)
        shape = layout.shape([cells], width, greatest=math.inf if columns else 1)
        return cls(layout, cells, columns, allocate(shape))


def check_terms(terms: Tensor, shape: tuple[int, ...], *masks: Tensor | None) -> None:
    if (terms.dtype, terms.shape) != (torch.float64, shape):
        raise ValueError(f"the terms must be float64, in the shape {shape}")
    if any(m is not None and (m.dtype, m.shape) != (torch.bool, shape[-1:]) for m in masks):
        raise ValueError("masks need one bool a row")


def check_cells(cells: Tensor | None, rows: int) -> None:
    if cells is not None and (cells.dtype, cells.shape) != (torch.int32, (rows,)):
        raise ValueError("cells need one int32 a row")
