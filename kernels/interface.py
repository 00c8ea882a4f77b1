"""What every back end computes. Tensors go in and come out on the back end's own device.

Shapes: n rows, K classes, M inverse temperatures (β = 1/T) a row, C cells, V columns, G buckets
and R replicates. float64 predictions are worked on in float64, all others in float32; sums across
rows are float64 or better.

A row is invalid if its label is no class; if its logits hold NaN or +inf, or nothing but -inf; or
if its probabilities leave [0, 1], or sum further from 1 than rounding explains. On the CPU, a
model, fold or slice that is out of range raises ValueError. A GPU would have to be waited for, so
there it leaves its row out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from calsweep.core.lazy import Tensor, torch
from calsweep.kernels.rows import Derivatives, Predictions, RowKeys, Scores
from calsweep.kernels.tables import ColumnTables, DerivativeTables, ScoreTables

NODES_AN_OCTAVE = 4
SKETCH_BETAS = tuple(2 ** (step / NODES_AN_OCTAVE) for step in range(-12, 13))
SKETCH_WIDTH = 3 + len(SKETCH_BETAS)
# A label masked with the lowest finite float must not overflow when β multiplies it.
LOWEST_MARGIN = -1e30


class VectorSums(NamedTuple):
    """Of vector scaling. Rows that `Derivatives` does not use count as zero here too."""

    loss: Tensor  # [] the NLL, summed over rows and fits
    # [groups, F, 2, K], its gradient in the scales and the biases. With `curvature`, four terms:
    # the second derivatives in scale², scale·bias and bias², and the share of each class's label.
    sums: Tensor


class Summands(NamedTuple):
    """Columns to be summed by cell. Cell i has the rows with cuts[i-1] < columns[0] <= cuts[i]."""

    columns: Sequence[Tensor]  # V tensors [n], float or bool
    weights: Tensor | None  # [n] float64; None weighs every row 1
    cuts: Tensor  # [C - 1] float64, ascending; with none, all rows share one cell


class Kernels(Protocol):
    def sum_scores(
        self, predictions: Predictions, keys: RowKeys, betas: Tensor, tables: ScoreTables
    ) -> None:
        """Score the chosen rows at each β of their group, and add them to the tables.

        betas is [groups, M] float64. Probabilities are scored as they are in the place of the
        first β, as a softmax would move them off the edges of bins.
        """

    def score(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
        """The first half of `sum_scores`, on every row."""

    def add_scores(
        self, scores: Tensor, invalid: Tensor, keys: RowKeys, tables: ScoreTables
    ) -> None:
        """The second half, of float64 scores [M, SCORES, n]."""

    def sum_derivatives(
        self, predictions: Predictions, keys: RowKeys, betas: Tensor, tables: DerivativeTables
    ) -> None:
        """Differentiate the chosen rows' NLL at each β of their group, and add it to the tables."""

    def differentiate(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
        """The first half of `sum_derivatives`, on every row."""

    def add_derivatives(
        self, derivatives: Derivatives, keys: RowKeys, betas: Tensor, tables: DerivativeTables
    ) -> None:
        """The second half."""

    def add_columns(
        self,
        columns: Tensor,
        cells: Tensor | None,
        invalid: Tensor | None,
        keys: RowKeys,
        tables: ColumnTables,
    ) -> None:
        """Add any float64 columns [V, n] of the chosen rows, in their int32 cells.

        A row that is in none of the tables' cells is left out.
        """

    def sum_rows(self, terms: Tensor, codes: Tensor, size: int) -> Tensor:
        """Sums [size, V] of float64 terms [n, V] by the rows' codes, which repeat to the bit."""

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

    def resample(self, sums: Tensor, keys: Tensor, seed: int, resamples: int) -> Tensor:
        """Replicates [..., R] of sums [..., G], with bucket g weighed by an Exp(1) draw.

        A draw depends on the seed, the replicate's number and the int64 keys[g] alone.
        """

    def resample_rows(self, summands: Summands, keys: Tensor, seed: int, resamples: int) -> Tensor:
        """Replicates [1 + V, C, R] with a draw for each row's key, and no buckets between."""


def expit(x: Tensor) -> Tensor:
    """torch.sigmoid rounds the last few entries otherwise, which would part tied rows."""
    return 1 / (1 + (-x).exp())


def log_expit(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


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
    if indices.dtype not in (torch.int32, torch.int8):
        raise TypeError(f"{name} must be int32, not {indices.dtype}")
    numbers = indices.numpy()  # torch's threads would go on spinning beside the kernel's
    if len(numbers) and numbers.view(f"u{numbers.itemsize}").max() >= bound:
        raise ValueError(f"{name} must lie in 0..{bound - 1}")
