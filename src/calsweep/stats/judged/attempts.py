"""The corrected accuracy where some rows abstained or went unanswered.

Such rows are taken by their verdict, apart from those with a confidence. Logs often give an outcome
to all of one kind, which would make the labels no random draw of both together.
"""

from collections.abc import Iterator

import numpy as np

from calsweep.core.arrays import take
from calsweep.data.keys import NO_VERDICT, Keys
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.judged.correction import Correction
from calsweep.stats.judged.strata import Strata
from calsweep.stats.metrics.estimate import Draws, MetricValue
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.statistics.sample import RowSample
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator


def accuracy_of_attempts(part: SliceView, calibrator: Calibrator) -> MetricValue:
    """Average the accuracies of the graded rows and of each kind of blank one, by their weights."""
    graded = part.graded.keys, Correction(Strata.of(part, calibrator)).accuracy()
    kinds, values = zip(graded, *_of_blanks(part), strict=True)
    tallies = [_sample(keys, part.bootstrap).sum([np.ones(len(keys))]) for keys in kinds]
    value = np.average([own.value for own in values], weights=[t.totals[0, 0] for t in tallies])
    draws = None
    if part.bootstrap.resamples:
        weights = np.array([tally.resample()[0] for tally in tallies])
        every = np.array([own.draws for own in values])
        draws = Draws(*(every * weights).sum(axis=0) / weights.sum(axis=0))
    return MetricValue(float(value), draws, (0, 1), sum(map(len, kinds)))


def _of_blanks(part: SliceView) -> Iterator[tuple[Keys, MetricValue]]:
    """Yield the blank rows of each verdict, with the accuracy of their true labels."""
    blanks, bootstrap = part.blanks.keys, part.bootstrap
    may_be_right = blanks.answered | part.plan.credits_handoffs
    if len(wrong := take(blanks, ~may_be_right)):
        yield wrong, _all_wrong(wrong, bootstrap)
    for verdict in 1, 0, NO_VERDICT:
        if not len(keys := take(blanks, may_be_right & (blanks.verdict == verdict))):
            continue
        if len(labelled := take(keys, np.asarray(keys.is_labelled))):
            sample = RowSample(bootstrap, labelled.unit, labelled.weight)
            yield keys, mean_of(sample, labelled.label == 1)
        elif verdict == NO_VERDICT:
            yield keys, _all_wrong(keys, bootstrap)
        else:  # they may be anything
            never = np.zeros(bootstrap.resamples)
            yield keys, MetricValue(0, Draws(never, never, never + 1))


def _all_wrong(keys: Keys, bootstrap: Bootstrap) -> MetricValue:
    return mean_of(_sample(keys, bootstrap), np.zeros(len(keys)))


def _sample(keys: Keys, bootstrap: Bootstrap) -> RowSample:
    return RowSample(bootstrap, keys.unit, keys.own_weight)
