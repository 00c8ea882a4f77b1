"""All that a row has besides its prediction: label, weight, unit, model, slices and fold."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from calsweep.core.arrays import Codes, Floats, Indices, Mask, Units, map_arrays
from calsweep.core.calendar import Ordinals
from calsweep.core.lazy import Tensor

NO_VERDICT = -1  # as a row with no answer may have


class Role(enum.IntEnum):
    """How a row is used. When cross-fitting, the evaluated rows are the fit rows too."""

    EVALUATED = 0
    FIT = 1
    UNSCORED = 2  # would be evaluated, but has no answer, or under some studies no label
    UNLABELLED = 3  # the same, in another split
    REJECTED = 4  # would be evaluated, but for a bad key
    REJECTED_ELSEWHERE = 5
    IGNORED = 6
    SHOWN = 7  # would be evaluated, but its period is not judged
    OUTSIDE = 8  # of the distribution: only the study ood sees it


@dataclass(frozen=True, kw_only=True)
class _OptionalKeys:
    """The keys that only some jobs have."""

    weight: Floats | None = None
    truth: Units | None = None  # the true class, where `label` only says right or wrong
    abstained: Mask | None = None
    unanswered: Mask | None = None
    fold: npt.NDArray[np.int8] | None = None
    slices: tuple[Codes, ...] = ()  # its slice under each slicing but the first, which is `model`
    period: Ordinals | None = None  # of data.time
    nll_among_others: Floats | None = None  # see InputKind
    observed: Floats | None = None  # an outcome that is a number, such as a share of votes
    # Under data.judge.
    verdict: npt.NDArray[np.int8] | None = None  # 1 for right, 0 for wrong, or NO_VERDICT
    is_labelled: Mask | None = None
    propensity: Floats | None = None  # that `weight` has been divided by; 1 with no label

    @property
    def is_approved(self) -> Mask:
        return np.asarray(self.verdict == 1)

    @property
    def own_weight(self) -> Floats | None:
        """The weights as data.weight has them, without the rows that each stands for."""
        if self.weight is None or self.propensity is None:
            return self.weight
        return self.weight * self.propensity


@dataclass(frozen=True)
class Keys(_OptionalKeys):
    """The keys of some rows, with an array for each."""

    row: npt.NDArray[np.int64]  # its number in the source
    role: npt.NDArray[np.int8]
    label: Codes
    model: Codes
    unit: Units  # the same number in every file

    def __len__(self) -> int:
        return len(self.row)

    @property
    def weights(self) -> Floats:
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def answered(self) -> Mask:
        return np.ones(len(self), np.bool_) if self.abstained is None else ~self.abstained

    @property
    def has_answer(self) -> Mask:
        """Whether it neither abstained nor went unanswered."""
        return self.answered if self.unanswered is None else self.answered & ~self.unanswered

    @property
    def is_blank(self) -> Mask:
        """The rows that abstained or went unanswered, and so count in accuracy without a score."""
        return self.has_role(Role.UNSCORED) & ~self.has_answer

    def successes_without_scores(self, has_classes: bool, credits_handoffs: bool) -> Mask:
        """Mark the blank rows whose outcome is a success. Beside classes, a label is no outcome."""
        is_credited = self.answered | credits_handoffs
        return np.asarray(self.is_blank & (self.label == 1) & is_credited & (not has_classes))

    def has_role(self, *roles: Role) -> Mask:
        return _is_among(self.role, roles)

    def slice_codes(self, slicing: int) -> Codes:
        return self.slices[slicing - 1] if slicing else self.model


@dataclass(frozen=True)
class BatchKeys(_OptionalKeys):
    """The keys of a batch as they are read, with no array for a key that needs none.

    The fold is None also where it is a hash of the unit.
    """

    rows: range | Indices  # their numbers in the source
    role: Role | npt.NDArray[np.int8]
    label: Codes | Tensor  # a tensor on a GPU, if they were given there and are all classes
    model: Codes | None = None  # None if there is only one
    unit: Units | None = None  # None if it is the row's number

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | Indices) -> BatchKeys:
        numbers = self.rows[rows] if isinstance(rows, slice) else self.numbers[rows]
        role = self.role if isinstance(self.role, Role) else self.role[rows]
        return BatchKeys(numbers, role, **map_arrays(lambda key: key[rows], self._arrays))

    @property
    def _arrays(self) -> dict[str, Any]:
        return {name: key for name, key in vars(self).items() if name not in ("rows", "role")}

    @property
    def nbytes(self) -> int:
        return sum(getattr(key, "nbytes", 0) for key in (*vars(self).values(), *self.slices))

    @property
    def numbers(self) -> Units:
        rows = self.rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    @property
    def labels(self) -> Codes:
        """The labels [n], on the host."""
        return self.label if isinstance(self.label, np.ndarray) else self.label.cpu().numpy()

    @property
    def models(self) -> Codes:
        return np.zeros(len(self), np.int32) if self.model is None else self.model

    @property
    def units(self) -> Units:
        return self.numbers if self.unit is None else self.unit

    def has_role(self, *roles: Role) -> Mask:
        if isinstance(self.role, Role):
            return np.full(len(self), self.role in roles)
        return _is_among(self.role, roles)

    def slice_codes(self, slicing: int) -> Codes:
        return self.slices[slicing - 1] if slicing else self.models

    @property
    def has_answer(self) -> Mask:
        """Whether it neither abstained nor went unanswered."""
        flags = [one for one in (self.abstained, self.unanswered) if one is not None]
        return ~np.any(flags, axis=0) if flags else np.ones(len(self), np.bool_)

    def expanded(self) -> Keys:
        """Make an array for every key but a hashed fold, for work on single rows."""
        numbers = self.numbers
        role = np.full(len(self), self.role, np.int8) if isinstance(self.role, Role) else self.role
        unit = numbers if self.unit is None else self.unit
        filled: dict[str, Any] = {"label": self.labels, "model": self.models, "unit": unit}
        return Keys(numbers, role, **self._arrays | filled)


def _is_among(of_rows: npt.NDArray[np.int8], roles: Sequence[Role]) -> Mask:
    chosen: Mask = of_rows == int(roles[0])
    for role in roles[1:]:
        chosen |= of_rows == int(role)
    return chosen
