"""The calibrator sigma: one factor for every standard deviation, the root of the mean z².

That has the least NLL. It is kept as a temperature, whose β divides each standard deviation.
"""

import numpy as np

from calsweep.calibrate.temperature import TemperatureFits, fittable, folds_learned_from
from calsweep.core.arrays import Floats, fetch
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.data.batch import Batch
from calsweep.data.passes import Passes
from calsweep.stats.plan import Plan


def fit_scales(plan: Plan, passes: Passes, monitor: Monitor) -> TemperatureFits:
    models, learns = plan.models.size, folds_learned_from(plan)
    groups, fit_rows = models * learns.shape[1], int(passes.census.rows[plan.fit_role])
    if not fit_rows:
        fittable(np.zeros((models, 1), np.int64), plan, monitor)

    def of_batch(batch: Batch) -> Floats:
        prepared, keys = fetch(batch.prepared), batch.keys
        assert keys.observed is not None
        valid = batch.valid_rows(prepared[:, 0].isnan())
        (mean, std), weights = prepared.numpy()[valid].T, keys.weights[valid]
        squared = ((keys.observed[valid] - mean) / std) ** 2
        own = plan.fit_groups(keys)[valid]
        return np.array(
            [np.bincount(own, one, groups) for one in (None, weights, weights * squared)]
        )

    sums = passes.fold([plan.fit_role], of_batch, "fit", again=True).reshape(3, models, -1)
    counts, weight, total = sums @ learns.T
    rows = counts.astype(np.int64)
    fitted = fittable(rows, plan, monitor)
    has_scale = (total > 0) & (total < np.inf)
    for model in np.flatnonzero(fitted & ~has_scale.all(axis=1)).tolist():
        raise InputError(
            f"{passes.source.name}: the calibrator sigma has no factor{plan.models.describe(model)}"
            ", as the fit rows' errors are all 0 or overflow. Set calibrators=none."
        )
    in_use = rows < rows[:, :1]
    in_use[:, 0] = True
    return TemperatureFits(
        betas=np.sqrt(np.divide(weight, total, out=np.ones_like(total), where=has_scale)),
        valid=rows,
        rows=rows,
        weight=weight,
        converged=has_scale,
        at_bound=np.zeros_like(has_scale),
        in_use=in_use & fitted[:, None],
        determined=fitted,
        skew=np.zeros(models),
        slopes=None,
        dropped=fit_rows - int(rows[:, 0].sum()),
    )
