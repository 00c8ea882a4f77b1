"""Vector scaling (Guo and others 2017): softmax(scale·z + bias), with a pair for each class.

All models and folds are one problem for L-BFGS, so they share each pass. It starts from the fitted
temperature, in coordinates that make each class's curvature 1 there, which saves most passes.
"""

import math
from dataclasses import dataclass

import numpy as np

from calsweep import kernels
from calsweep.calibrate.curves import Fit
from calsweep.calibrate.temperature import TemperatureFits
from calsweep.core import limits
from calsweep.core.arrays import Floats, fetch, send
from calsweep.core.errors import counted
from calsweep.core.lazy import scipy
from calsweep.core.monitor import Monitor
from calsweep.data.batch import Batch
from calsweep.data.passes import Passes
from calsweep.io.read.columns import count_codes
from calsweep.stats.plan import Plan
from calsweep.stats.summary.sums import Sums, on_host

_MOST_PASSES = 300
_GOAL, _GOOD_ENOUGH = 1e-6, 1e-4  # of the gradient, in those coordinates
# A ridge penalty towards the start, too slight to move a well-determined fit. Without it, the bias
# of a class that is no row's label would diverge.
_RIDGE = 1e-5


@dataclass
class _Pass:
    loss: float
    by_model: Sums


class _Loss:
    """The sum of the fits' mean NLL at softmax(pairs[0]·β·z + pairs[1]). It needs only sums."""

    def __init__(self, plan: Plan, passes: Passes, start: TemperatureFits, betas: Floats) -> None:
        self._plan, self._passes, self._count = plan, passes, 0
        self._betas, self._totals = betas[..., None], np.maximum(start.weight, np.finfo(float).tiny)

    def at(self, pairs: Floats, curvature: bool = False) -> tuple[float, Floats]:
        """For pairs [2, models, fits, K]: the loss and its gradient. With `curvature`, each
        class's three second derivatives and the share of its label take the gradient's place."""
        self._count += 1
        (_, models, fits, classes), beta = pairs.shape, self._betas
        of_logits = np.stack([pairs[0] * beta, pairs[1]], axis=2)
        total = self._passes.fold(
            [self._plan.fit_role],
            lambda batch: self._summarise(batch, of_logits, curvature),
            f"fit vector, pass {self._count}",
            again=True,
        )
        sums = np.moveaxis(total.by_model.totals().reshape(models, fits, -1, classes), 2, 0)
        for term, power in enumerate([2, 1] if curvature else [1]):
            sums[term] *= beta**power
        return total.loss, sums

    def _summarise(self, batch: Batch, pairs: Floats, curvature: bool) -> _Pass:
        keys, device, (models, fits) = batch.keys, self._plan.device, pairs.shape[:2]
        present = np.flatnonzero(count_codes(keys.model, models))
        shares = (1 if keys.weight is None else keys.weight[:, None]) / self._totals[keys.model]
        if keys.fold is not None:
            shares *= keys.fold[:, None] != np.arange(-1, fits - 1)
        places = present.searchsorted(keys.model).astype(np.int32)
        ours, groups, there = (send(array, device) for array in (pairs[present], places, shares))
        logits, kernel = batch.kind.logits(batch.prepared), kernels.for_device(device).vector
        loss, sums = fetch(kernel(logits, batch.labels, ours, groups, there, curvature))
        return _Pass(float(loss), Sums(models, 1, present, on_host(sums.flatten(1)).T))


def fit_vectors(
    plan: Plan, passes: Passes, start: TemperatureFits, monitor: Monitor
) -> dict[tuple[int, int], Fit]:
    shape = 2, *start.betas.shape, passes.classes
    limits.enforce(
        math.prod(shape), limits.PARAMETERS, "Parameters of `vector`", "Use fewer models or folds."
    )
    # Where the temperature ran into a bound, the loss is too flat to start from.
    betas, origin = np.where(start.at_bound, 1, start.betas), np.zeros(shape)
    origin[0], ridge = 1, _RIDGE / passes.classes

    nll = _Loss(plan, passes, start, betas)
    scale_scale, scale_bias, bias_bias, label_shares = nll.at(origin, curvature=True)[1]
    blocks = np.moveaxis(
        np.array([[scale_scale, scale_bias], [scale_bias, bias_bias]]), (0, 1), (-2, -1)
    )
    whiten = np.linalg.inv(np.linalg.cholesky(blocks + (ridge + 1e-3 / passes.classes) * np.eye(2)))

    def offsets(point: Floats) -> Floats:
        return np.asarray(np.einsum("...ij,i...->j...", whiten, point.reshape(shape)))

    def loss(point: Floats) -> tuple[float, Floats]:
        offset = offsets(point)
        value, gradient = nll.at(origin + offset)
        gradient = np.einsum("...ij,j...->i...", whiten, gradient + ridge * offset)
        return value + ridge * float(np.square(offset).sum()) / 2, gradient.ravel()

    options = {
        "ftol": 0,
        "gtol": _GOAL,
        "maxfun": _MOST_PASSES,
        "maxiter": _MOST_PASSES,
        "maxcor": 20,
    }
    optimum = scipy.optimize.minimize(
        loss, np.zeros(origin.size), jac=True, method="L-BFGS-B", options=options
    )
    scales, biases = origin + offsets(optimum.x)
    converged = np.abs(optimum.jac.reshape(shape)).max(axis=(0, -1)) < _GOOD_ENOUGH
    unseen = (label_shares[:, 0] == 0).sum(axis=-1)
    for model in np.flatnonzero(start.fitted & (unseen > 0)).tolist():
        monitor.warn(
            f"Vector scaling{plan.models.describe(model)} all but rules out "
            f"{counted(unseen[model], 'label')} that no fit row has."
        )

    columns = plan.kind.columns
    return {
        (model, fit): Fit(
            {
                "scale": (scales[model, fit] * betas[model, fit]).tolist(),
                "bias": biases[model, fit].tolist(),
            }
            | ({"columns": columns} if len(columns) > 1 else {}),
            int(start.rows[model, fit]),
            bool(converged[model, fit]),
            bool(start.at_bound[model, fit] and start.betas[model, fit] > 1),
        )
        for model, fit in np.argwhere(start.in_use).tolist()
    }
