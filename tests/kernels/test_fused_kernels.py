"""The kernels that sum rows into tables, against the float64 reference."""

import functools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import reference
from calsweep.kernels import cpu
from calsweep.kernels.rows import Predictions, RowKeys
from calsweep.kernels.tables import (
    NO_ROW,
    ColumnTables,
    DerivativeTables,
    Faults,
    Layout,
    ScoreTables,
)
from emulator.host import summed

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
BETAS = torch.tensor([[1, 0.3 + group / 4] for group in range(6)], dtype=torch.float64)
CUTS = [np.array([0.4137, 0.7713]), np.array([0.6121])]
ONE = torch.ones((1, 1), dtype=torch.float64)
PLAIN = Layout((1,), 1, 0, None)


def hashed(units, seed, count):
    return np.array([(reference.seeded_hash(unit, seed) >> 32) * count >> 32 for unit in units])


def problem(rows, width, dtype, are_probabilities, has_keys):
    """Predictions, their keys and layout, and the reference's logits and stated probabilities."""
    rng = np.random.default_rng(width)
    values = 3 * rng.standard_normal((rows, width) if width > 1 else rows)
    if are_probabilities:
        values = softmax(values, axis=1) if width > 1 else expit(values)
    stored = torch.from_numpy(values).to(dtype)
    values = stored.double().numpy()
    if width == 1:
        values = np.stack([1 - values if are_probabilities else 0 * values, values], 1)
    with np.errstate(divide="ignore"):
        logits = np.log(values).clip(-12) if are_probabilities else values
    labels = np.where(
        rng.random(rows) < 0.5, values.argmax(1), rng.integers(max(2, width), size=rows)
    )
    keys, layout = RowKeys(torch.from_numpy(labels).int(), first=2**40), Layout((1,), 5, 11, None)
    if has_keys:
        keys = keys._replace(
            chosen=torch.from_numpy(rng.random(rows) < 0.7),
            weights=torch.from_numpy(rng.uniform(0.1, 9, rows)),
            units=torch.from_numpy(rng.integers(-9, 30, rows)),
            models=torch.from_numpy(rng.integers(2, size=rows)).int(),
            slices=torch.from_numpy(rng.integers([[3], [40]], size=(2, rows))).int(),
            fold_count=3,
            fold_seed=4,
        )
        layout = Layout((2, 3, 40), 5, 11, (0.1, 9))
    predictions = Predictions(stored, are_probabilities, positive=width == 1, least_log=-12.0)
    return predictions, keys, layout, logits, values


def by_row(keys, layout):
    """Each row's weight, which is 0 unless it is chosen, group, bucket and slices."""
    rows = len(keys.labels)
    units = range(keys.first, keys.first + rows) if keys.units is None else keys.units.tolist()
    models = np.zeros(rows, int) if keys.models is None else keys.models.numpy()
    weights = np.ones(rows) if keys.weights is None else (keys.weights * keys.chosen).numpy()
    groups = models * keys.fold_count + hashed(units, keys.fold_seed, keys.fold_count)
    slices = [models, *([] if keys.slices is None else keys.slices.numpy())]
    return weights, groups, hashed(units, layout.seed, layout.buckets), slices


def table_of(size, slots, weights, columns, counts=True):
    table = np.zeros((size, 1 + len(columns) + counts))
    terms = np.stack([weights, *(weights * column for column in columns), weights > 0], 1)
    np.add.at(table, slots[weights > 0], terms[weights > 0, : table.shape[1]])
    return table


def tolerance(dtype):
    size = 1e-11 if dtype == torch.float64 else 1e-4
    return {"rtol": size, "atol": size, "equal_nan": False}


SHAPES = pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(600, width, dtype) for width in (1, 4) for dtype in DTYPES]
    + [(40, 100, torch.float32), (20, 300, torch.float64), (9, 2100, torch.bfloat16)],
    ids=str,
)
FORMS = pytest.mark.parametrize(
    ("are_probabilities", "has_keys"), [(False, False), (False, True), (True, True)]
)


