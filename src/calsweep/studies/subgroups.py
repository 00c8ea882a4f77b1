"""A beam search for the few conditions on some columns under which the gap is largest."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Floats, Indices, Mask
from calsweep.data.keys.slices import as_text, shortest
from calsweep.io.read import types
from calsweep.io.read.columns import encode, floats
from calsweep.io.read.names import readable

FEWEST_ROWS = 20  # of a slice, among those that are searched

_RANGES, _MOST_VALUES = 32, 254  # of a column; each row's code then fits a byte
_EACH_VALUE = 64  # up to which the numbers of a column are all kept apart
_QUANTILE_ROWS = 20_000
_BEAM, _DEPTH = 4, 3
_COST = 9  # in z², of each value or bound in a name: about what the best of many gains by chance


class Feature:
    """A column as a few codes: its common values, or ranges of its numbers and then null."""

    def __init__(
        self, name: str, column: pa.Array, frequency: str | None, searched: Indices
    ) -> None:
        """Choose the codes, from the searched rows alone."""
        self.name, self._numbers = name, None if frequency else _as_numbers(column)
        if self._numbers is None:
            codes, values = encode(column)
            counts = np.bincount(codes[searched], minlength=len(values))
            common = np.argsort(-counts, kind="stable")[:_MOST_VALUES]
            common = common[counts[common] >= FEWEST_ROWS]
            places = np.full(len(values), len(common), np.uint8)
            places[common] = np.arange(len(common))
            self._codes, self._values = places[codes], readable(values.take(common), frequency)
            self.searched = self._codes[searched]
            self.low = self.high = np.arange(len(common))
            self.terms = np.ones(len(common))
        else:
            numbers = self._numbers[searched]
            self._cut(numbers)
            self.searched = np.zeros(len(numbers), np.uint8)
            for edge in self._edges:  # several times as fast as a binary search
                self.searched += numbers >= edge
            self.searched[np.isnan(numbers)] = len(self._edges) + 1
        self.size = int(self.high.max(initial=-1)) + 2

    def _cut(self, numbers: Floats) -> None:
        some = numbers[:: -(-len(numbers) // _QUANTILE_ROWS)]
        some = np.sort(some[np.isfinite(some)])
        distinct = np.unique(some)
        self._distinct = distinct if len(distinct) <= _EACH_VALUE else None
        if self._distinct is not None:
            self._edges = distinct[1:]
        else:  # the roundest number near each quantile, as the name will show it
            near = len(some) // (4 * _RANGES) + 1
            places = np.arange(1, _RANGES) * len(some) // _RANGES
            spans = zip(some[places - near], some[places + near], strict=True)
            edges = [shortest(a, b) if a < b else _above(a, distinct) for a, b in spans]
            self._edges = np.unique(edges)
        last = len(self._edges)
        low, high = np.triu_indices(last + 1)
        terms = (low > 0).astype(float) + (high < last)
        terms[low == high] = terms[low == high].clip(max=2 if self._distinct is None else 1)
        is_part = terms > 0
        self.low, self.high = np.append(low[is_part], last + 1), np.append(high[is_part], last + 1)
        self.terms = np.append(terms[is_part], 1)

    def holds(self, option: int, rows: Indices) -> Mask:
        """Tell which of these rows, searched or not, meet the option."""
        low, high = self.low[option], self.high[option]
        if self._numbers is None:
            return np.asarray(self._codes[rows] == low)
        numbers, edges = self._numbers[rows], np.r_[-np.inf, self._edges, np.nan]
        if low > len(self._edges):
            return np.asarray(np.isnan(numbers))
        if self._is_one_value(option):
            return np.asarray(numbers == self._distinct[low])  # type: ignore[index]
        return np.asarray((numbers >= edges[low]) & ~(numbers >= edges[high + 1]))

    def _is_one_value(self, option: int) -> bool:
        return self._distinct is not None and self.low[option] == self.high[option]

    def words(self, option: int) -> str:
        low, high, name = self.low[option], self.high[option], self.name
        if self._numbers is None or low > len(self._edges):
            value = self._values[low] if self._numbers is None else None
            return f"{name}={'null' if value is None else value}"
        if self._is_one_value(option):
            return f"{name}={as_text(self._distinct[low])}"  # type: ignore[index]
        if high == len(self._edges):
            return f"{name}>={as_text(self._edges[low - 1])}"
        start = f"{as_text(self._edges[low - 1])}<=" if low else ""
        return f"{start}{name}<{as_text(self._edges[high])}"


def _above(value: float, distinct: Floats) -> float:
    """Find the next distinct value, so that a quantile among equal values cuts after them."""
    return float(distinct[min(int(distinct.searchsorted(value)) + 1, len(distinct) - 1)])


def _as_numbers(column: pa.Array) -> Floats | None:
    """Read numbers, or give None. float32 is taken as printed, as is text of only numbers."""
    kind = types.plain(column.type)
    if kind == pa.string():
        with contextlib.suppress(pa.ArrowInvalid):
            column[:100].cast(pa.float64())  # which mostly fails at once
            codes, values = encode(column)
            if len(values) > _EACH_VALUE:
                return floats(values).take(codes)
    is_narrow = kind in (pa.float16(), pa.float32())
    if is_narrow and len(pc.unique(column[:10_000].cast(pa.float32()))) <= _EACH_VALUE:
        codes, values = encode(column)
        return floats(values.cast(pa.string())).take(codes)
    return floats(column) if types.is_number(kind) else None


class Subgroup(NamedTuple):
    merit: float  # z² of its gap beyond the overall one, minus the cost of its name
    conditions: tuple[tuple[int, int], ...]  # each a feature and one of its options, in their order


class BeamSearch:
    def __init__(
        self, features: Sequence[Feature], residuals: Floats, weights: Floats | None
    ) -> None:
        self._features, self._is_weighted = features, weights is not None
        scaled = np.ones(len(residuals)) if weights is None else weights / weights.mean()
        self._terms = [scaled * residuals]
        if self._is_weighted:
            self._terms += [scaled, scaled**2]
        self._spread = float(np.average(residuals**2, weights=scaled)) or 1
        self._left = np.arange(len(residuals))

    def subgroups(self, most: int) -> Iterator[Subgroup]:
        """Yield the best, and then the best of the rows that are left, while those stand out."""
        for number in range(most):
            best = self._best()
            if best is None or (number and best.merit <= _COST):
                return
            yield best
            if best.merit <= _COST:
                return
            is_left = np.ones(len(self._terms[0]), np.bool_)
            is_left[self._rows_under(best.conditions)] = False
            self._left = self._left[is_left[self._left]]

    def _best(self) -> Subgroup | None:
        totals = [terms[self._left].sum() for terms in self._terms]
        self._gap = abs(totals[0]) / (totals[1] if self._is_weighted else len(self._left))
        beam = seen = self._narrowed(())
        for _ in range(_DEPTH - 1):
            wider = sorted(set(beam), reverse=True)[:_BEAM]
            beam = [found for one in wider for found in self._narrowed(one.conditions)]
            seen = seen + beam
        best = max(seen, default=None)
        if best and len(best.conditions) > 1:
            # The first conditions were chosen without the later ones.
            for feature, _ in best.conditions:
                rest = tuple(other for other in best.conditions if other[0] != feature)
                best = max([best, *self._narrowed(rest)])
        return best

    def _rows_under(self, conditions: Sequence[tuple[int, int]]) -> Indices:
        rows = self._left
        for place, option in conditions:
            feature = self._features[place]
            codes = feature.searched[rows]
            rows = rows[(codes >= feature.low[option]) & (codes <= feature.high[option])]
        return rows

    def _narrowed(self, conditions: tuple[tuple[int, int], ...]) -> list[Subgroup]:
        """Find the best further condition on each other feature."""
        rows, found, used = self._rows_under(conditions), [], dict(conditions)
        terms = [None, *(terms[rows] for terms in self._terms)]
        spent = sum(self._features[place].terms[option] for place, option in conditions)
        for place, feature in enumerate(self._features):
            if place in used or not len(feature.low):
                continue
            codes = feature.searched.take(rows).astype(np.intp) + 1
            running = np.cumsum([np.bincount(codes, t, feature.size + 1) for t in terms], axis=1)
            count, total, *weights = running[:, feature.high + 1] - running[:, feature.low]
            weight, squares = weights or (count, count)
            is_fit = (count >= FEWEST_ROWS) & (count < len(rows)) & (squares > 0)
            excess = np.abs(total) - self._gap * weight
            z2 = excess * np.abs(excess) / (self._spread * np.where(is_fit, squares, 1))
            merit = np.where(is_fit, z2 - _COST * (spent + feature.terms), -math.inf)
            if is_fit.any():
                option = int(merit.argmax())
                found.append(Subgroup(merit[option], tuple(sorted([*conditions, (place, option)]))))
        return found
