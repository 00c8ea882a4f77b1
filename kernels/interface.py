"""What every back end computes. Tensors go in and come out on the back end's own device.

Shapes: n rows, K classes, M inverse temperatures (β = 1/T) a row, C cells, V columns, G buckets
and R replicates. float64 logits are worked on in float64, all others in float32; sums across
rows are always float64.

On the CPU, a label, group or bucket that is out of range raises ValueError. A GPU would have to be
waited for. There such a label or group makes its row invalid, and sums are then undefined.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from calsweep.lazy import Tensor, torch

NODES_AN_OCTAVE = 4
SKETCH_BETAS = tuple(2 ** (step / NODES_AN_OCTAVE) for step in range(-12, 13))
SKETCH_WIDTH = 3 + len(SKETCH_BETAS)
# A label masked with the lowest finite float must not overflow when β multiplies it.
LOWEST_MARGIN = -1e30


class DeviceError(RuntimeError):
    """A device could not compile or run the kernels, or gave wrong answers."""


class Scores(NamedTuple):
    """What softmax(β·logits) says of each row. Nothing is defined for an invalid row."""

    confidence: Tensor  # [M, n] float64, the largest probability
    nll: Tensor  # [M, n] in the working precision
    brier: Tensor  # [M, n] in the working precision, summed over classes
    correct: Tensor  # [n] bool, whether the first of the largest logits is the label's
    invalid: Tensor  # [n] bool, the row holds NaN or +inf, or nothing but -inf


class Derivatives(NamedTuple):
    """The NLL and its derivatives in β. The k-th is multiplied by β^k, so none has a unit.

    Invalid rows, and rows whose label has the logit -inf, count as zero everywhere.
    """

    sums: Tensor  # [groups, M, 4] weighted sums of the NLL and its first three derivatives
    slope: Tensor  # [n] each row's first derivative at its first β, unweighted
    curvature: Tensor  # [n] the second
    used: Tensor  # [n] bool, whether the row counted
    invalid: Tensor  # [n] bool, as in Scores


class VectorSums(NamedTuple):
    """Of vector scaling. Rows that `Derivatives` leaves out count as zero here too."""

    loss: Tensor  # [] the NLL, summed over rows and fits
    # [groups, F, 2, K], its gradient in the scales and the biases. With `curvature`, four terms:
    # the second derivatives in scale², scale·bias and bias², and the share of each class's label.
    sums: Tensor


class Summands(NamedTuple):
    """Columns to be summed by cell. Cell i has the rows with cuts[i-1] < columns[0] <= cuts[i]."""

    columns: Sequence[Tensor]  # V tensors [n], float or bool
    weights: Tensor | None  # [n] float64; None weighs every row 1
    cuts: Tensor  # [C - 1] float64, ascending; with none, all rows share one cell


class Tallies(NamedTuple):
    sums: Tensor  # [1 + V, C, G] the weight, then each column's weighted sum
    counts: Tensor  # [C] int64, rows in each cell


class Kernels(Protocol):
    def score(self, logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor) -> Scores:
        """Score logits [n, K] against int32 labels [n], row i at each of betas[groups[i]].

        betas is [groups, M] float64 and groups is [n] int32.
        """

    def temperature(
        self, logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, weights: Tensor | None
    ) -> Derivatives:
        """Differentiate the NLL of the same arguments as `score`, and sum it by group."""

    def sketch(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Rows z as float32 [n, SKETCH_WIDTH]. With z₂ the largest logit but for the top one:

            the top class, z_top − z₂, z_label − z₂,
            and g(β) = log Σ exp(β·(z − z₂)) over all classes but the top, at each of SKETCH_BETAS

        If z₂ is -inf, the others count as equal to it. An invalid row, or one whose int32 label is
        no class, is all NaN. Files store this, so a change needs a new version of their format.
        """

    def vector(
        self,
        logits: Tensor,
        labels: Tensor,
        pairs: Tensor,
        groups: Tensor,
        shares: Tensor,
        curvature: bool,
    ) -> VectorSums:
        """Row i under each of F fits pairs[groups[i]], in which it counts shares[i] [F].

        pairs is [groups, F, 2, K] float64, scales and then biases. Logits may have fewer classes.
        """

    def tally(self, summands: Summands, buckets: Tensor, bucket_count: int) -> Tallies:
        """Sum by cell and by each row's int32 bucket."""

    def resample(self, sums: Tensor, keys: Tensor, seed: int, resamples: int) -> Tensor:
        """Replicates [..., R] of sums [..., G], with bucket g weighed by an Exp(1) draw.

        A draw depends on the seed, the replicate's number and the int64 keys[g] alone.
        """

    def resample_rows(self, summands: Summands, keys: Tensor, seed: int, resamples: int) -> Tensor:
        """Replicates [1 + V, C, R] with a draw for each row's key, and no buckets between."""


