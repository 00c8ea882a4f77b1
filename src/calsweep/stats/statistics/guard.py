"""What an interval allows for beyond its replicates, as `bootstrap.guard` chooses."""

from typing import Any, NamedTuple

import numpy as np

from calsweep.core.arrays import Floats

FEWEST_UNITS = 5  # with the rarer outcome, for the observed variance to be believed
_ROUNDING = 1e-9


class Guard(NamedTuple):
    """For several slices or cells at once, each member is an array."""

    weight: Any  # of the phantom
    stretch: Any = None  # of the replicates' spread, which makes up for a phantom of one row

    def widened(self, replicates: Floats) -> Floats:
        if self.stretch is None:
            return replicates
        centre = replicates.mean(axis=0)
        return np.asarray(centre + self.stretch * (replicates - centre))

    def with_phantom(self, mean: Floats, weight: Floats, worst: Any, phantom: Floats) -> Floats:
        """Replicates of a mean, once a unit of the weight `phantom` and the value `worst` joins.

        Resampling sees no variance where no error was observed. The phantom stands for what the
        sample may have missed. For a proportion of plain rows it gives the Clopper–Pearson limits.
        """
        return np.asarray((self.widened(mean) * weight + worst * phantom) / (weight + phantom))


def is_mixed(weights: Floats, totals: Floats, least: float = 0, most: float = 1) -> Any:
    """Whether enough buckets (the last axis) have a mean above `least`, and below `most`."""
    slack = _ROUNDING * weights
    above, below = totals > least * weights + slack, totals < most * weights - slack
    return np.minimum(above.sum(axis=-1), below.sum(axis=-1)) >= FEWEST_UNITS
