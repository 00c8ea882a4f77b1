"""One slice's sums over all rows, and over those with a true label by the judge's verdict."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.binning import Binning
from calsweep.stats.statistics.bins import Bins, BinTotals, width_tally
from calsweep.stats.statistics.sample import Sample, Tally, replicates_first
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary import ALL, APPROVED, STRATA
from calsweep.stats.summary.rows import Calibrator


class Totals(NamedTuple):
    """The sums [..., B] of each stratum, in the order of `STRATA`."""

    graded: BinTotals  # whose outcome is the verdict
    approved: BinTotals
    rejected: BinTotals

    @property
    def labelled(self) -> BinTotals:
        return BinTotals(*np.add(self.approved, self.rejected))


def stratum(part: SliceView, name: str) -> SliceView | None:
    """View one stratum of a slice, or give None if it has no rows."""
    if (key := ("stratum", name)) not in part.cache:
        part.cache[key] = _of_sums(part, name) if part.is_summed else _of_rows(part, name)
    return part.cache[key]  # type: ignore[no-any-return]


def _of_sums(part: SliceView, name: str) -> SliceView | None:
    summary = part.summary.strata.get(name)
    has_rows = summary and summary.rows_in(part.slice)
    return summary.of(part.slice, part.bootstrap) if summary and has_rows else None


def _of_rows(part: SliceView, name: str) -> SliceView | None:
    if name != ALL:
        rows = part.rows[part.rows.keys.is_approved == (name == APPROVED)]
        return part.with_rows(rows) if len(rows) else None
    rows = part.graded
    keys = dataclasses.replace(rows.keys, weight=rows.keys.own_weight)
    scores = {
        calibrator: dataclasses.replace(scored, outcome=keys.is_approved, correct=keys.is_approved)
        for calibrator, scored in rows.scores.items()
    }
    return part.with_rows(dataclasses.replace(rows, keys=keys, scores=scores))


class Strata(Statistic):
    """The tallies of a slice's strata, in one cell or in the bins of a binning."""

    def __init__(
        self, sample: Sample, tallies: list[Tally | None], binning: Binning | None = None
    ) -> None:
        """Take the labelled rows' sample, and a tally of c and y for each stratum with rows."""
        self.sample, self.tallies, self.binning = sample, tallies, binning
        assert tallies[0]
        self.counts = tallies[0].counts  # of all rows
        self.observed = self._totals(lambda tally: tally.totals[:3])

    @classmethod
    def of(
        cls, part: SliceView, calibrator: Calibrator, binning: Binning | None = None
    ) -> "Strata":
        def tally(own: SliceView) -> Tally:
            if binning is None:
                return own.tally("means", calibrator)
            return width_tally(own, calibrator, binning.cuts)

        key = "strata", calibrator, binning and binning[:2]
        if key not in part.cache:
            views = (stratum(part, name) for name in STRATA)
            part.cache[key] = Strata(
                part.sample, [tally(view) if view else None for view in views], binning
            )
        return part.cache[key]  # type: ignore[no-any-return]

    @functools.cached_property
    def replicates(self) -> Totals:
        return self._totals(lambda tally: replicates_first(tally.resample(slice(3))))

    def _totals(self, sums_of: Callable[[Tally], Floats]) -> Totals:
        graded, *labelled = (sums_of(tally) if tally else None for tally in self.tallies)
        assert graded is not None
        filled = (np.zeros_like(graded) if sums is None else sums for sums in labelled)
        return Totals(*(BinTotals(*sums) for sums in (graded, *filled)))


def first_bins(part: SliceView, calibrator: Calibrator) -> Strata:
    """Tally the strata in the first equal-width binning, or in one cell if there is none."""
    return Strata.of(part, calibrator, next(iter(part.plan.widths(calibrator)), None))


class JudgedBins(Statistic):
    """The strata in each equal-width binning. Bins of equal mass have the true labels alone."""

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterator[Strata | Bins]:
        for binning in part.plan.widths(calibrator):
            yield Strata.of(part, calibrator, binning)
        yield from Bins.views(part, calibrator)
