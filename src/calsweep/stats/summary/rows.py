"""Scored rows, for the jobs that need them one by one."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.core.arrays import Floats, Indices, Mask, concatenate, take
from calsweep.core.fold import fold
from calsweep.core.lazy import Tensor, torch
from calsweep.data.keys import Keys, Role
from calsweep.io.read.columns import decoded

Array = npt.NDArray[Any]

_ROWS_FOR_THREADS = 1 << 20


class Calibrator(NamedTuple):
    name: str
    fixed_t: float | None = None

    @property
    def is_identity(self) -> bool:
        return self.name == "none" or self.fixed_t == 1

    @property
    def is_fitted(self) -> bool:
        return self.name not in ("none", "fixed")

    @property
    def is_scaling(self) -> bool:
        """Whether it divides the logits, or a forecast's z, by one temperature."""
        return self.name in ("temperature", "fixed", "sigma")

    @property
    def scored_as(self) -> "Calibrator":
        return NONE if self.is_identity else self


NONE, BEST = Calibrator("none"), Calibrator("best")
SumsKey = tuple[str, Calibrator | None]  # None for sums that all calibrators share


@dataclass(frozen=True)
class Scored:
    """Rows under one calibrator. During a pass they are tensors on the job's device."""

    confidence: Any  # c, in float64
    outcome: Any  # y
    correct: Any
    nll: Any
    brier: Any
    level: Any = None  # see `levels.level_of`; always on the host
    # By name: the columns that the input offers, and those that statistics and studies work out.
    more: dict[str, Any] = dataclasses.field(default_factory=dict)

    def column(self, name: str) -> Any:
        return self.more[name] if name in self.more else getattr(self, name)

    @property
    def residual(self) -> Array:
        return np.asarray(self.confidence - self.outcome)

    @property
    def confidence_if_so(self) -> Any:
        """c·y."""
        return self.confidence * self.outcome


class ScoredBatch(NamedTuple):
    """A batch under every calibrator."""

    scores: dict[Calibrator, Scored]  # always with the uncalibrated ones
    invalid: Tensor
    probabilities: Callable[[Calibrator], Tensor]  # of every class, [n, K]
    log_odds: Callable[[Calibrator, Indices], Floats]  # of some rows' confidence
    entropy: Callable[[Calibrator], Tensor]  # [n] float64


@dataclass(frozen=True)
class Rows:
    keys: Keys
    scores: dict[Calibrator, Scored]
    is_valid: Mask  # not so where the prediction is bad or blank, and its scores mean nothing
    notes: dict[str, Array]  # what studies have worked out from the predictions
    index: Indices  # its place in the whole that it was taken from, and so in `columns`
    columns: dict[str, pa.Array] = dataclasses.field(default_factory=dict)  # that studies read

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | Indices | Mask) -> "Rows":
        parts = take((self.keys, self.scores, self.is_valid, self.notes, self.index), rows)
        return Rows(*parts, self.columns)

    @property
    def is_scored(self) -> Mask:
        return self.is_valid & self.keys.has_role(Role.EVALUATED)

    @property
    def weights(self) -> Floats:
        return self.keys.weights

    def column(self, name: str) -> pa.Array:
        return self.columns[name].take(self.index)

    def renumbered(self, chosen: Mask) -> "Rows":
        """Take the chosen rows with their own `columns`, and `index` starting again from 0."""
        rows = self[chosen]
        columns = {name: rows.column(name) for name in rows.columns}
        return dataclasses.replace(rows, index=np.arange(len(rows)), columns=columns)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Join the parts in the order of the source, whichever rank had each."""
        parts = sorted(parts, key=lambda part: part.keys.row[:1].tolist())
        by_part = ((p.keys, p.is_valid, p.notes, *p.scores.values()) for p in parts)
        nests = zip(*by_part, strict=True)
        workers = torch.get_num_threads() if sum(map(len, parts)) > _ROWS_FOR_THREADS else 1
        joined = fold([nests], lambda nest: [concatenate(nest)], workers)
        assert joined
        keys, is_valid, notes, *scores = joined
        columns = {
            name: pa.concat_arrays([decoded(part.column(name)) for part in parts])
            for name in parts[0].columns
        }
        by_calibrator = dict(zip(parts[0].scores, scores, strict=True))
        return Rows(keys, by_calibrator, is_valid, notes, np.arange(len(keys)), columns)
