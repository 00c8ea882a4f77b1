"""tally and resample against the float64 reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import reference
from calsweep.kernels import cpu
from calsweep.kernels.interface import Summands

NO_CUTS = torch.empty(0, dtype=torch.float64)


def problem(rows, cuts, weighted, seed):
    rng = np.random.default_rng(seed)
    # Crowded near 1, and often exactly on a cut, at 0 or at 1.
    edges = np.sort(1 - rng.random(cuts) ** 4)
    position = np.where(rng.random(rows) < 0.5, rng.choice([0, 1, *edges], rows), rng.random(rows))
    columns = [position, rng.random(rows) < 0.5, rng.standard_normal(rows).astype(np.float32)]
    weights = rng.lognormal(size=rows) if weighted else np.ones(rows)
    tensors = list(map(torch.from_numpy, columns))
    summands = Summands(
        tensors, torch.from_numpy(weights) if weighted else None, torch.from_numpy(edges)
    )
    return summands, (columns, weights, edges)


sizes = {
    "rows": st.integers(1, 700),
    "cuts": st.sampled_from([0, 1, 14, 300]),
    "weighted": st.booleans(),
    "seed": st.integers(0, 2**62),
}


@settings(max_examples=25)
@given(count=st.sampled_from([1, 7, 100]), **sizes)
def test_tally(kernels, count, rows, cuts, weighted, seed):
    summands, plain = problem(rows, cuts, weighted, seed)
    buckets = np.random.default_rng(seed).integers(count, size=rows, dtype=np.int32)
    found = kernels.tally(summands, torch.from_numpy(buckets), count)
    sums, counts = reference.tally(*plain, buckets, count)
    assert_allclose(found.sums, sums, rtol=1e-12, atol=1e-12, equal_nan=False)
    assert_array_equal(found.counts, counts)


def test_tally_of_many_rows_does_not_drift(kernels):
    rows = 300_001
    summands = Summands([torch.full((rows,), 0.9)], None, NO_CUTS)
    found = kernels.tally(summands, torch.zeros(rows, dtype=torch.int32), 1)
    assert_allclose(found.sums.flatten(), [rows, rows * float(np.float32(0.9))], rtol=1e-13)


def test_a_tally_of_no_columns_counts():
    tallied = cpu.tally(Summands([], None, NO_CUTS), torch.tensor([1, 1, 0]).int(), 2)
    assert tallied.sums.tolist() == [[[1, 2]]]


def test_an_infinite_value_stays_in_its_own_sum(kernels):
    columns = [torch.tensor([0.2, 0.8]), torch.tensor([1.0, torch.inf])]
    summands = Summands(columns, None, torch.tensor([0.5], dtype=torch.float64))
    found = kernels.tally(summands, torch.zeros(2, dtype=torch.int32), 1)
    assert_allclose(found.sums[..., 0], [[1, 1], [0.2, 0.8], [1, np.inf]], rtol=1e-7)


@pytest.mark.parametrize("bucket", [-1, 2])
def test_a_bucket_out_of_range_is_refused_or_stays_in_bounds(kernels, bucket):
    arguments = Summands([torch.ones(2)], None, NO_CUTS), torch.tensor([0, bucket]).int(), 2
    if kernels is cpu:
        with pytest.raises(ValueError, match="buckets must lie"):
            kernels.tally(*arguments)
    else:
        assert kernels.tally(*arguments).counts.tolist() == [1]


@pytest.mark.parametrize(("buckets", "resamples"), [(1, 2), (5, 17), (300, 100), (40, 20_001)])
def test_resample(kernels, buckets, resamples):
    rng = np.random.default_rng(0)
    sums, keys = rng.random((3, 2, buckets)), rng.integers(-(2**63), 2**63, buckets)
    found = kernels.resample(torch.from_numpy(sums), torch.from_numpy(keys), 7, resamples)
    assert_allclose(found, sums @ reference.draws(keys, 7, resamples), rtol=5e-7, equal_nan=False)


@settings(max_examples=20)
@given(resamples=st.sampled_from([2, 16, 45]), **sizes)
def test_resample_rows(kernels, resamples, rows, cuts, weighted, seed):
    summands, plain = problem(rows, cuts, weighted, seed)
    keys = np.random.default_rng(seed).integers(-3, rows, rows)
    found = kernels.resample_rows(summands, torch.from_numpy(keys), seed, resamples)
    by_row, _ = reference.tally(*plain, np.arange(rows), rows)
    draws = reference.draws(keys, seed, resamples)
    assert found.shape == (4, cuts + 1, resamples)
    assert (np.abs(found.numpy() - by_row @ draws) <= 5e-7 * np.abs(by_row) @ draws).all()


def test_draws_are_independent_exponentials(kernels):
    count, resamples = 200, 2000
    eye, keys = torch.eye(count, dtype=torch.float64), torch.arange(count)
    draws, other_seed = (kernels.resample(eye, keys, seed, resamples).numpy() for seed in (0, 1))
    assert draws.min() > 0
    assert stats.kstest(draws.ravel(), "expon").pvalue > 0.001
    for first, second in (
        (draws[1:], draws[:-1]),
        (draws[:, 1:], draws[:, :-1]),
        (draws, other_seed),
    ):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / np.sqrt(first.size)
    assert draws.sum(axis=0).var() == pytest.approx(count, rel=0.12)
