"""sum_rows and resample against the float64 reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import reference
from calsweep.kernels import cpu
from calsweep.kernels.interface import Summands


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


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (700, 1), (3001, 2), (700, 100)])
def test_sum_rows(kernels, rows, size):
    rng = np.random.default_rng(0)
    terms, codes = rng.lognormal(0, 5, (rows, 7)), rng.integers(size, size=rows, dtype=np.int32)
    found = kernels.sum_rows(torch.from_numpy(terms), torch.from_numpy(codes), size)
    assert_allclose(found, (np.arange(size)[:, None] == codes) @ terms, 1e-13, equal_nan=False)


@settings(max_examples=25)
@given(count=st.sampled_from([1, 7, 100]), **sizes | {"cuts": st.just(0)})
def test_sum_by_slot(count, rows, cuts, weighted, seed):
    _, (columns, weights, edges) = problem(rows, cuts, weighted, seed)
    slots = np.random.default_rng(seed).integers(count, size=rows, dtype=np.int32)
    found = cpu.sum_by_slot(columns, weights if weighted else None, slots, count)
    sums, _ = reference.tally(columns, weights, edges, slots, count)
    assert_allclose(found, sums[:, 0], rtol=1e-12, atol=1e-12, equal_nan=False)
    with pytest.raises(ValueError, match="slots must lie"):
        cpu.sum_by_slot(columns, None, slots + count, count)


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
