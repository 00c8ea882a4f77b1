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
    approval = figures[_ACCURACY:]
    shares = np.array([approval[0], 1 - approval[0]])
    rates, lows, highs = np.stack(sides, axis=1)[_ACCURACY:]
    # A verdict with no label in its bin has the rate that it has in the slice, or else the other's.
    is_unknown, labelled = np.isnan(rates), strata.observed[1:]
    overall = [
        side.outcome.sum() / side.weight.sum() if side.weight.any() else np.nan for side in labelled
    ]
    rates = np.where(is_unknown, np.array(overall)[:, None], rates)
    rates = np.where(np.isnan(rates), rates[::-1], rates)
    accuracy = np.where(is_unknown.all(axis=0), np.nan, (shares * rates).sum(axis=0))

    errors = np.abs(approval[1:] - approval[0]) * np.abs(rates[0] - rates[1])
    errors = np.where(rates[0] >= rates[1], errors, errors[::-1])
    ends = np.where(is_unknown, 0, lows), np.where(is_unknown, 1, highs)
    down, up = (
        np.sqrt(np.square(shares * (end - rates)).sum(axis=0) + error**2)
        for end, error in zip(ends, errors, strict=True)
    )
    figures[_ACCURACY:] = np.clip([accuracy, accuracy - down, accuracy + up], 0, 1)
    return figures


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
