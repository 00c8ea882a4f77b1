"""Matrix scaling (Guo and others 2017) and Dirichlet calibration (Kull and others 2019).

Both give softmax(weights·x + bias). Here x is z/T for `matrix`, and log softmax(z/T) for
`dirichlet`, at the fitted temperature. K² weights would overfit, so they are drawn to the identity
by the ridge of structured matrix scaling (Berta, Holzmüller, Jordan and Bach 2026).

All models and folds share each pass of L-BFGS. A batch is laid out as [K, n], in which a softmax
over few classes is many times as fast.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from calsweep.calibrate.curves import Fit, Fits, Parameters
from calsweep.calibrate.lbfgs import Search, minimise
from calsweep.calibrate.temperature import TemperatureFits
from calsweep.core import limits
from calsweep.core.arrays import Floats, fetch, map_arrays, send
from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.data.batch import Batch
from calsweep.data.passes import Passes
from calsweep.io.read.columns import rows_by_code
from calsweep.kernels.rows import working_dtype
from calsweep.stats.plan import Plan
from calsweep.stats.summary.sums import on_host

MATRICES = "matrix", "dirichlet"

_DEEPEST = 30  # how far below a row's largest any x is, so that a masked class has a finite one
_MOST_PASSES = 500
_GOAL, _GOOD_ENOUGH = 1e-5, 1e-3  # of the gradient, in coordinates whose curvature is 1
_FEW_CLASSES = 32  # beyond which products take the time, and are in the logits' own precision
_WIDEST_BIASES = 1.0  # their variance, so that a class with no label keeps a chance
_DECIMALS = 9  # that are stored, of up to millions of weights

Place = tuple[int, int]  # a fit's key in `Fits`


class _Rows(NamedTuple):
    """A model's rows in a batch, as one of its fits sees them."""

    inputs: Tensor  # [K, n]: x
    masks: Tensor  # [K, n]: −inf for an impossible class, and else 0
    labels: Tensor  # [1, n]
    shares: Tensor  # [n], of the fit's weight: 0 in its own fold, and for a row that is not used


Summand = Callable[[Place, _Rows], dict[str, "Tensor"]]


def apply_matrix(name: str, parameters: Parameters, logits: Tensor) -> Tensor:
    """Calibrate logits [n, K], in float64, which no autocast lowers."""
    weights, bias, width = parameters["weights"], parameters["bias"], logits.shape[1]
    if width > len(bias):
        raise InputError(
            f"The calibrator {name} was fitted on {len(bias):,} classes, and cannot take a row of "
            f"{width:,}. Fit it on rows like these, or use another calibrator."
        )
    inputs = _inputs(name, _by_class(logits.double(), len(bias)), 1 / parameters["temperature"])
    mapped = torch.addmm(bias[:width], inputs.T, weights[:width].T)
    return mapped.to(logits.dtype).masked_fill_(logits.isneginf(), -math.inf)


def _by_class(logits: Tensor, classes: int) -> Tensor:
    """Lay out logits [n, K] as [classes, n]. Those that a short row lacks are impossible."""
    if logits.shape[1] < classes:
        logits = torch.nn.functional.pad(logits, (0, classes - logits.shape[1]), value=-math.inf)
    return logits.T.clone(memory_format=torch.contiguous_format)


def _inputs(name: str, logits: Tensor, beta: float | Tensor) -> Tensor:
    """Give x [K, n]."""
    scaled = logits * beta
    if name == "dirichlet":
        scaled = scaled.log_softmax(0)
    return scaled.clamp_(min=scaled.amax(0) - _DEEPEST)


class _Summer:
    """Makes passes that sum over the rows of some fits."""

    def __init__(self, name: str, plan: Plan, passes: Passes, start: TemperatureFits) -> None:
        self._name, self._plan, self._passes, self._count = name, plan, passes, 0
        self._totals = start.weight
        # Where the temperature ran into a bound, the loss is too flat to start from.
        self.betas = np.where(start.at_bound, 1, start.betas)

    def over(self, places: Collection[Place], summand: Summand) -> dict[Place, dict[str, Floats]]:
        self._count += 1
        classes, models = self._passes.classes, self._plan.models.size

        def of_batch(batch: Batch) -> dict[Place, dict[str, Floats]]:
            logits, keys, sums = batch.kind.logits(batch.prepared), batch.keys, {}
            dtype = torch.float64 if classes <= _FEW_CLASSES else working_dtype(logits.dtype)
            for model, members in enumerate(rows_by_code(keys.model, models)):
                own = [place for place in places if place[0] == model]
                if not (own and len(members)):
                    continue
                rows = slice(None) if len(members) == len(keys) else batch.send(members)
                ours, labels = _by_class(logits[rows].to(dtype), classes), batch.labels[rows].long()
                is_used = ours.amax(0).isfinite() & ours.gather(0, labels[None])[0].isfinite()
                ours.masked_fill_(~is_used, 0)
                masks = ours - ours.clamp(min=torch.finfo(dtype).min)
                for place in own:
                    shares = keys.weights[members] / self._totals[place]
                    if keys.fold is not None:
                        shares *= keys.fold[members] != place[1] - 1
                    inputs = _inputs(self._name, ours, self.betas[place])
                    used = (batch.send(shares) * is_used).to(dtype)
                    sums[place] = summand(place, _Rows(inputs, masks, labels[None], used))
            return map_arrays(on_host, fetch(sums))  # type: ignore[no-any-return]

        task = f"fit {self._name}, pass {self._count}"
        return self._passes.fold([self._plan.fit_role], of_batch, task, again=True)


