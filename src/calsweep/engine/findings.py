"""Where a job's figures go: the tables `metrics`, `bins` and `comparisons`, and the gate."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from calsweep.data.keys.slices import Slice
from calsweep.gate.compare.pairs import Lacking
from calsweep.gate.missing import pull_of, pulled, worst_difference
from calsweep.gate.verdicts import Gate, Recompute, Subject
from calsweep.io.results.tables import JobTables
from calsweep.stats.metrics.estimate import Better, Estimate, MetricValue, MetricValues
from calsweep.stats.metrics.within_bins import accuracy_limits
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.tally.bins import Bins
from calsweep.stats.tally.sample import Sample

_MOST_CODES, _MOST_CALIBRATORS = 1 << 20, 1 << 12


class Findings:
    """Its figures are of one slice, or of several with an array for each value.

    A `rank` is the calibrator's place within its slice. Figures with none go to the table's end.
    """

    def __init__(
        self, tables: JobTables, gate: Gate, level: float, better: Mapping[str, Better]
    ) -> None:
        """`better` has the metrics that are compared."""
        self.tables, self.gate, self._level, self._better = tables, gate, level, better

    def add(
        self,
        where: Slice | Sequence[Slice],
        calibrator: Calibrator,
        values: MetricValues,
        sample: Sample | None = None,
        recompute: Recompute | None = None,
        *,
        rank: int | None = None,
        always_binds: bool = False,
    ) -> None:
        """Figures that come without their sample must state their rows.

        Some belong to no calibrator that `gate.calibrator` could choose, and so always bind.
        """
        columns = _columns(where, calibrator, rank)
        for key, value in values.items():
            rows = sample.rows if sample and value.rows is None else value.rows or 0
            estimate = value.estimate(self._level)
            self.tables.metrics.add(**columns, **key._asdict(), n=rows, **estimate._asdict())
        if not (gated := {key: value for key, value in values.items() if self.gate.covers(key)}):
            return
        sizes = (sample.rows, sample.units, sample.effective_units) if sample else (0, 0, 0)

        def check(one: Slice, of_one: MetricValues, *numbers: Any) -> None:
            subject = Subject(one, calibrator, recompute, always_binds, *numbers)
            self.gate.check(subject, of_one, len(values))

        if isinstance(where, Slice):
            check(where, gated, columns["order"], *sizes)
        else:
            for at, (one, *numbers) in enumerate(zip(where, columns["order"], *sizes, strict=True)):
                check(one, {key: value.at(at) for key, value in gated.items()}, *numbers)

    def add_worsening(
        self,
        where: Slice,
        calibrator: Calibrator,
        rank: int,
        values: MetricValues,
        sample: Sample,
        recompute: Recompute,
        unpaired: Callable[[str], float],
    ) -> None:
        """How much worse than the baseline a slice is. That goes to the gate alone."""
        sizes = sample.rows, sample.units, sample.effective_units
        order = _columns(where, calibrator, rank)["order"]
        subject = Subject(where, calibrator, recompute, False, order, *sizes, unpaired)
        self.gate.check(subject, values, len(values))

    def add_bins(
        self, where: Slice | Sequence[Slice], calibrator: Calibrator, rank: int, bins: Bins
    ) -> None:
        totals, (scheme, count, edges, _) = bins.observed, bins.binning
        means = [totals.mean(totals.confidence), totals.mean(totals.outcome)]
        means += accuracy_limits(bins) if bins.sample.bootstrap.resamples else []
        names = "n", "weight", "confidence", "accuracy", "ci_low", "ci_high"
        figures = np.full((len(names), *bins.counts.shape[:-1], count), np.nan)  # written as null
        figures[:2] = 0
        figures[:2, ..., bins.numbers] = bins.counts, totals.weight
        figures[2 : 2 + len(means), ..., bins.numbers] = np.where(bins.is_filled, means, np.nan)
        columns = _columns(where, calibrator, rank)
        self.tables.bins.add(
            **{name: v[:, None] if isinstance(v, np.ndarray) else v for name, v in columns.items()},
            scheme=scheme,
            bins=count,
            bin=np.arange(count),
            low=edges[:-1],
            high=edges[1:],
            **dict(zip(names, figures, strict=True)),
        )

    def add_differences(
        self,
        where: Slice | Sequence[Slice],
        calibrator: Calibrator,
        rank: int,
        ours: MetricValues,
        theirs: MetricValues,
        lacking: Callable[[str], Lacking] | None = None,
        **against: Any,
    ) -> None:
        """`against` has the columns compared, baseline and n. `lacking` takes a metric's name."""
        columns = _columns(where, calibrator, rank) | against
        for key in (key for key in ours if key in theirs and key.metric in self._better):
            difference = ours[key].paired_with(theirs[key], key.metric)
            estimate, rows = difference.estimate(self._level), ours[key].rows
            better, judged = self._better[key.metric], estimate
            if lacking and better:
                judged = _at_worst(
                    key.metric,
                    difference._replace(rows=rows),
                    estimate,
                    better,
                    lacking(key.metric),
                    against["n"],
                )
            self.tables.comparisons.add(
                **(columns if rows is None else columns | {"n": rows}),
                **key._asdict(),
                **estimate._asdict(),
                verdict=_verdict(judged, better),
            )


def _columns(
    where: Slice | Sequence[Slice], calibrator: Calibrator, rank: int | None
) -> dict[str, Any]:
    first = where if isinstance(where, Slice) else where[0]
    columns, code = Subject(first, calibrator).columns, np.asarray(first.code)[()]
    if not isinstance(where, Slice):
        columns["model"] = np.array([one.model for one in where])
        columns["slice"] = np.array([one.value for one in where], object)
        code = np.array([one.code for one in where])
    place = (first.slicing * _MOST_CODES + code) * _MOST_CALIBRATORS
    return columns | {"order": math.inf if rank is None else place + rank}


def _at_worst(
    metric: str,
    difference: MetricValue,
    estimate: Estimate,
    better: Better,
    lacking: Lacking,
    rows: int,
) -> Estimate:
    """Neither side may look better for the rows that it lacks."""
    down, up = lacking if better == "higher" else lacking[::-1]
    worst = worst_difference(metric, difference)
    return estimate._replace(
        ci_low=pulled(estimate.ci_low, pull_of(down, difference, rows), -worst),
        ci_high=pulled(estimate.ci_high, pull_of(up, difference, rows), worst),
    )


def _verdict(difference: Estimate, better: Better) -> Any:
    if better is None:
        return None
    gain, loss = difference.ci_low > 0, difference.ci_high < 0
    gain, loss = (gain, loss) if better == "higher" else (loss, gain)
    words = np.array(["inconclusive", "better", "worse", None], object)
    return words[1 * gain + 2 * loss + 3 * np.isnan(difference.ci_low)]
