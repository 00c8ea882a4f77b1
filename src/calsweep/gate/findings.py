"""Where a job's figures go: into the table `metrics`, and before the gate."""

from typing import NamedTuple

from calsweep.gate.verdicts import Gate, Reread, Subject
from calsweep.grouping.bootstrap import Sample
from calsweep.grouping.slices import Slice
from calsweep.metrics.estimate import MetricValues
from calsweep.results.tables import JobTables
from calsweep.score import Calibrator


class Findings(NamedTuple):
    tables: JobTables
    gate: Gate
    level: float

    def add(
        self,
        each: Slice,
        calibrator: Calibrator,
        readings: MetricValues,
        sample: Sample | None = None,
        reread: Reread | None = None,
        *,
        always_binds: bool = False,
    ) -> None:
        """Figures that come without their sample must state their rows.

        Some belong to no calibrator that `gate.calibrator` could choose, and so always bind.
        """
        subject = Subject(each, calibrator, sample, reread, always_binds)
        for figure, reading in readings.items():
            self.tables.metrics.add(
                **subject.columns,
                **figure._asdict(),
                n=subject.rows_of(reading),
                **reading.estimate(self.level)._asdict(),
            )
        self.gate.check(subject, readings)