def working_dtype(stored: torch.dtype) -> torch.dtype:
    return torch.float64 if stored == torch.float64 else torch.float32


def expit(x: Tensor) -> Tensor:
    """torch.sigmoid rounds the last few entries otherwise, which would part tied rows."""
    return 1 / (1 + (-x).exp())


def log_expit(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


def sum_rows(terms: Tensor, codes: Tensor, size: int) -> Tensor:
    """Sums [size, K] of terms [n, K] by the rows' codes, which repeat to the bit on any device."""
    if size == 1:
        return terms.sum(0, keepdim=True)
    sums = terms.new_zeros((size, terms.shape[1]))
    if terms.device.type == "cpu":
        return sums.index_add_(0, codes, terms)
    return sums.index_put_((codes.long(),), terms, accumulate=True)  # it sorts, and uses no atomics


def weigh_by_draws(
    sums: Tensor, keys: Tensor, resamples: int, draw: Callable[[Tensor, Tensor], None], at_once: int
) -> Tensor:
    """`resample` as a matrix product, given a kernel that fills draws [keys, R] for int64 keys."""
    if keys.shape != sums.shape[-1:]:
        raise ValueError("sums need one key a bucket")
    keys, matrix = keys.long().contiguous(), sums.flatten(end_dim=-2)
    step = max(1, at_once // resamples)
    replicates = matrix.new_zeros((len(matrix), resamples))
    room = torch.empty((min(step, len(keys)), resamples), dtype=torch.float64, device=sums.device)
    for first in range(0, len(keys), step):
        some_keys = keys[first : first + step]
        draws = room[: len(some_keys)]
        draw(some_keys, draws)
        replicates.addmm_(matrix[:, first : first + step], draws)
    return replicates.reshape(*sums.shape[:-1], resamples)


def check_rows(
    logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, weights: Tensor | None = None
) -> None:
    """Kernels index memory with these arguments, so the launchers check them."""
    check_shapes(logits, labels, betas, groups, weights)
    check_indices(labels, logits.shape[1], "labels")
    check_indices(groups, len(betas), "groups")


def check_shapes(
    logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, weights: Tensor | None = None
) -> None:
    """The part of `check_rows` that need not wait for a device."""
    rows, classes = logits.shape
    if any(column is not None and column.shape != (rows,) for column in (labels, groups, weights)):
        raise ValueError("labels, groups and weights need one entry a row")
    if betas.ndim != 2 or not betas.numel() or not classes:
        raise ValueError("logits need a class, and betas a row of values for each group")
    if not labels.dtype == groups.dtype == torch.int32:
        raise TypeError(f"labels and groups must be int32, not {labels.dtype} and {groups.dtype}")


def check_labels(logits: Tensor, labels: Tensor) -> None:
    if labels.shape != logits.shape[:1] or logits.shape[1] < 2:
        raise ValueError("logits need two classes, and labels one entry a row")
    if labels.dtype != torch.int32:
        raise TypeError(f"labels must be int32, not {labels.dtype}")


def check_summands(summands: Summands, per_row: Tensor) -> None:
    tensors = [*summands.columns, *([] if summands.weights is None else [summands.weights])]
    if any(tensor.shape != per_row.shape for tensor in tensors):
        raise ValueError("columns and weights need one entry a row")


def check_indices(indices: Tensor, bound: int, name: str) -> None:
    if indices.dtype != torch.int32:
        raise TypeError(f"{name} must be int32, not {indices.dtype}")
    numbers = indices.numpy()  # torch's threads would go on spinning beside the kernel's
    if len(numbers) and numbers.view("uint32").max() >= bound:
        raise ValueError(f"{name} must lie in 0..{bound - 1}")
