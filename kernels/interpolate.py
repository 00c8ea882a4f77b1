"""What `score` and `differentiate` say of logits, from their sketches, on any device.

The log-odds against the top class are h = g(β) − β·lead, and g is a quintic spline in log β through
the nodes. It is linear in them, so each β is a row of weights. With s = 1/(1 + exp(−h)):

    confidence = 1 − s      NLL = log(1 + exp(h)) − β·(label − lead)
    Σ p² over the other classes = s²·exp(g(2β) − 2·g(β))

The caller keeps β within `SKETCH_BETAS`, and for `score` 2β too.
"""

import functools
import math

import numpy as np
import scipy.interpolate
import torch
from torch import Tensor

from calsweep.kernels.cuda import driver
from calsweep.kernels.interface import (
    LOWEST_MARGIN,
    NODES_AN_OCTAVE,
    SKETCH_BETAS,
    expit,
    log_expit,
)
from calsweep.kernels.rows import ORDERS, Derivatives, RowKeys, Scores

_DEGREE, _NODES = 5, len(SKETCH_BETAS)
_AT_ONE = SKETCH_BETAS.index(1)
_NODES_PER_LOG = NODES_AN_OCTAVE / math.log(2)


def score(sketches: Tensor, keys: RowKeys, betas: Tensor, is_no_class: Tensor) -> Scores:
    (top, lead, label, nodes), labels, groups = _parts(sketches), keys.labels, _groups(keys)
    weights = _weights(torch.cat([betas, 2 * betas], 1), 0)
    once, twice = (_weighted(nodes, weights, groups) + nodes[:, _AT_ONE]).chunk(2)
    beta, correct = betas.index_select(0, groups).T, top == labels
    against, of_label = once - beta * lead, beta * label - once
    confidence, rest = expit(-against), expit(against)
    nll = 0 - torch.where(correct, log_expit(-against), log_expit(against) + of_label)
    misses = torch.where(correct, rest**2, confidence**2 + 1 - 2 * rest * of_label.exp())
    brier = misses + rest**2 * (twice - 2 * once).exp()
    invalid = _is_invalid(sketches, labels) | is_no_class
    return Scores(confidence, correct, correct, nll, brier, invalid)


def differentiate(
    sketches: Tensor, keys: RowKeys, betas: Tensor, is_no_class: Tensor
) -> Derivatives:
    (top, lead, label, nodes), labels, groups = _parts(sketches), keys.labels, _groups(keys)
    by_order = torch.cat([_weights(betas, order) for order in range(ORDERS)], 1)
    g, g1, g2, g3, g4 = _weighted(nodes, by_order, groups).chunk(ORDERS)  # derivatives in log β
    margin = torch.where(top == labels, 0, label - lead)
    invalid = _is_invalid(sketches, labels) | is_no_class
    used, beta = ~invalid & (margin > -math.inf), betas.index_select(0, groups).T
    of_label, of_second = (beta * x.clamp(min=LOWEST_MARGIN) for x in (margin, -lead))

    against = g + nodes[:, _AT_ONE] + of_second
    # The derivatives of h, each times its power of β, and those of s in h.
    h1, h2, h3, h4 = g1 + of_second, g2 - g1, g3 - 3 * g2 + 2 * g1, g4 - 6 * g3 + 11 * g2 - 6 * g1
    s = expit(against)
    s1 = s * expit(-against)
    s2, s3 = s1 * (1 - 2 * s), s1 * (1 - 6 * s1)
    orders = (
        -log_expit(-against) - of_label,
        s * h1 - of_label,
        s1 * h1**2 + s * h2,
        s2 * h1**3 + 3 * s1 * h1 * h2 + s * h3,
        s3 * h1**4 + 6 * s2 * h1**2 * h2 + s1 * (3 * h2**2 + 4 * h1 * h3) + s * h4,
    )
    return Derivatives(torch.stack(orders, 1).masked_fill_(~used, 0), used, invalid)


def _groups(keys: RowKeys) -> Tensor:
    if keys.fold_count > 1 and keys.folds is None:
        raise ValueError("sketches need each row's fold")
    groups = torch.zeros_like(keys.labels) if keys.models is None else keys.models * keys.fold_count
    return groups if keys.folds is None else groups + keys.folds


def log_odds(sketches: Tensor, betas: Tensor | None = None) -> Tensor:
    """Of the top class, with a β for each row, or at 1."""
    _, lead, _, nodes = _parts(sketches)
    if betas is None:
        return lead - nodes[:, _AT_ONE]
    return betas * lead - (nodes * _weights(betas[:, None], 0)[:, 0]).sum(1)


def with_log_odds(sketches: Tensor, log_odds: Tensor) -> Tensor:
    """The same rows with only the top class's logit moved, perhaps to below the others."""
    moved = sketches.to(torch.float64, copy=True)
    moved[:, 1] = log_odds + _parts(moved)[3][:, _AT_ONE]
    return moved


def _parts(sketches: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sketches = sketches.double()
    return sketches[:, 0], sketches[:, 1], sketches[:, 2], sketches[:, 3:]


def _is_invalid(sketches: Tensor, labels: Tensor) -> Tensor:
    """Also where the sketch cannot have been made with this label."""
    top, lead, label = sketches[:, :3].unbind(1)
    agrees = torch.where(top == labels, label == lead, label <= 0)
    return ~(agrees & (lead >= 0) & (top + sketches[:, 3:].sum(1)).isfinite())


@functools.cache
def _pieces() -> Tensor:
    """[nodes, order, nodes]: at each node, the weights of the spline's derivatives to its right."""
    places = np.arange(_NODES)
    spline = scipy.interpolate.make_interp_spline(places, np.eye(_NODES), _DEGREE)
    derivatives = [np.eye(_NODES), *(spline(places, order) for order in range(1, _DEGREE + 1))]
    return torch.from_numpy(np.stack(derivatives, 1))


def _weights(betas: Tensor, order: int) -> Tensor:
    """[groups, M, nodes], which give that derivative of g in log β."""
    place = (betas / SKETCH_BETAS[0]).log2() * NODES_AN_OCTAVE
    node = place.floor().clamp(0, _NODES - 1)
    every = driver.upload(_pieces(), betas.device) if betas.device.type == "cuda" else _pieces()
    pieces, beyond = every[node.long()], (place - node)[..., None]
    weights = pieces[..., _DEGREE, :]
    for power in reversed(range(order, _DEGREE)):
        weights = pieces[..., power, :] + weights * beyond / (power - order + 1)
    return weights * _NODES_PER_LOG**order


def _weighted(nodes: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """[M, n]: each row's nodes under its group's weights. The node at 1 is taken from them first,
    so that a row that no temperature changes has derivatives of exactly 0."""
    places = groups[:, None] * _NODES + torch.arange(_NODES, dtype=torch.int32, device=nodes.device)
    table, terms = weights.transpose(1, 2).flatten(0, 1), nodes - nodes[:, _AT_ONE, None]
    sums = torch.nn.functional.embedding_bag(places, table, mode="sum", per_sample_weights=terms)
    return sums.T.contiguous()
