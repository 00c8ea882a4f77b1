"""What classwise ECE keeps of all classes' probabilities.

A row has only a few probabilities beyond the first bin. Those and its label's are summed by class,
bin and bucket. The others are in the first bin whatever the binning, and are pooled.
"""

from collections.abc import Sequence

import numpy as np

from calsweep import kernels
from calsweep.core import limits
from calsweep.core.arrays import Codes
from calsweep.core.lazy import Tensor, torch
from calsweep.core.transfer import send
from calsweep.data.keys import Keys
from calsweep.stats.binning import Binning, Cuts, all_cuts
from calsweep.stats.summary.sums import Sums, on_host

_MOST_POOLED = 1 / 16  # replicates take the pooled probabilities to vary little


class ClassSums:
    """One batch's rows, to be summed under any slicing."""

    def __init__(
        self, keys: Keys, probabilities: Tensor, binnings: Sequence[Binning], slack: float
    ) -> None:
        """`slack` moves the cuts, for probabilities that rounding has moved off their edge."""
        cuts: Cuts = all_cuts(binnings)
        least = 0.99 * min(_MOST_POOLED, 1 / max(binning.bins for binning in binnings))
        labels = send(keys.label, probabilities.device).long()
        places = (probabilities > least).scatter_(1, labels[:, None], True).nonzero().unbind(1)
        (self._rows, classes), large = map(on_host, places), on_host(probabilities[places].double())
        self._cells = classes * (len(cuts) + 1) + (cuts + slack).searchsorted(large)
        weights = keys.weights
        residual, variance = large - (classes == keys.label[self._rows]), large * (1 - large)
        self._terms = weights[self._rows] * np.array([residual, variance])

        self._small = probabilities.to(torch.float64, copy=True)
        self._small[places] = 0
        if keys.weight is not None:
            self._small *= send(keys.weight, labels.device)[:, None]
        self._rest = np.array([weights, on_host(self._small.sum(1))])

    def by(self, codes: Codes, places: Codes, groups: int, buckets: int) -> dict[str, Sums]:
        """`codes` is each row's group, and `places` its group·buckets + bucket."""
        classes, what = self._small.shape[1], "classwise_ece: slices × classes"
        limits.enforce(groups * classes, limits.CLASS_SUMS, what, "Use fewer slices.")
        present, numbers = np.unique(codes, return_inverse=True)
        places_there = send(numbers.astype(np.int32), device := self._small.device)
        pooled = kernels.for_device(device).sum_rows(self._small, places_there, len(present))
        large = self._cells * (groups * buckets) + places[self._rows]
        return {
            "large": Sums(groups, buckets, large, self._terms),  # residual, variance
            "pooled": Sums(
                groups,
                1,
                (present[:, None] + np.arange(classes) * groups).ravel(),
                on_host(pooled).reshape(1, -1),
            ),
            "rest": Sums(groups, buckets, places.astype(np.int64), self._rest),  # weight, pooled
        }
