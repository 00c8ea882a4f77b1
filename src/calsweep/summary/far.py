"""Labels that are scored absurdly low, as by an API's -9999. One can swamp an NLL or a fit."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from calsweep.errors import counted
from calsweep.keys import Floats, Units
from calsweep.read.source import Source

_FAR = 700  # in log-probability: at about this distance, float64 rounds a probability to 0


class FarLabels(NamedTuple):
    rows: int
    first: int  # its number in the source

    @classmethod
    def among(cls, rows: Units, distances: Floats) -> FarLabels | None:
        """Given how far each row's label is below its top class."""
        far = np.flatnonzero(distances > _FAR)
        far = far[np.isfinite(distances[far])]
        return cls(len(far), int(rows[far[0]])) if len(far) else None

    def __iadd__(self, other: FarLabels) -> FarLabels:  # type: ignore[misc,override]
        return FarLabels(self.rows + other.rows, min(self.first, other.first))

    def warning(self, source: Source) -> str:
        file, row = source.locate(self.first)
        return (
            f"{file}, row {row} (counting from 0): the label's log-probability is below -{_FAR}, "
            "as with an API's -9999 for a token that it did not list. That holds for "
            f"{counted(self.rows, 'row')}, which can swamp the NLL and a fit. Set data.clip, as in "
            "data.clip=1e-6, to limit what one row can weigh."
        )
