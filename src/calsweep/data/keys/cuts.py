"""`slice_bins`: a numeric column as a few ranges, each closed on its left."""

import itertools
from typing import Any, Self

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Floats
from calsweep.io.read.columns import Coded, floats

SAMPLE_ROWS = 1_000_000  # beyond which quantiles are those of a sample


class Cuts:
    def __init__(self, edges: Any) -> None:
        self.edges = np.asarray(edges, float)
        shown = list(map(as_text, self.edges))
        between = [f"[{low}, {high})" for low, high in itertools.pairwise(shown)]
        self.names = pa.array([f"<{shown[0]}", *between, f">={shown[-1]}"] if shown else ["any"])

    @classmethod
    def at_quantiles(cls, values: Floats, count: int) -> Self:
        """Equal values stay together, so there may be fewer ranges."""
        values = np.sort(values[np.isfinite(values)])
        if len(distinct := np.unique(values)) < 2:
            return cls([])
        places = distinct.searchsorted(values[np.arange(1, count) * len(values) // count])
        return cls([shortest(*distinct[at - 1 : at + 1]) for at in np.unique(places.clip(1))])

    def coded(self, column: pa.Array) -> Coded:
        """NaN and null are one more range."""
        values, edges = floats(column), self.edges
        if pa.types.is_floating(column.type):  # float32's 0.7 lies on an edge of 0.7
            with np.errstate(over="ignore"):
                edges = edges.astype(column.type.to_pandas_dtype())
        codes = np.where(np.isnan(values), len(self.names), edges.searchsorted(values, "right"))
        return Coded(codes.astype(np.int32), pa.array([*range(len(self.names)), None], pa.int32()))


def shortest(below: float, first: float) -> float:
    """The number with the fewest digits that is above `below`, and up to `first`."""
    middle = below / 2 + first / 2
    rounded = (float(f"{near:.{digits}g}") for digits in range(1, 18) for near in (first, middle))
    return next(edge for edge in rounded if below < edge <= first)


def as_text(edge: float) -> str:
    return repr(float(edge)).removesuffix(".0")