@SHAPES
@FORMS
def test_scores_by_slice_bin_and_bucket(kernels, rows, width, dtype, are_probabilities, has_keys):
    predictions, keys, layout, logits, stated = problem(
        rows, width, dtype, are_probabilities, has_keys
    )
    betas = BETAS if has_keys else BETAS[:1]
    empty = functools.partial(ScoreTables.empty, layout, cuts=CUTS, most_nll=7.0)
    found = summed(kernels, "sum_scores", empty, predictions, keys, betas)
    (weights, groups, buckets, slices), labels = by_row(keys, layout), keys.labels.numpy()
    means, bins = iter(found.means), iter(found.bins)
    for which, cuts in enumerate(CUTS):
        chances = softmax(logits * betas[groups, which, None].numpy(), axis=1)
        chances = stated if are_probabilities and not which else chances
        correct, is_label = (
            stated.argmax(1) == labels,
            np.arange(chances.shape[1]) == labels[:, None],
        )
        c, y = (chances[:, 1], labels == 1) if width == 1 else (chances.max(1), correct)
        nll = -np.log(chances[is_label].clip(math.exp(-7)))
        brier = np.square(chances - is_label).sum(1) / (2 if width == 1 else 1)
        worst = []
        for codes, size in zip(slices, layout.slices, strict=True):
            places, count = codes * layout.buckets + buckets, size * layout.buckets
            expected = table_of(count, places, weights, [c, y, correct, nll, brier, c * y])
            assert_allclose(next(means), expected, **tolerance(dtype))
            slots, columns = cuts.searchsorted(c) * count + places, [c, y, weights][: 2 + has_keys]
            expected = table_of((len(cuts) + 1) * count, slots, weights, columns, has_keys)
            assert_allclose(next(bins), expected, **tolerance(dtype))
            worst += [nll[(codes == at) & (weights > 0)].max(initial=-np.inf) for at in range(size)]
        assert_allclose(found.worst_nll[which], worst, **tolerance(dtype))
    assert Faults(*found.faults.tolist()) == Faults()


@SHAPES
@FORMS
def test_derivatives_by_group(kernels, rows, width, dtype, are_probabilities, has_keys):
    predictions, keys, layout, logits, _ = problem(rows, width, dtype, are_probabilities, has_keys)
    keys, layout = keys._replace(slices=None), layout._replace(slices=layout.slices[:1])
    betas = BETAS.flip(1) if has_keys else BETAS[:1]
    empty = functools.partial(DerivativeTables.empty, layout, groups=len(betas), betas=2)
    found = summed(kernels, "sum_derivatives", empty, predictions, keys, betas)
    weights, groups, buckets, (models,) = by_row(keys, layout)
    loose = {"rtol": tolerance(dtype)["rtol"], "atol": 30 * tolerance(dtype)["atol"]}
    for which in 1, 0:
        orders = reference.derivatives(logits, keys.labels.numpy(), betas[groups, which].numpy()).T
        expected = table_of(len(betas), groups, weights, [*orders, weights])
        assert_allclose(found.groups[which], expected, **loose, equal_nan=False)
    size, places = layout.slices[0] * layout.buckets, models * layout.buckets + buckets
    assert_allclose(
        found.slopes[0], table_of(size, places, weights, orders[1:3], has_keys), **loose
    )
    for model in range(layout.slices[0]):
        slopes = orders[1, (models == model) & (weights > 0)]
        ends = [(-slopes).max(initial=-np.inf), slopes.max(initial=-np.inf)]
        assert_allclose(found.steepest[:, model], ends, **loose)


def scored(kernels, values, labels, layout=PLAIN, weights=None, **reading):
    keys = RowKeys(torch.tensor(labels, dtype=torch.int32), first=100, weights=weights)
    empty = functools.partial(ScoreTables.empty, layout, cuts=[np.empty(0)])
    return summed(kernels, "sum_scores", empty, Predictions(values, **reading), keys, ONE)


@pytest.mark.parametrize("width", [3, 100, 2100])
def test_bad_far_and_impossible_rows_are_counted_and_the_first_is_named(kernels, width):
    logits, labels = torch.zeros((300 if width == 3 else 20, width)), [0] * 20
    labels += [0] * (len(logits) - 20)
    logits[[7, -1], -1], logits[9], labels[5], labels[11] = math.nan, math.inf, width, -1
    logits[[3, 12], 0], logits[2, 0] = -999, -9999
    found = scored(kernels, logits, labels)
    assert Faults(*found.faults.tolist()) == Faults(5, 105, 2, 103)
    assert (found.infinite_nll.item(), found.worst_nll.item()) == (1, math.inf)
    weight, confidence, *_, nll, brier, _, rows = found.means[0][0]
    assert (weight, rows, nll) == (len(logits) - 5, len(logits) - 5, math.inf)
    assert np.isfinite([confidence, brier]).all()

    keys = RowKeys(torch.tensor(labels, dtype=torch.int32), numbers=torch.arange(len(labels)) * 2)
    empty = functools.partial(DerivativeTables.empty, PLAIN, groups=1, betas=1)
    found = summed(kernels, "sum_derivatives", empty, Predictions(logits), keys, ONE / 2)
    assert (Faults(*found.faults.tolist()), found.impossible.item()) == (Faults(5, 10, 2, 6), 1)
    assert found.groups[0][0, -1] == len(logits) - 6


