"""A start for the temperature of a large source, from a sample of its fit rows.

One whole pass settles a fit that starts within about 2% of its minimum: see newton.py. So a glance
at a few rows tries many values of β, and a step on a sample refines the best. A model that is
seldom wrong, or seldom right, needs more rows for that, and gets a second, larger sample.
"""

import numpy as np

from calsweep.calibrate.derivatives import Differentiator
from calsweep.calibrate.newton import Search, long_step
from calsweep.core.arrays import Floats
from calsweep.data.passes import Passes
from calsweep.kernels.rows import ORDERS
from calsweep.stats.plan import Plan

_FEWEST_ROWS = 1 << 16  # of each model, for a sample to save anything
_GLANCE_ROWS, _SAMPLE_ROWS = 1 << 10, 1 << 17  # of each model, at most
_SAMPLE_SHARE, _LARGEST_SHARE = 1 / 16, 1 / 4
_GOAL, _HOPELESS = 0.005, 0.02  # standard errors of β, relative
_LONGEST_STEP = 0.5  # of β: after a longer one, the sample's β is no good start


def betas_of_a_sample(plan: Plan, passes: Passes, tried: Floats) -> Floats | None:
    """Estimate each model's β [models, 1]; None if a sample gives no good start for them all."""
    fit_rows, models = passes.census.by_model[plan.fit_role], plan.models.size
    present, total = fit_rows > 0, int(fit_rows.sum())
    lowest, highest = plan.temperatures
    if fit_rows[present].min() < _FEWEST_ROWS:
        return None

    def sample(betas: Floats, rows: float) -> tuple[Floats, Floats]:
        """Give a sample's sums [models, M, ORDERS] at betas [models, M], and typical weights."""
        sums = Differentiator(plan, passes, betas, False).over_a_sample(int(rows))
        if sums is None:
            return np.zeros((*betas.shape, ORDERS)), np.ones(models)
        weight, squares = (each.reshape(models, -1).sum(1) for each in (sums.weight, sums.squares))
        by_model = sums.orders.reshape(models, -1, betas.shape[1], ORDERS).sum(1)
        return by_model, squares / np.where(weight > 0, weight, 1)

    def refined(betas: Floats, rows: float) -> tuple[Floats | None, float]:
        """Take one step on a sample. Give the betas, and the largest of their standard errors."""
        sums, typical_weight = sample(betas, rows)
        change, _ = long_step(sums[:, 0])
        if not (np.abs(change[present]) < _LONGEST_STEP).all():
            return None, 0
        moved = (betas[:, 0] * np.where(present, 1 + change, 1)).clip(1 / highest, 1 / lowest)
        return moved[:, None], np.sqrt(typical_weight[present] / sums[present, 0, 2]).max()

    every = np.tile(tried, (models, 1))
    glance = Search(sample(every, _GLANCE_ROWS * models)[0], every, (1 / highest, 1 / lowest))
    if (present & (glance.flat | glance.at_bound)).any():
        return None
    rows = min(total * _SAMPLE_SHARE, _SAMPLE_ROWS * models)
    betas, error = refined(glance.probes[:, None], rows)
    more = min(rows * (error / _GOAL) ** 2, total * _LARGEST_SHARE)
    if betas is not None and more > 2 * rows and error * (rows / more) ** 0.5 < _HOPELESS:
        betas, _ = refined(betas, more)
    return betas
