"""What kernels are given of some rows, and what they can give back for each.

Shapes: n rows, K classes, and M inverse temperatures (β = 1/T) for each row.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from calsweep.core.lazy import Tensor, torch

RANGE_SLACK = 1e-4  # stored probabilities of 1.00001 are common
MOST_ROUNDING = 0.03  # of a sum of printed probabilities
SCORES = "confidence", "outcome", "correct", "nll", "brier"  # in the order that `add_scores` takes
ORDERS = 5  # the NLL and four derivatives


# An API gives −9999 to a token that it did not list, and bfloat16 rounds that to −9984. A label
# with such a logit has probability 0, unless the row's top logit is too far from 0 for a logprob.
UNLISTED, MOST_LOGPROB = -9984.0, 700.0


def is_unlisted(logits: Tensor, peaks: Tensor) -> Tensor:
    return (logits <= UNLISTED) & (peaks.abs() < MOST_LOGPROB)


class Predictions(NamedTuple):
    """Predictions as they are stored, and how to read them."""

    values: Tensor  # [n, K], or [n] for class 1 of two
    are_probabilities: bool = False  # and otherwise logits
    positive: bool = False  # whether the confidence is P(class 1), and not the top class's
    has_classes: bool = True  # if not, class 1 means a right answer
    least_log: float = -math.inf  # what temperatures see of a probability that is lower
    is_checked: bool = False  # whether bad probabilities are NaN already, and -inf is padding

    @property
    def classes(self) -> int:
        return self.values.shape[1] if self.values.ndim == 2 else 2


class RowKeys(NamedTuple):
    """The rows' keys. One that is constant, or follows from the row's number, is None.

    A row's group is model·fold_count + fold.
    """

    labels: Tensor  # int32
    first: int = 0  # the first row's number
    numbers: Tensor | None = None  # int64, for rows that are not consecutive
    chosen: Tensor | None = None  # bool: the rows to sum
    weights: Tensor | None = None  # float64
    units: Tensor | None = None  # int64; by default the row's number
    models: Tensor | None = None  # int32
    folds: Tensor | None = None  # int8; by default a hash of the unit
    slices: Tensor | None = None  # int32 [slicings − 1, n]. The first slicing is by model
    fold_count: int = 1
    fold_seed: int = 0
    observed: Tensor | None = None  # float64: an outcome that is a number. No kernel reads it


class Scores(NamedTuple):
    """What the predictions say of each row. Nothing is defined for an invalid one."""

    confidence: Tensor  # [M, n] float64
    outcome: Tensor  # [n] bool: what the confidence is the probability of
    correct: Tensor  # [n] bool, whether the first of the likeliest classes is the label
    nll: Tensor  # [M, n] in the working precision
    brier: Tensor  # [M, n] in the working precision, summed over a vector's classes
    invalid: Tensor  # [n] bool


class Derivatives(NamedTuple):
    """Each row's NLL and its derivatives in β. The k-th is times β^k, so none has a unit."""

    terms: Tensor  # [M, ORDERS, n] float64, and 0 in a row that is not used
    used: Tensor  # [n] bool: the row is valid, and its label's probability is not 0
    invalid: Tensor  # [n] bool


def working_dtype(stored: torch.dtype) -> torch.dtype:
    return torch.float64 if stored == torch.float64 else torch.float32


def sum_slack(stored: torch.dtype, classes: int) -> float:
    """How far a row of probabilities may sum from 1, given the type that it is stored in."""
    rounding = torch.finfo(stored)
    # Each of a vocabulary's tiniest float16 probabilities is rounded to a fixed step.
    return 1e-3 + rounding.eps * (1 + classes * rounding.smallest_normal / 2)


def check_keys(keys: RowKeys, rows: int, slices: tuple[int, ...], models: int) -> None:
    """Kernels index memory with keys, so the launchers check their shapes and types."""
    dtypes = {
        "labels": torch.int32,
        "numbers": torch.int64,
        "chosen": torch.bool,
        "weights": torch.float64,
        "units": torch.int64,
        "models": torch.int32,
        "folds": torch.int8,
        "slices": torch.int32,
    }
    for name, dtype in dtypes.items():
        if (key := getattr(keys, name)) is None:
            continue
        if key.dtype != dtype:
            raise TypeError(f"{name} must be {dtype}, not {key.dtype}")
        if key.shape[name == "slices" :] != (rows,):
            raise ValueError(f"{name} need one entry a row")
    if len(slices) != (1 if keys.slices is None else 1 + len(keys.slices)):
        raise ValueError("slices need a row for each slicing but the first")
    if slices[0] != models:
        raise ValueError("the first slicing needs a slice for each model")


def check_betas(predictions: Predictions, keys: RowKeys, betas: Tensor) -> None:
    if predictions.values.ndim == 2 and predictions.classes < 2:
        raise ValueError("vectors need two classes")
    if betas.ndim != 2 or not betas.numel() or len(betas) % keys.fold_count:
        raise ValueError("betas need a row of values for each model and fold")
