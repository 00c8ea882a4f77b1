"""Vector scaling (Guo and others 2017): softmax(scale·z + bias), with a pair for each class.

All models and folds are one problem for L-BFGS, so they share each pass. It starts from the fitted
temperature, in coordinates that make each class's curvature 1 there, which saves most passes.
"""

import math
import threading

import numpy as np
import scipy  # it loads its subpackages, which take long, only when they are used
import torch
from torch import Tensor

from calsweep import limits
from calsweep.errors import counted
from calsweep.fit.curves import Fit
from calsweep.fit.newton import Floats
from calsweep.fit.temperature import TemperatureFits, learns_from
from calsweep.monitor import Monitor
from calsweep.read.dataset import Dataset
from calsweep.read.predictions import Batch

_MOST_PASSES = 300
_GOAL, _GOOD_ENOUGH = 1e-6, 1e-4  # of the gradient, in those coordinates
# A pull towards the start, too slight to move a fit that the rows determine. Without it, the bias
# of a class that is no row's label would fall for ever.
_RIDGE = 1e-5


class _Passes:
    def __init__(self, dataset: Dataset, start: TemperatureFits, monitor: Monitor) -> None:
        assert dataset.to_fit is not None
        (self._predictions, keys, _), self._monitor = dataset.to_fit, monitor
        self.keys, self.count = keys.where(start.used), 0
        self.classes = self._predictions.classes
        self._learns = learns_from(self.keys, dataset)
        weight = np.ones(len(self.keys)) if self.keys.weight is None else self.keys.weight
        totals = [
            np.bincount(self.keys.model, weight * rows, len(start.betas)) for rows in self._learns
        ]
        self._weight, self._totals = weight, np.maximum(totals, np.finfo(float).tiny)

    def run(self, betas: Floats, pairs: Floats, curvature: bool = False) -> tuple[float, Floats]:
        """At softmax(pairs[0]·β·z + pairs[1]), with pairs [2, models, fits, K]: the sum of the
        fits' mean NLL, and its gradient, or else each class's three second derivatives."""
        self.count += 1
        device, lock = self._predictions.device, threading.Lock()
        scales, biases = torch.from_numpy(pairs).to(device)
        rates = torch.from_numpy(betas).to(device)
        sums = torch.zeros((2 + curvature, *pairs.shape[1:]), dtype=torch.float64, device=device)

        def visit(batch: Batch) -> tuple[float, Tensor]:
            logits, models = (
                self._predictions.form.logits(batch.prepared).double(),
                self.keys.model[batch.at],
            )
            masked, labels, width = logits.isneginf(), batch.labels.long()[:, None], logits.shape[1]
            logits, loss = logits.masked_fill(masked, 0), 0.0
            is_one = models.min() == models.max()
            own = torch.from_numpy(models[:1] if is_one else models).long().to(device)
            for fit, learns in enumerate(self._learns[:, batch.at]):
                shares = learns * self._weight[batch.at] / self._totals[fit, models]
                share = torch.from_numpy(shares).to(device)[:, None]
                cooled = logits * rates[own, fit, None]
                scaled = torch.addcmul(biases[own, fit, :width], cooled, scales[own, fit, :width])
                logs = scaled.masked_fill_(masked, -math.inf).log_softmax(1)
                loss -= float((logs.gather(1, labels) * share).sum())
                chances = logs.exp_()
                if curvature:
                    bend = chances * (1 - chances) * share
                    terms = [bend * cooled**2, bend * cooled, bend]
                else:
                    pull = chances.scatter_add_(1, labels, -torch.ones_like(share)).mul_(share)
                    terms = [cooled.mul_(pull), pull]
                terms = [term.sum(0, keepdim=True) for term in terms] if is_one else terms
                with lock:
                    for total, term in zip(sums[:, :, fit, :width], terms, strict=True):
                        total.index_add_(0, own, term)
            return loss, torch.zeros_like(batch.labels, dtype=torch.bool)

        task = f"fit vector, pass {self.count}"
        losses, _ = self._predictions.scan(self.keys, visit, self._monitor, task, again=True)
        return sum(losses), sums.cpu().numpy()


def fit_vectors(
    dataset: Dataset, start: TemperatureFits, monitor: Monitor
) -> dict[tuple[int, int], Fit]:
    passes = _Passes(dataset, start, monitor)
    shape = 2, *start.betas.shape, passes.classes
    limits.enforce(
        math.prod(shape), limits.PARAMETERS, "Parameters of `vector`", "Use fewer models or folds."
    )
    # Where the temperature ran into a bound, the loss is too flat to start from.
    betas, origin = np.where(start.at_bound, 1, start.betas), np.zeros(shape)
    origin[0], ridge = 1, _RIDGE / passes.classes

    scale_scale, scale_bias, bias_bias = passes.run(betas, origin, curvature=True)[1]
    blocks = np.moveaxis(
        np.array([[scale_scale, scale_bias], [scale_bias, bias_bias]]), (0, 1), (-2, -1)
    )
    whiten = np.linalg.inv(np.linalg.cholesky(blocks + (ridge + 1e-3 / passes.classes) * np.eye(2)))

    def offsets(point: Floats) -> Floats:
        return np.asarray(np.einsum("...ij,i...->j...", whiten, point.reshape(shape)))

    def loss(point: Floats) -> tuple[float, Floats]:
        offset = offsets(point)
        value, gradient = passes.run(betas, origin + offset)
        gradient = np.einsum("...ij,j...->i...", whiten, gradient + ridge * offset)
        return value + ridge * float(np.square(offset).sum()) / 2, gradient.ravel()

    options = {
        "ftol": 0,
        "gtol": _GOAL,
        "maxfun": _MOST_PASSES,
        "maxiter": _MOST_PASSES,
        "maxcor": 20,
    }
    found = scipy.optimize.minimize(
        loss, np.zeros(origin.size), jac=True, method="L-BFGS-B", options=options
    )
    scales, biases = origin + offsets(found.x)
    converged = np.abs(found.jac.reshape(shape)).max(axis=(0, -1)) < _GOOD_ENOUGH
    _warn_of_unseen_classes(passes, start, dataset, monitor)

    columns = dataset.to_evaluate.predictions.layout.columns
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


def _warn_of_unseen_classes(
    passes: _Passes, start: TemperatureFits, dataset: Dataset, monitor: Monitor
) -> None:
    seen = np.zeros((len(start.betas), passes.classes), np.bool_)
    seen[passes.keys.model, passes.keys.label] = True
    for model in np.flatnonzero(start.fitted & ~seen.all(axis=1)).tolist():
        monitor.warn(
            f"Vector scaling{dataset.models.describe(model)} all but rules out "
            f"{counted((~seen[model]).sum(), 'label')} that no fit row has."
        )
