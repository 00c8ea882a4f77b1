"""The corrected accuracy where some rows abstained or went unanswered.

Rows with a confidence and rows without are corrected apart, as logs often give an outcome to all
of the latter, which would make the labels no random draw of both together.
"""

import numpy as np

from calsweep.core.arrays import Mask, take
from calsweep.data.keys import NO_VERDICT, Keys
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.judged.correction import Correction
from calsweep.stats.judged.strata import Strata
from calsweep.stats.metrics.estimate import Draws, MetricValue
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.statistics.sample import RowSample, Tally
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator


def accuracy_of_attempts(part: SliceView, calibrator: Calibrator) -> MetricValue:
    """Average the accuracies of the graded rows, of the blanks with a verdict, and of the rest."""
    blanks, bootstrap, credits = part.blanks.keys, part.bootstrap, part.plan.credits_handoffs
    may_be_right = (blanks.answered | credits) & (blanks.verdict != NO_VERDICT)
    judged, known = take(blanks, may_be_right), take(blanks, ~may_be_right)
    parts = [(part.graded.keys, Correction(Strata.of(part, calibrator)).accuracy())]
    if len(judged):
        parts.append((judged, _corrected(judged, bootstrap)))
    if len(known):
        successes = known.successes_without_scores(False, credits)
        parts.append((known, mean_of(_sample(known, bootstrap), successes)))

    tallies = [_sample(keys, bootstrap).sum([]) for keys, _ in parts]
    value = np.average([own.value for _, own in parts], weights=[t.totals.item() for t in tallies])
    draws = None
    if bootstrap.resamples:
        weights = np.array([tally.resample()[0] for tally in tallies])
        every = np.array([own.draws for _, own in parts])
        draws = Draws(*(every * weights).sum(axis=0) / weights.sum(axis=0))
    return MetricValue(float(value), draws, (0, 1), sum(len(keys) for keys, _ in parts))


def _sample(keys: Keys, bootstrap: Bootstrap) -> RowSample:
    return RowSample(bootstrap, keys.unit, keys.own_weight)


def _corrected(keys: Keys, bootstrap: Bootstrap) -> MetricValue:
    """Correct the verdicts on some blank rows. With no label, they may be anything."""
    assert keys.is_labelled is not None
    if not keys.is_labelled.any():
        never = np.zeros(bootstrap.resamples)
        return MetricValue(0, Draws(never, never, never + 1))

    def tally(sample: RowSample, outcomes: Mask) -> Tally | None:
        return sample.sum([outcomes, outcomes]) if sample.rows else None  # there is no confidence

    sample, is_approved = RowSample(bootstrap, keys.unit, keys.weight), keys.is_approved
    sides = keys.is_labelled & is_approved, keys.is_labelled & ~is_approved
    tallies = [tally(sample.part(side), keys.label[side] == 1) for side in sides]
    graded = tally(_sample(keys, bootstrap), is_approved)
    return Correction(Strata(sample.part(keys.is_labelled), [graded, *tallies])).accuracy()
