"""The keys of a batch as they are read, with no array for a key that needs none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from calsweep.core.arrays import Codes, Floats, Indices, Mask, Units, map_arrays
from calsweep.core.lazy import Tensor
from calsweep.data.keys import Keys, Role


@dataclass(frozen=True)
class BatchKeys:
    """`Keys` says what each one means."""

    rows: range | Indices  # their numbers in the source
    role: Role | npt.NDArray[np.int8]
    label: Codes | Tensor  # a tensor on a GPU, if they were given there and are all classes
    model: Codes | None = None  # None if there is only one
    unit: Units | None = None  # None if it is the row's number
    weight: Floats | None = None
    truth: Units | None = None
    abstained: Mask | None = None
    unanswered: Mask | None = None
    fold: npt.NDArray[np.int8] | None = None  # None also if it is a hash of the unit
    slices: tuple[Codes, ...] = ()
    nll_among_others: Floats | None = None
    observed: Floats | None = None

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
        """On the host."""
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
        chosen: Mask = self.role == int(roles[0])
        for role in roles[1:]:
            chosen |= self.role == int(role)
        return chosen

    def slice_codes(self, slicing: int) -> Codes:
        return self.slices[slicing - 1] if slicing else self.models

    def expanded(self) -> Keys:
        """With an array for every key but a hashed fold, for work on single rows."""
        numbers = self.numbers
        role = np.full(len(self), self.role, np.int8) if isinstance(self.role, Role) else self.role
        unit = numbers if self.unit is None else self.unit
        filled: dict[str, Any] = {"label": self.labels, "model": self.models, "unit": unit}
        return Keys(numbers, role, **self._arrays | filled)
