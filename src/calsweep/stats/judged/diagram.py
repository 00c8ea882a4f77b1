"""The reliability diagram under a judge. Each bin's accuracy is stratified by the verdict."""

import functools

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.binning import Binning
from calsweep.stats.judged.strata import Strata
from calsweep.stats.metrics.within_bins import DIAGRAM, diagram_of
from calsweep.stats.statistics.bins import Bins, tally_bins, width_tally
from calsweep.stats.statistics.sample import Tally
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator

_ACCURACY = DIAGRAM.index("accuracy")  # its limits follow


def corrected_diagram(strata: Strata) -> Floats:
    """Give the `DIAGRAM` [6, bins] of all rows. A bin with no true label has no accuracy.

    With m the share that the judge approves, the accuracy is m·P(y | approved) + (1 − m)·P(y |
    rejected). The three proportions' limits are joined in squares (Zou and Donner 2008).
    """
    figures, *sides = (_of_stratum(strata, tally) for tally in strata.tallies)
    approval, least_approval, most_approval = figures[_ACCURACY:]
    measured, lows, highs = np.stack(sides, axis=1)[_ACCURACY:]  # each [approved or not, bins]
    shares, is_unknown = np.array([approval, 1 - approval]), np.isnan(measured)
    rates = np.where(is_unknown, _rates_in_the_slice(strata)[:, None], measured)
    accuracy = np.where(is_unknown.all(axis=0), np.nan, (shares * rates).sum(axis=0))

    moves = [(end - approval) * (rates[0] - rates[1]) for end in (least_approval, most_approval)]
    falls = [np.minimum(*moves), *shares * (np.where(is_unknown, 0, lows) - rates)]
    rises = [np.maximum(*moves), *shares * (np.where(is_unknown, 1, highs) - rates)]
    down, up = np.linalg.norm([falls, rises], axis=1)
    figures[_ACCURACY:] = np.clip([accuracy, accuracy - down, accuracy + up], 0, 1)
    return figures


def _rates_in_the_slice(strata: Strata) -> Floats:
    """Give each verdict's accuracy over all bins, or both verdicts' if it has no label."""
    totals = strata.observed
    sides = (s if s.weight.any() else totals.labelled for s in (totals.approved, totals.rejected))
    return np.array([side.outcome.sum() / side.weight.sum() for side in sides])


def _of_stratum(strata: Strata, tally: Tally | None) -> Floats:
    assert strata.binning
    if tally is None:
        return np.full((len(DIAGRAM), strata.binning.bins), np.nan)
    return diagram_of(next(tally_bins(strata.sample, [strata.binning], lambda _: tally)))


def labelled_bins(part: SliceView, calibrator: Calibrator, binning: Binning) -> Bins:
    """Bin the rows with a true label alone, uncorrected."""
    return next(
        tally_bins(part.sample, [binning], functools.partial(width_tally, part, calibrator))
    )
