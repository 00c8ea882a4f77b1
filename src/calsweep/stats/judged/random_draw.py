"""A test that the rows with a true label, at their weights, are a random draw of all rows.

It compares the shares of groups of rows among the labelled and among all: by the judge's verdict,
by confidence, and by slice. It cannot see a choice by anything else, such as the truth itself.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.needs import CONFIDENCE
from calsweep.stats.judged.strata import first_bins
from calsweep.stats.metrics.within_bins import clopper_pearson
from calsweep.stats.statistics.sample import Tally
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary import ALL

_FALSE_ALARMS = 0.001  # for each model, at most
_MOST_LEFT_EMPTY = 0.1  # of a sample, as where its graders stopped part of the way down
_TINY = np.finfo(float).tiny


class _Groups(NamedTuple):
    """Some groups of a model's rows, with an entry for each."""

    words: list[str]  # that follow "rows"
    graded: Floats  # their weight
    labelled: Floats
    squares: Floats  # the sum of their labelled units' squared weights


def biased_models(summary: SummaryView) -> dict[int, str]:
    """Find the models whose labels are plainly no random draw, each with the plainest sign."""
    wholes = map(summary.of, filter(summary.rows_in, summary.plan.slicings[0].slices))
    signs = {whole.slice.model: _plainest_sign(whole) for whole in wholes}
    return {model: sign for model, sign in signs.items() if sign}


def _plainest_sign(whole: SliceView) -> str | None:
    if (left := whole.summary.account.share_left_unlabelled(whole.slice)) > _MOST_LEFT_EMPTY:
        return f"{left:.0%} of the sample has yet to be labelled"
    every = [*_by_verdict_and_confidence(whole), *_by_slice(whole)]
    words, graded, labelled, squares = map(np.concatenate, zip(*every, strict=True))
    sample, population = whole.sample, whole.summary.strata[ALL].summary.slicings[0].sizes
    weight, rows, row_squares = (
        sums[whole.slice.model] for sums in (population.weight, population.rows, population.squares)
    )
    due, seen = (graded / weight).clip(0, 1), (labelled / sample.weight).clip(0, 1)

    # The effective sample size is the least that the weights of either side, or of the group, give.
    others = (sample.weight * sample.unit_weight - squares).clip(min=0)
    variance = ((1 - due) ** 2 * squares + due**2 * others) / sample.weight**2
    most = min(sample.effective_units, sample.rows * weight**2 / (rows * row_squares))
    size = np.minimum(most, due * (1 - due) / np.maximum(variance, _TINY))
    low, high = clopper_pearson(seen, size, _FALSE_ALARMS / 2 / len(words))
    beyond = np.fmax(np.fmax(low - due, due - high), 0)
    if not beyond.any():
        return None
    at = beyond.argmax()
    return f"rows {words[at]} are {due[at]:.1%} of all, and {seen[at]:.1%} of those with a label"


def _by_verdict_and_confidence(whole: SliceView) -> Iterator[_Groups]:
    """Group the rows of either verdict, and of both: in each bin, and up to each bin."""
    plan, model = whole.plan, whole.slice.model
    calibrators = whole.summary.calibrators_of(model) or plan.calibrators
    binned = (one for one in calibrators if CONFIDENCE not in plan.lacks(model, one))
    strata = first_bins(whole, next(binned, calibrators[0]))
    graded = strata.observed.graded
    edges = strata.binning.edges if strata.binning else np.array([0, 1])
    approved, rejected = (
        _weights_by_bucket(tally, whole, len(edges) - 1) for tally in strata.tallies[1:]
    )
    sides = {
        "that the judge calls right": (graded.outcome, approved),
        "that the judge calls wrong": (graded.weight - graded.outcome, rejected),
        "": (graded.weight, approved + rejected),
    }
    for verdict, (weight, by_bucket) in sides.items():
        up_to = [_in_words(verdict, 0, high) for high in edges[1:]]
        # The widest go first, as on a tie they are the simplest to tell.
        yield _filled(up_to[::-1], weight.cumsum()[::-1], by_bucket.cumsum(axis=0)[::-1])
    for verdict, (weight, by_bucket) in sides.items():
        yield _filled([_in_words(verdict, *ends) for ends in pairwise(edges)], weight, by_bucket)


def _filled(words: list[str], graded: Floats, by_bucket: Floats) -> _Groups:
    """Keep the groups that have rows. `by_bucket` [groups, buckets] is their labelled weight."""
    labelled = by_bucket.sum(axis=-1)
    # Units that share a bucket by chance add to its square.
    squares = np.square(by_bucket).sum(axis=-1) - labelled**2 / by_bucket.shape[-1]
    kept = np.flatnonzero(graded > 0)
    return _Groups([words[at] for at in kept], graded[kept], labelled[kept], squares[kept])


def _weights_by_bucket(tally: Tally | None, whole: SliceView, cells: int) -> Floats:
    weights = np.zeros((cells, whole.bootstrap.buckets))
    if tally:
        weights[:, slice(None) if tally.buckets is None else tally.buckets] = tally.by_bucket[0]
    return weights


def _in_words(verdict: str, low: float, high: float) -> str:
    within = "" if (low, high) == (0, 1) else f"with a confidence from {low:.2g} to {high:.2g}"
    return f"{within} {verdict}".strip()


def _by_slice(whole: SliceView) -> Iterator[_Groups]:
    summary = whole.summary
    for slicing in summary.plan.slicings[1:]:
        if slicing.by in summary.plan.slicings_by_truth:  # which only labelled rows have
            continue
        own = [where for where in slicing.slices if where.model == whole.slice.model]
        codes = [where.code for where in own]
        graded = summary.summary.graded.slicings[slicing.number].sizes.weight[codes]
        sizes = summary.summary.slicings[slicing.number].sizes
        words = [f"with {where.by}={where.value}" for where in own]
        yield _Groups(
            words, graded, sizes.weight[codes], summary.sizes[slicing.number].squares[codes]
        )
