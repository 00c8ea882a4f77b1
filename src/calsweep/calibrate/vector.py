"""Vector scaling (Guo and others 2017): softmax(scale·z + bias), with a pair for each class.

All models and folds are one problem for L-BFGS, so they share each pass. It starts from the fitted
temperature, in coordinates that make each class's curvature 1 there, which saves most passes.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from calsweep import kernels
from calsweep.calibrate.curves import Fit, Fits, Parameters
from calsweep.calibrate.lbfgs import Search, minimise
from calsweep.calibrate.temperature import TemperatureFits
from calsweep.core import limits
from calsweep.core.arrays import Floats, fetch, send
from calsweep.core.errors import counted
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
        """Give the loss and its gradient at pairs [2, models, fits, K]. With `curvature`, each
        class's three second derivatives and the share of its label take the gradient's place."""
        self._count += 1
        (_, models, fits, classes), beta = pairs.shape, self._betas
        of_logits = np.stack([pairs[0] * beta, pairs[1]], axis=2)
        summarise = functools.partial(self._summarise, pairs=of_logits, curvature=curvature)
        task = f"fit vector, pass {self._count}"
        total = self._passes.fold([self._plan.fit_role], summarise, task, again=True)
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


def fit_vectors(plan: Plan, passes: Passes, start: TemperatureFits, monitor: Monitor) -> Fits:
    shape = 2, *start.betas.shape, passes.classes
    way_out = "Use fewer models or folds."
    limits.enforce(math.prod(shape), limits.PARAMETERS, "Parameters of `vector`", way_out)
    # Where the temperature ran into a bound, the loss is too flat to start from.
    betas, origin = np.where(start.at_bound, 1, start.betas), np.zeros(shape)
    origin[0], ridge = 1, _RIDGE / passes.classes

    nll = _Loss(plan, passes, start, betas)
    scale_scale, scale_bias, bias_bias, label_shares = nll.at(origin, curvature=True)[1]
    hessian = np.array([[scale_scale, scale_bias], [scale_bias, bias_bias]])
    blocks = np.moveaxis(hessian, (0, 1), (-2, -1))
    whiten = np.linalg.inv(np.linalg.cholesky(blocks + (ridge + 1e-3 / passes.classes) * np.eye(2)))

    def offsets(point: Floats) -> Floats:
        return np.asarray(np.einsum("...ij,i...->j...", whiten, point.reshape(shape)))

    def loss(point: Floats) -> tuple[float, Floats]:
        offset = offsets(point)
        value, gradient = nll.at(origin + offset)
        gradient = np.einsum("...ij,j...->i...", whiten, gradient + ridge * offset)
        return value + ridge * float(np.square(offset).sum()) / 2, gradient.ravel()

    search = Search(origin.size, _GOAL)
    minimise({"all": search}, lambda points: {"all": loss(points["all"])}, _MOST_PASSES)
    scales, biases = origin + offsets(search.point)
    converged = np.abs(search.gradient.reshape(shape)).max(axis=(0, -1)) < _GOOD_ENOUGH
    unseen = (label_shares[:, 0] == 0).sum(axis=-1)
    for model in np.flatnonzero(start.fitted & (unseen > 0)).tolist():
        whose, labels = plan.models.describe(model), counted(unseen[model], "label")
        monitor.warn(f"Vector scaling{whose} all but rules out {labels} that no fit row has.")

    def fit(*at: int) -> Fit:
        scale = scales[at] * betas[at]
        parameters: Parameters = {"scale": scale.tolist(), "bias": biases[at].tolist()}
        if len(plan.kind.columns) > 1:
            parameters["columns"] = plan.kind.columns
        at_bound = bool(start.at_bound[at] and start.betas[at] > 1)
        return Fit(parameters, int(start.rows[at]), bool(converged[at]), at_bound)

    return {(model, i): fit(model, i) for model, i in np.argwhere(start.in_use).tolist()}
