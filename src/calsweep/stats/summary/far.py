"""Labels that are scored absurdly low. One can swamp an NLL or a fit."""

from __future__ import annotations

from typing import NamedTuple

from calsweep.core.errors import counted
from calsweep.io.read.source import Source
from calsweep.kernels.tables import FAR, Faults


class FarLabels(NamedTuple):
    rows: int
    first: int  # its number in the source

    @classmethod
    def of(cls, faults: Faults) -> FarLabels | None:
        return cls(faults.far, faults.first_far) if faults.far else None

    def __iadd__(self, other: FarLabels) -> FarLabels:  # type: ignore[misc,override]
        return FarLabels(self.rows + other.rows, min(self.first, other.first))

    def warning(self, source: Source) -> str:
        file, row = source.locate(self.first)
        return (
            f"{file}, row {row} (counting from 0): the label's log-probability is below -{FAR}. "
            f"That holds for {counted(self.rows, 'row')}, which can swamp the NLL and a fit. "
            "Set data.clip, as in data.clip=1e-6, to limit what one row can weigh."
        )
