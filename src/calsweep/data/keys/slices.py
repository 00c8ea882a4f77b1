"""The sets of rows that are reported separately: each whole model, and its slices."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Codes, Floats, Indices
from calsweep.core.errors import InputError
from calsweep.data.keys import BatchKeys, Keys
from calsweep.data.kinds.labels import Columns
from calsweep.io.read.columns import Coded, Groups, floats, rows_by_code
from calsweep.io.read.names import readable
from calsweep.io.read.source import Source
from calsweep.io.results.schema import WHOLE

QUANTILE_ROWS = 1_000_000  # beyond which quantiles are those of a sample
SliceName = tuple[int, str, str | None]


class Ranges:
    def __init__(
        self,
        edges: Any,
        shown: list[str] | None = None,
        read: Callable[[pa.Array], Floats] | None = None,
    ) -> None:
        """Cut at these edges. For times, `shown` spells them, and `read` makes a column numbers."""
        self.edges, self._read = np.asarray(edges, float), read
        shown = shown or list(map(as_text, self.edges))
        between = [f"[{low}, {high})" for low, high in itertools.pairwise(shown)]
        self.names = pa.array([f"<{shown[0]}", *between, f">={shown[-1]}"] if shown else ["any"])

    def coded(self, column: pa.Array) -> Coded:
        """Number each row by its range. NaN and null are one more range."""
        values, edges = (self._read or floats)(column), self.edges
        if pa.types.is_floating(column.type) and not self._read:  # float32's 0.7 is on that edge
            with np.errstate(over="ignore"):
                edges = edges.astype(column.type.to_pandas_dtype())
        codes = np.where(np.isnan(values), len(self.names), edges.searchsorted(values, "right"))
        return Coded(codes.astype(np.int32), pa.array([*range(len(self.names)), None], pa.int32()))


def around_quantiles(values: Floats, count: int) -> list[Floats]:
    """Find the two values on either side of each cut into `count` ranges at quantiles.

    There may be fewer, as equal values stay together.
    """
    values = np.sort(values[np.isfinite(values)])
    distinct = np.unique(values)
    if len(distinct) < 2:
        return []
    places = distinct.searchsorted(values[np.arange(1, count) * len(values) // count])
    return [distinct[at - 1 : at + 1] for at in np.unique(places.clip(1))]


def shortest(below: float, first: float) -> float:
    """Find the number with the fewest digits that is above `below`, and up to `first`."""
    middle = below / 2 + first / 2
    rounded = (float(f"{near:.{digits}g}") for digits in range(1, 18) for near in (first, middle))
    return next(edge for edge in rounded if below < edge <= first)


def as_text(edge: float) -> str:
    return repr(float(edge)).removesuffix(".0")


class Slice(NamedTuple):
    model: int
    by: str = WHOLE
    value: str | None = WHOLE
    slicing: int = 0  # the number of its slicing
    code: int = 0  # its number there

    @property
    def is_whole(self) -> bool:
        return self.by == self.value == WHOLE

    @property
    def name(self) -> SliceName:
        return self.model, self.by, self.value


class Slicing:
    """One partition of each model's rows. Slicing 0 has no columns, and one slice a model."""

    def __init__(
        self,
        number: int,
        columns: Sequence[str],
        models: int,
        source: Source,
        groups: Groups | None = None,
        cuts: Mapping[str, Ranges] | None = None,
    ) -> None:
        """`groups` must come from the columns that `crossed` returns."""
        self.number, self.columns, self._models, self._groups = number, columns, models, groups
        self.by, self._cuts = joined(columns) or WHOLE, cuts or {}
        self.keys = groups.values[models > 1 :] if groups else []  # with ranges by their numbers
        if groups is None:
            self.values: dict[str, pa.Array] = {}
            self.slices = [Slice(model, code=model) for model in range(models)]
            return
        self.values = dict(zip(columns, self.keys, strict=True))  # by slice
        for name in self.values.keys() & self._cuts.keys():
            self.values[name] = self._cuts[name].names.take(self.values[name])
        of_model = groups.values[0].to_pylist() if models > 1 else [0] * groups.size
        named = (readable(each, source.frequency_of(name)) for name, each in self.values.items())
        self.names = list(zip(*named, strict=True))  # by slice, with a part for each column
        self.slices = []
        for code, (model, parts) in enumerate(zip(of_model, self.names, strict=True)):
            self.slices.append(Slice(model, self.by, joined(parts), number, code))
        if self.by == WHOLE and (WHOLE,) in self.names:
            fault = f"the slice {WHOLE}={WHOLE} would have the name of the overall results"
            raise InputError(f"{source.name}: {fault}. Rename that column.")

    def __len__(self) -> int:
        return len(self.slices)

    def find(self, keys: BatchKeys, columns: Columns) -> Codes:
        assert self._groups is not None
        return self._groups.find(crossed(keys, columns, self.columns, self._models, self._cuts))


def crossed(
    keys: BatchKeys, columns: Columns, names: Sequence[str], models: int, cuts: Mapping[str, Ranges]
) -> list[pa.Array | Coded]:
    """Give the columns that tell the slices of a slicing apart."""
    of_model = [Coded(keys.models, pa.array(np.arange(models)))] if models > 1 else []
    return [*of_model, *(cuts[n].coded(columns[n]) if n in cuts else columns[n] for n in names)]


def slices_of(keys: Keys, slicings: Sequence[Slicing]) -> Iterator[tuple[Slice, Indices]]:
    """Yield each slice that has any of these rows, with their indices."""
    for slicing in slicings:
        members = rows_by_code(keys.slice_codes(slicing.number), len(slicing))
        yield from (pair for pair in zip(slicing.slices, members, strict=True) if len(pair[1]))


def joined(parts: Sequence[str | None]) -> str | None:
    """Join several parts as a line of CSV, in which null is empty and no two look alike."""
    if len(parts) == 1:
        return parts[0]

    def field(part: str) -> str:
        needs_quotes = not part or "," in part or '"' in part
        return '"' + part.replace('"', '""') + '"' if needs_quotes else part

    return ",".join("" if part is None else field(part) for part in parts)
