"""The kernels in plain float64 torch, which `calsweep doctor` checks every device's against.

A row is invalid here only for NaN, and tables must have every slot. Hashes and the bootstrap's
draws have no plain form, and come from the CPU's kernels.
"""

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels import cpu, errors
from calsweep.kernels.interface import SKETCH_BETAS, Summands
from calsweep.kernels.rows import SCORES, Derivatives, Predictions, RowKeys, Scores, is_unlisted
from calsweep.kernels.tables import ColumnTables, DerivativeTables, Layout, ScoreTables, Table


def _hashed(keys: RowKeys, seed: int, count: int) -> Tensor:
    units = keys.first + torch.arange(len(keys.labels)) if keys.units is None else keys.units
    return torch.from_numpy(cpu.hash_into(units.numpy(), seed, count)).long()


def _slices(keys: RowKeys) -> list[Tensor]:
    models = torch.zeros_like(keys.labels) if keys.models is None else keys.models
    return [models, *([] if keys.slices is None else keys.slices)]


def _groups(keys: RowKeys) -> Tensor:
    folds = _hashed(keys, keys.fold_seed, keys.fold_count) if keys.folds is None else keys.folds
    return _slices(keys)[0].long() * keys.fold_count + folds


def _stated(predictions: Predictions) -> Tensor:
    """The logits or the probabilities of every class, [n, K]."""
    values = predictions.values.double()
    if values.ndim == 2:
        return values
    return torch.stack([1 - values if predictions.are_probabilities else 0 * values, values], 1)


def _log_probabilities(predictions: Predictions, keys: RowKeys, betas: Tensor) -> Tensor:
    """[M, n, K]."""
    stated = _stated(predictions)
    logits = (
        stated.log().clamp(min=predictions.least_log) if predictions.are_probabilities else stated
    )
    logits = _without_unlisted_labels(logits, keys.labels)
    return (betas[_groups(keys)].T[:, :, None] * logits).log_softmax(-1)


def _without_unlisted_labels(logits: Tensor, labels: Tensor) -> Tensor:
    is_label = torch.arange(logits.shape[1]) == labels[:, None]
    return logits.masked_fill(is_label & is_unlisted(logits, logits.amax(1, True)), -torch.inf)