@pytest.mark.parametrize("padding", [0, 97, 2100])
@pytest.mark.parametrize(
    ("row", "dtype", "is_valid"),
    [
        ([0.2, 0.3, 0.5009], torch.float32, True),
        ([0.2, 0.3, 0.50312], torch.float32, False),
        ([0.33, 0.33, 0.33], torch.float64, True),  # as printed
        ([0.33, 0.33, 0.3], torch.float64, False),
        ([0.333984375, 0.333984375, 0.3359375], torch.float32, True),  # as bfloat16
        ([-0.00005, 0, 1.00005], torch.float32, True),
        ([-0.01, 0.01, 1], torch.float32, False),
        ([math.nan, 0, 1], torch.float32, False),
    ],
)
def test_which_probabilities_are_valid(kernels, row, dtype, is_valid, padding):
    values = torch.tensor([row + [0] * padding], dtype=dtype)
    faults = scored(kernels, values, [2], are_probabilities=True).faults
    assert faults[:2].tolist() == ([0, NO_ROW] if is_valid else [1, 100])


def test_light_rows_survive_beside_heavy_ones_and_many_do_not_drift(kernels):
    weights = torch.tensor([1e100, 1e-100] + [0.1] * 3000, dtype=torch.float64)
    columns = torch.tensor([[0.0, 0.3] + [0] * 3000, [0, 0] + [-0.7] * 3000], dtype=torch.float64)
    keys = RowKeys(torch.zeros(3002, dtype=torch.int32), weights=weights)
    layout = PLAIN._replace(weights=(1e-100, 1e100))
    empty = functools.partial(ColumnTables.empty, layout, cells=1, columns=2)
    (found,) = summed(kernels, "add_columns", empty, columns, None, None, keys).sums
    assert_allclose(found[0], [1e100, 3e-101, -210, 3002], rtol=1e-13)


def test_what_is_not_finite_stays_in_its_own_sum(kernels):
    inf, cells = math.inf, torch.tensor([0, 0, 1, 2, -1], dtype=torch.int32)
    columns = [[inf, 1, 1, 5, 5], [inf, -inf, -inf, 5, 5], [math.nan, 1, -1e300, 5, 5]]
    empty = functools.partial(ColumnTables.empty, PLAIN, cells=2, columns=3)
    given = torch.tensor(columns, dtype=torch.float64), cells, None, RowKeys(cells)
    (found,) = summed(kernels, "add_columns", empty, *given).sums
    assert_array_equal(found, [[2, inf, math.nan, math.nan], [1, 1, -inf, -1e300]])


def test_an_unknown_nll_is_the_worst(kernels):
    scores = torch.zeros((1, 5, 3), dtype=torch.float64)
    scores[0, 3] = torch.tensor([1, math.nan, 2])
    given = (
        scores,
        torch.zeros(3, dtype=torch.bool),
        RowKeys(torch.zeros(3).int()),
    )
    empty = functools.partial(ScoreTables.empty, PLAIN, cuts=[np.empty(0)])
    assert summed(kernels, "add_scores", empty, *given).worst_nll.isnan().all()


def test_a_slice_out_of_range_is_refused_or_left_out(kernels):
    keys = RowKeys(torch.zeros(3).int(), slices=torch.tensor([[1, 2, -1]]).int())
    empty = functools.partial(ScoreTables.empty, PLAIN._replace(slices=(1, 2)), cuts=[np.empty(0)])
    add = functools.partial(
        summed, kernels, "sum_scores", empty, Predictions(torch.ones(3, 2)), keys, ONE
    )
    if kernels is cpu:
        with pytest.raises(ValueError, match="slices must lie"):
            add()
    else:
        assert add().means[1][:, 0].tolist() == [0, 1]
