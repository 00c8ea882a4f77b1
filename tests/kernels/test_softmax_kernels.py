"""score and differentiate against the float64 reference."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import reference
from calsweep.kernels import cpu
from calsweep.kernels.rows import Predictions, RowKeys

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# The emulator builds a program for each type and mapping.
SLOW_DTYPES = [pytest.param(dtype, marks=pytest.mark.slow) for dtype in DTYPES[1::2]]
SHAPES = [
    (1, 2),
    (15, 3),
    (17, 4),
    (130, 10),
    (33, 31),
    (16, 32),
    (35, 33),
    (20, 48),
    (19, 49),
    (18, 160),
    (17, 161),
    (37, 100),
]
SHAPES += [
    (9, 63),
    (9, 125),
    (9, 128),
    (9, 250),
    (9, 257),
    (5, 511),
    (5, 1021),
    (5, 1024),
    (5, 1000),
    (3, 1025),
    (2, 4099),
]
BETAS = torch.tensor([[1.0, 0.37, 4.0], [0.001, 2.5, 1.0]], dtype=torch.float64)


def problem(rows, classes, dtype=torch.float32, scale=3.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    logits = (torch.randn((rows, classes), generator=generator, dtype=torch.float64) * scale).to(
        dtype
    )
    guessed = torch.randint(classes, (rows,), generator=generator)
    labels = torch.where(torch.rand(rows, generator=generator) < 0.5, logits.argmax(1), guessed)
    return logits, labels.int(), torch.randint(2, (rows,), generator=generator).int()


def tolerance(dtype):
    return (
        {"rtol": 1e-12, "atol": 1e-12} if dtype == torch.float64 else {"rtol": 3e-6, "atol": 3e-6}
    )


def score(kernels, logits, labels, betas, groups):
    return kernels.score(Predictions(logits), RowKeys(labels, models=groups), betas)


def differentiate(kernels, logits, labels, betas, groups):
    return kernels.differentiate(Predictions(logits), RowKeys(labels, models=groups), betas)


def check_score(kernels, logits, labels, groups, betas=BETAS):
    found = score(kernels, logits, labels, betas, groups)
    assert not found.invalid.any()
    for index in range(betas.shape[1]):
        expected = reference.scores(
            logits.double().numpy(), labels.numpy(), betas[groups, index].numpy()
        )
        assert_array_equal(found.correct, expected["correct"])
        for name in "confidence", "nll", "brier":
            assert_allclose(
                getattr(found, name)[index],
                expected[name],
                equal_nan=False,
                **tolerance(logits.dtype),
            )


def check_temperature(kernels, logits, labels, groups, betas=BETAS):
    found = differentiate(kernels, logits, labels, betas, groups)
    used = logits[torch.arange(len(labels)), labels].isfinite().numpy()
    assert not found.invalid.any()
    assert_array_equal(found.used, used)
    limits = {name: 10 * limit for name, limit in tolerance(logits.dtype).items()}
    for index, terms in enumerate(found.terms):
        rows = reference.derivatives(
            logits.double().numpy(), labels.numpy(), betas[groups, index].numpy()
        )
        rows[~used] = 0
        assert_allclose(terms[:4].T, rows[:, :4], equal_nan=False, **limits)
        assert_allclose(terms[4], rows[:, 4], *(10 * each for each in limits.values()), False)


@pytest.mark.parametrize("dtype", [*DTYPES[::2], *SLOW_DTYPES], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_awkward_shapes(kernels, shape, dtype):
    arguments = problem(*shape, dtype)
    check_score(kernels, *arguments)
    check_temperature(kernels, *arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_whole_vocabulary(kernels, dtype):
    arguments = problem(2, 256_000, dtype)
    check_score(kernels, *arguments, BETAS[:, :1])
    check_temperature(kernels, *arguments, betas=BETAS[:, :1])


def test_a_long_tail_is_not_lost_beside_a_runner_up(kernels):
    logits = torch.full((1, 256_000), -17.5)
    logits[0, :2] = torch.tensor([0.0, -0.1])
    zero = torch.zeros(1, dtype=torch.int32)
    check_score(kernels, logits, zero, zero, BETAS[:1, :1])


@settings(max_examples=60)
@given(
    rows=st.integers(1, 70),
    classes=st.integers(2, 140),
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([0.0, 1e-3, 1.0, 30.0, 3000.0]),
    masked=st.sampled_from([0.0, 0.5]),
    rounded=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_any_logits(kernels, rows, classes, dtype, scale, masked, rounded, seed):
    logits, labels, groups = problem(rows, classes, dtype, scale, seed)
    logits = logits.round() if rounded else logits
    mask = torch.from_numpy(np.random.default_rng(seed).random(logits.shape) < masked)
    mask[torch.arange(rows), torch.arange(rows) % classes] = False
    logits = logits.masked_fill(mask, -math.inf)
    check_score(kernels, logits, labels, groups)
    check_temperature(kernels, logits, labels, groups)


@pytest.mark.parametrize("classes", [3, 40, 100, 200, 400, 1000, 5000])
def test_the_first_of_tied_classes_wins(kernels, classes):
    logits = torch.zeros((3, classes))
    logits[:, [1, classes - 1]] = 2
    labels = torch.tensor([0, 1, classes - 1], dtype=torch.int32)
    found = score(kernels, logits, labels, BETAS, torch.zeros_like(labels))
    assert found.correct.tolist() == [False, True, False]
    check_score(kernels, logits, labels, labels % 2)


def test_whole_chunks_may_be_masked(kernels):
    logits, labels, groups = problem(3, 4099)
    logits[0, :2100] = logits[1, 900:] = logits[2, 1:-1] = -math.inf
    check_score(kernels, logits, logits.argmax(1).int(), groups)
    check_temperature(kernels, logits, labels, groups)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [2, 7, 49, 100, 161, 4100])
def test_bad_rows_are_flagged_and_harm_no_other(kernels, classes, dtype):
    logits, labels, groups = problem(19, classes, dtype)
    logits[1, 0], logits[5, -1], logits[6, classes // 2], logits[18] = (
        math.nan,
        math.nan,
        math.inf,
        -math.inf,
    )
    good = torch.ones(19, dtype=torch.bool)
    good[[1, 5, 6, 18]] = False
    clean = logits[good], labels[good], BETAS, groups[good]

    scores = score(kernels, logits, labels, BETAS, groups)
    assert_array_equal(scores.invalid, ~good)
    assert_allclose(
        scores.nll[:, good], score(kernels, *clean).nll, equal_nan=False, **tolerance(dtype)
    )
    found = differentiate(kernels, logits, labels, BETAS, groups)
    assert_array_equal(found.invalid, ~good)
    assert_array_equal(found.used, good)
    assert_array_equal(found.terms[..., ~good], 0)
    expected = differentiate(kernels, *clean).terms
    assert_allclose(found.terms[..., good], expected, 1e-4, 2e-4, equal_nan=False)


@pytest.mark.parametrize("classes", [3, 70, 4100])
def test_classes_masked_with_the_lowest_float(kernels, classes):
    logits, labels, groups = problem(20, classes)
    logits[:, 1:-1] = torch.finfo(torch.float32).min
    labels = labels % 2 * (classes - 1)
    check_score(kernels, logits, labels, groups)
    check_temperature(kernels, logits, labels, groups)
    masked = torch.ones_like(labels)
    assert differentiate(kernels, logits, masked, BETAS, groups).terms.isfinite().all()


def test_very_confident_rows_keep_their_digits(kernels):
    logits, zeros = torch.tensor([[20.0, 0.0], [25.0, 0.0]]), torch.zeros(2, dtype=torch.int32)
    found = score(kernels, logits, zeros, BETAS[:1, :1], zeros)
    assert_allclose(1 - found.confidence[0], np.exp([-20, -25]), rtol=1e-4)
    assert_allclose(found.nll[0], np.exp([-20, -25]), rtol=1e-5)


@pytest.mark.parametrize("classes", [2, 100, 4100])
def test_a_saturated_row_still_slopes_down(kernels, classes):
    logits, zero = torch.zeros((1, classes)), torch.zeros(1, dtype=torch.int32)
    logits[0, -1] = 1e4
    found = differentiate(kernels, logits, zero + classes - 1, BETAS[:1], zero)
    assert (found.terms[:, 1] < 0).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [8, 64, 4104])
def test_views_that_are_misaligned_or_strided(kernels, classes, dtype):
    logits, labels, groups = problem(9, classes, dtype)
    shifted = torch.cat([logits[0, :1], logits.flatten()])[1:].view(logits.shape)
    for view in shifted, logits.T.contiguous().T:
        check_score(kernels, view, labels, groups)
        check_temperature(kernels, view, labels, groups)


def test_many_temperatures(kernels):
    betas = torch.linspace(0.1, 3, 70, dtype=torch.float64).reshape(2, 35)
    for classes in 6, 90, 4100:
        arguments = problem(7, classes)
        check_score(kernels, *arguments, betas)
        check_temperature(kernels, *arguments, betas=betas)


def test_no_rows(kernels):
    logits, labels, groups = problem(0, 5)
    assert score(kernels, logits, labels, BETAS, groups).confidence.shape == (3, 0)
    assert differentiate(kernels, logits, labels, BETAS, groups).terms.shape == (3, 5, 0)


@pytest.mark.parametrize("classes", [3, 100, 4100])
def test_arguments_that_would_stray_in_memory_are_refused(kernels, classes):
    logits, labels, groups = problem(4, classes)
    with pytest.raises(TypeError, match="int32"):
        score(kernels, logits, labels.long(), BETAS, groups)
    with pytest.raises(ValueError, match="one entry a row"):
        score(kernels, logits, labels[1:], BETAS, groups)
    strays = torch.tensor([0, 1, 0, 1], dtype=torch.int32)
    for call in score, differentiate:
        found = call(kernels, logits, labels + classes * strays, BETAS, groups)
        assert found.invalid.tolist() == strays.bool().tolist()
        arguments = kernels, logits, labels, BETAS, groups - 2 * strays
        if kernels is cpu:
            with pytest.raises(ValueError, match="models must lie"):
                call(*arguments)
        else:
            assert call(*arguments).invalid.tolist() == strays.bool().tolist()