def score(predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
    stated, probabilities = _stated(predictions), _log_probabilities(predictions, keys, betas).exp()
    if predictions.are_probabilities:
        probabilities[0] = stated
    of_label = probabilities[:, torch.arange(len(stated)), keys.labels]
    brier = probabilities.square().sum(-1) - 2 * of_label + 1
    confidence = probabilities[..., 1] if predictions.positive else probabilities.amax(-1)
    right = stated.argmax(1) == keys.labels
    outcome = keys.labels == 1 if predictions.positive else right
    correct, invalid = right if predictions.has_classes else outcome, stated.isnan().any(1)
    brier = brier / 2 if predictions.values.ndim == 1 else brier
    return Scores(confidence, outcome, correct, -of_label.log(), brier, invalid)


def differentiate(predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
    logs, invalid = (
        _log_probabilities(predictions, keys, betas),
        _stated(predictions).isnan().any(1),
    )
    probabilities, of_label = logs.exp(), logs[:, torch.arange(len(invalid)), keys.labels]
    logs, used = logs.nan_to_num(neginf=0), of_label[0].isfinite()
    mean = (probabilities * logs).sum(-1)
    second, third, fourth = (
        (probabilities * (logs - mean[..., None]) ** power).sum(-1) for power in (2, 3, 4)
    )
    terms = torch.stack([-of_label, mean - of_label, second, third, fourth - 3 * second**2], 1)
    return Derivatives(terms.masked_fill(~used, 0), used, invalid)


def _counted(keys: RowKeys, is_usable: Tensor) -> Tensor:
    return is_usable if keys.chosen is None else is_usable & keys.chosen


def _add(table: Table, slots: Tensor, columns: list[Tensor], keys: RowKeys, rows: Tensor) -> None:
    """Add the weight, the columns times it, and if there is a term left, the rows."""
    ones = torch.ones(len(slots), dtype=torch.float64)
    weights = ones if keys.weights is None else keys.weights
    terms = torch.stack([weights, *(weights * column for column in columns), ones], 1)
    np.add.at(table.terms, slots[rows].numpy(), terms[rows, : table.terms.shape[1]].numpy())


def _slots(keys: RowKeys, layout: Layout, cells: Tensor | int) -> list[Tensor]:
    """Under each slicing."""
    buckets, pairs = (
        _hashed(keys, layout.seed, layout.buckets),
        zip(_slices(keys), layout.slices, strict=True),
    )
    return [(cells * size + codes) * layout.buckets + buckets for codes, size in pairs]


def _note_invalid(faults: Tensor, keys: RowKeys, invalid: Tensor) -> None:
    for row in _counted(keys, invalid).nonzero()[:, 0]:
        faults[0], faults[1] = faults[0] + 1, min(faults[1], keys.first + row)


def sum_scores(predictions: Predictions, keys: RowKeys, betas: Tensor, tables: ScoreTables) -> None:
    *columns, invalid = score(predictions, keys, betas)
    scores = torch.stack([column.double().expand_as(columns[0]) for column in columns], 1)
    add_scores(scores, invalid, keys, tables)


def add_scores(scores: Tensor, invalid: Tensor, keys: RowKeys, tables: ScoreTables) -> None:
    rows, layout = _counted(keys, ~invalid), tables.layout
    means, bins = iter(tables.means.read()), iter(tables.bins.read())
    for which, columns in enumerate(scores):
        confidence, outcome, nll = columns[0], columns[1], columns[SCORES.index("nll")]
        cells = torch.bucketize(confidence, tables.cuts[which])
        of_bins = [confidence, outcome, *([] if keys.weights is None else [keys.weights])]
        for slots in _slots(keys, layout, 0):
            _add(next(means), slots, [*columns, confidence * outcome], keys, rows)
        for slots in _slots(keys, layout, cells):
            _add(next(bins), slots, of_bins, keys, rows)
        by_slicing = torch.split(tables.worst_nll[which], list(layout.slices))
        for worst, codes in zip(by_slicing, _slices(keys), strict=True):
            worst.scatter_reduce_(0, codes[rows].long(), nll[rows], "amax")
    _note_invalid(tables.faults, keys, invalid)
    _keep_errors(tables, scores[0, 0], scores[0, 1], keys, rows)


def _keep_errors(
    tables: ScoreTables, confidence: Tensor, outcome: Tensor, keys: RowKeys, rows: Tensor
) -> None:
    is_wrong = (confidence - outcome).abs() > 0.5 if tables.is_of_class_1 else outcome == 0
    for model, kept in enumerate(tables.errors.numpy()):
        own = np.flatnonzero((rows & is_wrong & (_slices(keys)[0] == model)).numpy())
        given = confidence.numpy()[own], outcome.long().numpy()[own], keys.first + own
        kept[:] = errors.greatest(kept, errors.keys_of(*given))


def sum_derivatives(
    predictions: Predictions, keys: RowKeys, betas: Tensor, tables: DerivativeTables
) -> None:
    add_derivatives(differentiate(predictions, keys, betas), keys, betas, tables)


def add_derivatives(
    derivatives: Derivatives, keys: RowKeys, betas: Tensor, tables: DerivativeTables
) -> None:
    (terms, used, invalid), rows = derivatives, _counted(keys, derivatives.used)
    weights = torch.ones(len(used)) if keys.weights is None else keys.weights
    for table, orders in zip(tables.groups.read(), terms, strict=True):
        _add(table, _groups(keys), [*orders, weights], keys, rows)
    _add(tables.slopes.read()[0], _slots(keys, tables.layout, 0)[0], [*terms[0, 1:3]], keys, rows)
    for steepest, sign in zip(tables.steepest, (-1, 1), strict=True):
        steepest.scatter_reduce_(0, _slices(keys)[0][rows].long(), sign * terms[0, 1, rows], "amax")
    impossible = _groups(keys)[_counted(keys, ~used & ~invalid)]
    tables.impossible.add_(impossible.bincount(minlength=len(betas)))
    _note_invalid(tables.faults, keys, invalid)


def add_columns(
    columns: Tensor, cells: Tensor, invalid: Tensor, keys: RowKeys, tables: ColumnTables
) -> None:
    for table, slots in zip(tables.sums.read(), _slots(keys, tables.layout, cells), strict=True):
        _add(table, slots, [*columns], keys, _counted(keys, ~invalid))


def sum_rows(terms: Tensor, codes: Tensor, size: int) -> Tensor:
    return (torch.arange(size)[:, None] == codes).double() @ terms


def sketch(logits: Tensor, labels: Tensor) -> Tensor:
    logits, rows = _without_unlisted_labels(logits.double(), labels), torch.arange(len(labels))
    peak, top = logits.max(1)
    others = logits.scatter(1, top[:, None], -torch.inf)
    second = others.amax(1)
    nodes = [(beta * (others - second[:, None])).logsumexp(1) for beta in SKETCH_BETAS]
    return torch.stack([top, peak - second, logits[rows, labels] - second, *nodes], 1)


def resample(sums: Tensor, keys: Tensor, seed: int, resamples: int) -> Tensor:
    return sums @ cpu.resample(torch.eye(len(keys), dtype=torch.float64), keys, seed, resamples)


def resample_rows(summands: Summands, keys: Tensor, seed: int, resamples: int) -> Tensor:
    columns = [column.double() for column in summands.columns]
    terms = torch.stack([torch.ones_like(columns[0]), *columns])
    terms = terms if summands.weights is None else terms * summands.weights
    is_in = torch.arange(len(summands.cuts) + 1)[:, None] == torch.bucketize(
        columns[0], summands.cuts
    )
    return resample(terms[:, None] * is_in, keys, seed, resamples)
