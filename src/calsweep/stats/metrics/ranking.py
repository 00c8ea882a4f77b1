"""How well confidence sorts right rows from wrong ones. Totals ascend in confidence."""

import functools
import math
from collections.abc import Callable

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.lazy import cpu
from calsweep.stats.metrics.estimate import Draws, Exposure, Metric, draws_of_mean, phantom_weight
from calsweep.stats.statistics.bins import BinTotals
from calsweep.stats.statistics.ranks import Ranking, Selection


def _zeros(totals: BinTotals) -> Floats:
    zeros = totals.weight - totals.outcome
    return np.maximum(zeros, 0, out=zeros)


def auroc(totals: BinTotals) -> Floats:
    """P(c of a row with y = 1 > c of one with y = 0), ties counting half."""
    ones, zeros = totals.outcome, _zeros(totals)
    dot = functools.partial(np.einsum, "...i,...i->...")
    pairs = dot(ones, zeros.cumsum(axis=-1)) - dot(ones, zeros) / 2
    with np.errstate(invalid="ignore"):  # undefined without both outcomes
        return np.asarray(np.minimum(pairs / (ones.sum(axis=-1) * zeros.sum(axis=-1)), 1))


def _auroc_of_rows(levels: Ranking) -> float:
    """Plain rows are counted in their order, which saves making the sums at every level."""
    if not levels.is_plain:
        return float(auroc(levels.exact))
    ordered, ones = cpu.count_ordered_pairs(levels.packed)
    pairs = ones * (len(levels.packed) - ones)
    return ordered / pairs if pairs else np.nan


def _auroc_draws(levels: Ranking, value: float) -> Draws:
    """The phantom has the rarer outcome, and lies beyond every row."""
    starred = levels.outcome_replicates
    plain = np.nan_to_num(auroc(starred) - auroc(levels.cells)) + value
    rarer = np.minimum(starred.outcome.sum(axis=-1), _zeros(starred).sum(axis=-1))
    return draws_of_mean(plain, rarer, (0, 1), levels.sample)


def _pairs_with_a_missing_row(levels: Ranking) -> Exposure:
    """Their share of all pairs, which is greatest if the missing rows have the rarer outcome."""

    def exposure(share: float) -> float:
        ones = float(levels.cells.outcome.sum() / levels.cells.weight.sum())
        return share and share / (share + (1 - share) * min(ones, 1 - ones))

    return exposure


def aurc(weight: Floats, wrong: Floats) -> Floats:
    """The mean over rows of the error rate among those at least as confident (Geifman, Uziel and
    El-Yaniv 2019). Here the most confident come first."""
    risk = wrong.cumsum(axis=-1) / weight.cumsum(axis=-1)
    return np.asarray((weight * risk).sum(axis=-1) / weight.sum(axis=-1))


def augrc(weight: Floats, wrong: Floats) -> Floats:
    """The area, by trapezoids, under the share of all rows that is accepted and wrong (Traub and
    others 2024)."""
    total = weight.sum(axis=-1)
    return np.asarray((weight * (wrong.cumsum(axis=-1) - wrong / 2)).sum(axis=-1) / total**2)


def _area(under: Callable[[Floats, Floats], Floats]) -> Metric[Selection]:
    def descending(totals: BinTotals) -> tuple[Floats, Floats]:
        return totals.weight[..., ::-1], _zeros(totals)[..., ::-1]

    def draws(selection: Selection, value: float) -> Draws:
        """The phantom is the most confident of all, and right or wrong."""
        weight, wrong = descending(selection.outcome_replicates)
        shift = value - under(*descending(selection.cells))
        phantom = phantom_weight(selection.sample)[:, None]
        low, high = (
            under(np.hstack([phantom, weight]), np.hstack([phantom * is_wrong, wrong]))
            for is_wrong in (0, 1)
        )
        plain = under(weight, wrong) + shift
        shift = shift + selection.sample.guard.widened(plain) - plain
        return Draws(plain, low + shift, high + shift)

    def value(levels: Selection) -> Floats:
        return under(*descending(levels.exact))

    return Metric(Selection, value, draws, better="lower", exposure=lambda _: _at_the_top)


def _at_the_top(share: float) -> float:
    """What wrong rows add to AURC if they are the most confident, which is more than to AUGRC."""
    return share and share * (1 - math.log(share))


AUROC = Metric(
    Ranking, _auroc_of_rows, _auroc_draws, better="higher", exposure=_pairs_with_a_missing_row
)
AURC, AUGRC = _area(aurc), _area(augrc)
