"""The sets of rows that are reported apart: each model as a whole, and its slices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from calsweep import limits
from calsweep.grouping.bootstrap import Bootstrap, Sample
from calsweep.read.coded import Coded, Groups, group, rows_by_code, texts
from calsweep.read.keys import Keys
from calsweep.read.screen import Mask
from calsweep.results.schema import WHOLE

SliceName = tuple[int, str, str | None]


class Slice(NamedTuple):
    model: int
    by: str
    value: str | None
    rows: npt.NDArray[np.intp] | None  # None for every row of the job
    is_partial: bool = False  # only the rows that a baseline has too

    @classmethod
    def whole(cls, model: int) -> "Slice":
        """To name a model. Its rows are right only if it is the job's only one."""
        return cls(model, WHOLE, WHOLE, None)

    @property
    def is_whole(self) -> bool:
        return self.by == self.value == WHOLE

    @property
    def first(self) -> int:
        return 0 if self.rows is None else int(self.rows[0])

    @property
    def name(self) -> SliceName:
        return self.model, self.by, self.value

    @property
    def members(self) -> slice | npt.NDArray[np.intp]:
        return slice(None) if self.rows is None else self.rows

    def size(self, keys: Keys) -> int:
        return len(keys if self.rows is None else self.rows)

    def part(self, chosen: Mask) -> "Slice":
        rows = np.flatnonzero(chosen) if self.rows is None else self.rows[chosen]
        return self if chosen.all() else self._replace(rows=rows, is_partial=True)

    def sample(self, keys: Keys, bootstrap: Bootstrap) -> Sample:
        weights = None if keys.weight is None else keys.weight[self.members]
        return Sample(bootstrap, keys.unit[self.members], weights)

    def take(self, columns: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.rows is None:
            return columns
        rows = torch.from_numpy(self.rows).to(columns[0].device)
        distinct = {id(column): column for column in columns}  # outcomes are mostly `correct` too
        taken = {key: column.index_select(0, rows) for key, column in distinct.items()}
        return [taken[id(column)] for column in columns]


def count_slices(keys: Keys, models: int, slicings: Sequence[Sequence[str]], source: str) -> int:
    count = models + sum(_groups(keys, models, columns).size for columns in slicings)
    what = f"{source}: slices by {[list(columns) for columns in slicings]}"
    limits.enforce(count, limits.SLICES, what, "Slice by columns with fewer values.")
    return count


def each_slice(keys: Keys, models: int, slicings: Sequence[Sequence[str]]) -> Iterator[Slice]:
    if models == 1:
        yield Slice.whole(0)
    for columns in slicings if models == 1 else [(), *slicings]:
        groups = _groups(keys, models, columns)
        names = zip(*(texts(values).to_pylist() for values in groups.values[1:]), strict=True)
        values = map(joined, names) if columns else [WHOLE] * groups.size
        rows = rows_by_code(groups.codes, groups.size)
        for model, value, members in zip(groups.values[0].to_pylist(), values, rows, strict=True):
            yield Slice(model, joined(columns) or WHOLE, value, members)


def _groups(keys: Keys, models: int, columns: Sequence[str]) -> Groups:
    return group([Coded(keys.model, pa.array(range(models))), *(keys.slices[c] for c in columns)])


def joined(parts: Sequence[str | None]) -> str | None:
    """One part as it is; several as a line of CSV, in which null is empty and no two look alike."""
    if len(parts) == 1:
        return parts[0]

    def field(part: str) -> str:
        needs_quotes = not part or "," in part or '"' in part
        return '"' + part.replace('"', '""') + '"' if needs_quotes else part

    return ",".join("" if part is None else field(part) for part in parts)