def _moments(_: Place, rows: _Rows) -> dict[str, Tensor]:
    inputs, shares = rows.inputs.double(), rows.shares.double()
    chances = inputs.softmax(0)
    spread = chances * (1 - chances) * shares
    residuals = chances.scatter(0, rows.labels, chances.gather(0, rows.labels) - 1)
    return {
        "residual": residuals @ shares,
        "squares": shares.square().sum(),
        "mean": inputs @ shares,
        "zeroth": spread.sum(1, keepdim=True),
        "first": spread @ inputs.T,
        "second": spread @ inputs.square().T,
    }


def _loss(rows: _Rows, weights: Tensor, bias: Tensor) -> dict[str, Tensor]:
    """Sum the NLL, and its gradient in the weights and in the bias."""
    inputs, masks, labels, shares = rows
    logs = (masks + bias[:, None]).addmm_(weights, inputs).log_softmax(0)
    of_labels = logs.gather(0, labels)
    residuals = logs.exp_().scatter_(0, labels, of_labels.expm1()).mul_(shares)
    return {
        "nll": -(of_labels[0].double() @ shares.double()),
        "weights": (residuals @ inputs.T).double(),
        "bias": residuals.sum(1).double(),
    }


class _Coordinates:
    """One fit's matrix as softmax(x + change·[x − mean, 1]), with its `change` [K, K + 1] in
    coordinates whose curvature is 1 at 0. Only a class's own weight and bias are set apart, as
    those would otherwise do much the same, and take many passes."""

    def __init__(self, moments: dict[str, Floats]) -> None:
        self._mean = mean = moments["mean"]
        classes, zeroth = len(mean), moments["zeroth"]
        # An entry's ridge is the size of its group, over the effective rows.
        sizes = np.full((classes, classes + 1), classes * (classes - 1), float)
        np.fill_diagonal(sizes, classes)
        sizes[:, -1] = 1 / (1 / classes + 2 * _variance_of_biases(moments))
        self._ridge = sizes * moments["squares"]

        of_weights = moments["second"] - 2 * mean * moments["first"] + mean**2 * zeroth
        curvature = np.hstack([of_weights.clip(min=0), zeroth]) + 2 * self._ridge
        shared = moments["first"].diagonal() - mean * zeroth[:, 0]
        self._offset = shared / curvature[:, -1]  # of the bias, for a unit of the own weight
        curvature[np.diag_indices(classes)] -= shared * self._offset
        self._scale = curvature**-0.5

    def _change(self, point: Floats) -> Floats:
        change = point.reshape(self._scale.shape) * self._scale
        change[:, -1] -= self._offset * change.diagonal()
        return np.asarray(change)

    def weights_and_bias(self, point: Floats) -> tuple[Floats, Floats]:
        change = self._change(point)
        shift = np.einsum("ij,j->i", change[:, :-1], self._mean)
        return np.eye(len(change)) + change[:, :-1], change[:, -1] - shift

    def with_ridge(self, point: Floats, sums: dict[str, Floats]) -> tuple[float, Floats]:
        """Give the loss and its gradient, from the sums of `_loss`."""
        change, of_bias = self._change(point), sums["bias"][:, None]
        pull = self._ridge * change
        gradient = np.hstack([sums["weights"] - of_bias * self._mean, of_bias]) + 2 * pull
        gradient[np.diag_indices(len(change))] -= self._offset * gradient[:, -1]
        return float(sums["nll"] + (pull * change).sum()), (gradient * self._scale).ravel()


def _variance_of_biases(moments: dict[str, Floats]) -> float:
    """Estimate it from how far the classes' shares of the labels are from their probabilities,
    beyond chance. With many classes, the ridge alone would leave a biased model nearly as it is."""
    curvature = moments["zeroth"][:, 0]
    excess = (moments["residual"] ** 2 - curvature * moments["squares"]).sum()
    return min(max(excess, 0) / max((curvature**2).sum(), 1e-30), _WIDEST_BIASES)


def fit_matrices(name: str, plan: Plan, passes: Passes, start: TemperatureFits) -> Fits:
    places = [(model, column) for model, column in np.argwhere(start.in_use).tolist()]
    size = passes.classes * (passes.classes + 1)
    way_out = "Use fewer models or folds, or the calibrator vector."
    limits.enforce(len(places) * size, limits.MATRIX_PARAMETERS, f"Parameters of `{name}`", way_out)
    summer = _Summer(name, plan, passes, start)
    coordinates = {at: _Coordinates(sums) for at, sums in summer.over(places, _moments).items()}

    def evaluate(points: dict[Place, Floats]) -> dict[Place, tuple[float, Floats]]:
        matrices = {at: coordinates[at].weights_and_bias(points[at]) for at in points}

        def summand(place: Place, rows: _Rows) -> dict[str, Tensor]:
            like = rows.inputs
            return _loss(rows, *(send(one, like.device).to(like.dtype) for one in matrices[place]))

        sums = summer.over(points, summand)
        return {at: coordinates[at].with_ridge(points[at], sums[at]) for at in points}

    searches = {place: Search(size, _GOAL) for place in places}
    minimise(searches, evaluate, _MOST_PASSES)

    fits = {}
    for place, search in searches.items():
        weights, bias = coordinates[place].weights_and_bias(search.point)
        parameters: Parameters = {
            "temperature": 1 / summer.betas[place],
            "weights": weights.round(_DECIMALS).tolist(),
            "bias": bias.tolist(),
        }
        if len(plan.kind.columns) > 1:
            parameters["columns"] = plan.kind.columns
        at_bound = bool(start.at_bound[place] and start.betas[place] > 1)
        converged = search.steepest < _GOOD_ENOUGH
        fits[place] = Fit(parameters, int(start.rows[place]), converged, at_bound)
    return fits
