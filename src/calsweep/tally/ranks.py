"""Rows as the metrics of ranking see them, for which a broken tie or a shifted fold is an error."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calsweep.grouping.binning import first_to_reach
from calsweep.grouping.bootstrap import Floats, Sample
from calsweep.read.coded import rows_by_code
from calsweep.read.units import Folds
from calsweep.tally.levels import Levels

_DECIMALS, _FLOAT32_ROUNDING = 4, 6e-8


class Ranking(NamedTuple):
    """The levels of c, against y."""

    levels: Levels

    @property
    def sample(self) -> Sample:
        return self.levels.sample


class Selection(Ranking):
    """The levels of the top class's probability, against being right, whatever the target is."""


def with_mirrors_tied(confidence: Tensor) -> Tensor:
    """1 − 0.07 is not 0.93 in floats."""
    printed = confidence.round(decimals=_DECIMALS)
    is_printed = ((confidence - printed).abs() <= _FLOAT32_ROUNDING) & (printed > 0) & (printed < 1)
    return torch.where(is_printed, printed, confidence)


def on_one_scale(
    calibrated: Tensor, uncalibrated: Tensor, folds: Folds, weights: Floats | None
) -> Tensor:
    """Each row's calibrated rank in its fold, as the uncalibrated confidence of that rank.

    A fold with many right rows is scored by a fit on the others, which is lower. Pooled as they
    are, the folds would be ranked against their outcomes.
    """
    ours, scale = calibrated.cpu().numpy(), uncalibrated.cpu().numpy()
    placed, weights = np.empty_like(ours), np.ones(len(ours)) if weights is None else weights
    for rows in rows_by_code(folds.astype(np.int32), int(folds.max()) + 1):
        level = np.unique(ours[rows], return_inverse=True)[1]
        masses, ascending = np.bincount(level, weights[rows]), rows[np.argsort(scale[rows])]
        middles = masses.cumsum(dtype=np.longdouble) - masses / 2
        reached = weights[ascending].cumsum(dtype=np.longdouble)[:-1]
        placed[rows] = scale[ascending[first_to_reach(reached, middles)]][level]
    return torch.from_numpy(placed).to(calibrated.device)
