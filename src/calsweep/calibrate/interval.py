"""The fitted temperature's interval, from the rows' derivatives and with no further pass."""

from collections.abc import Iterator

import numpy as np

from calsweep.calibrate.temperature import Slopes, TemperatureFits
from calsweep.core import limits
from calsweep.core.arrays import Floats, concatenate
from calsweep.io.read.columns import rows_by_code
from calsweep.stats.metrics.estimate import BEYOND_SEEN, Draws, MetricValue, phantom_weight
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import (
    RowSample,
    Sample,
    SlicingSizes,
    Tally,
    Which,
    is_mixed,
    replicates_first,
)

_MODELS_AT_ONCE = 64


def temperatures(fits: TemperatureFits, plan: Plan) -> Iterator[tuple[int, MetricValue]]:
    """Yield each model that has a temperature, with its value and draws."""
    for first, count, draws in _draws_by_model(fits, plan):
        for model in range(first, first + count):
            ours = None
            if draws and fits.determined[model]:
                ours = Draws(*(side[:, model - first] for side in draws))
            if fits.fitted[model]:
                rows = int(fits.rows[model, 0])
                yield model, MetricValue(1 / fits.betas[model, 0], ours, (0, np.inf), rows)


def _draws_by_model(fits: TemperatureFits, plan: Plan) -> Iterator[tuple[int, int, Draws | None]]:
    """Yield runs of models: the first, how many, and their draws [R, models]."""
    slopes, bootstrap, models = fits.slopes, plan.bootstrap, plan.models.size
    if slopes is None:
        yield 0, models, None
    elif bootstrap.is_exact:
        keys, *derivatives = concatenate(slopes.rows)
        everyone = RowSample(bootstrap, keys.unit, keys.weight)
        for model, rows in enumerate(rows_by_code(keys.model, models)):
            draws, part = None, everyone.part(rows)
            if fits.determined[model]:
                tally = part.sum([derivative[rows] for derivative in derivatives])
                draws = Draws(*(side[:, None] for side in _draws(fits, slopes, model, part, tally)))
            yield model, 1, draws
    else:
        assert plan.fitted
        sizes = SlicingSizes(slopes.sizes, plan.fitted.reader.is_weighted)
        for first in range(0, models, _MODELS_AT_ONCE):
            run = slice(first, min(first + _MODELS_AT_ONCE, models))
            sample = sizes.sample(run, bootstrap)
            tally = sample.tally_of(slopes.sums, run, None, 1)
            yield first, run.stop - first, _draws(fits, slopes, run, sample, tally)


@np.errstate(all="ignore")  # for the models that have no proper minimum
def _draws(
    fits: TemperatureFits, rows: Slopes, models: Which, sample: Sample, tally: Tally
) -> Draws:
    """Draw each replicate's T, as one step from the fit towards the root of its own slope.

    The slope is taken to be a power of β with the observed second and third derivatives, which
    is exact both for small logits, where it is linear, and for large ones. The phantom is one more
    unit, whose gradient is beyond that of any row, in either direction.
    """
    weight, total_slope, total_curvature = tally.totals[..., 0]
    weights, slopes, curvatures = replicates_first(tally.resample()[..., 0, :])
    step = rows.long_step[models]
    if step.any():  # move the derivatives to the minimum
        slopes, total_slope = slopes + step * curvatures, total_slope + step * total_curvature
        total_curvature = total_curvature * (1 + step) * (1 + step * fits.skew[models])
    # The derivatives were taken near the minimum and not at it, so the slopes are centred.
    pull = (slopes - weights * total_slope / weight) / total_curvature
    if sample.bootstrap.guards_rows:  # the sign of a unit's slope stands for its outcome
        pulls = np.sign(tally.by_bucket[1, ..., 0, :])
        sample.is_mixed = is_mixed(np.abs(pulls), pulls, -1, 1)
    phantom = BEYOND_SEEN * phantom_weight(sample) / total_curvature
    power = np.where(np.abs(1 + fits.skew[models]) > 1e-6, 1 + fits.skew[models], 1e-6)

    def moved(pulls: Floats) -> Floats:
        moved = np.maximum(1 - power * pulls, 0) ** (-1 / power) / fits.betas[models, 0]
        return np.asarray(moved.clip(limits.LOWEST_TEMPERATURE, limits.HIGHEST_TEMPERATURE))

    ends = -rows.steepest[0, models], rows.steepest[1, models]
    return Draws(moved(pull), *(moved(sample.guard.widened(pull) + phantom * end) for end in ends))
