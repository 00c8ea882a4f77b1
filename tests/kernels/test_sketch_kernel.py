"""The sketch kernel, and what is interpolated from it, against the float64 reference."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import reference
from calsweep.kernels import cpu, interpolate
from calsweep.kernels.rows import RowKeys

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INF = math.inf


def problem(rows, classes, dtype=torch.float32, scale=3.0):
    generator = torch.Generator().manual_seed(classes)
    logits = (scale * torch.randn((rows, classes), generator=generator)).to(dtype)
    guessed = torch.randint(classes, (rows,), generator=generator)
    return logits, torch.where(torch.arange(rows) % 2 == 0, logits.argmax(1), guessed).int()


def check(kernels, logits, labels):
    found = kernels.sketch(logits, labels)
    expected = reference.sketch(logits.double().numpy(), labels.numpy())
    assert (found.dtype, found[0].nbytes) == (torch.float32, 112)
    assert_array_equal(found[:, 0], expected[:, 0])
    assert_allclose(found[:, :16], expected[:, :16], rtol=2e-6, atol=2e-6, equal_nan=False)
    assert_allclose(found, expected, rtol=2e-6, atol=1e-5, equal_nan=False)  # errors square too


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("classes", [2, 3, 16, 29, 255, 1021, 1024, 1025, 4099])
def test_awkward_widths(kernels, classes, dtype):
    check(kernels, *problem(5, classes, dtype))


def test_a_whole_vocabulary(kernels):
    check(kernels, *problem(2, 128_003, torch.bfloat16))


@pytest.mark.parametrize("classes", [5, 3000])
def test_ties_and_masks(kernels, classes):
    logits, labels = problem(8, classes)
    logits[0], logits[1, [1, -1]], logits[2, [0, 1, 2]] = 7, 50, 50
    logits[3, : classes - 2], logits[4:6] = -INF, -INF
    logits[4:6, -1], logits[6, 1::2] = 3, torch.finfo(torch.float32).min
    logits[7, labels[7]] = -INF
    labels[[1, 4, 5]] = torch.tensor([classes - 1, classes - 1, 0], dtype=torch.int32)
    check(kernels, logits, labels)


def test_strided_and_misaligned_rows(kernels):
    logits, labels = problem(4, 1100, torch.float16)
    check(kernels, logits[1:, 3:], labels[1:] % 1000)
    check(kernels, logits[1:], labels[1:])


@pytest.mark.parametrize("classes", [4, 2100])
def test_invalid_rows_are_nan(kernels, classes):
    logits, labels = problem(6, classes)
    logits[0, -1], logits[1, 1], logits[2], labels[3], labels[4] = (
        math.nan,
        INF,
        -INF,
        -100,
        classes,
    )
    assert kernels.sketch(logits, labels).isnan().sum(1).tolist() == [28] * 5 + [0]


@pytest.mark.parametrize(("classes", "scale"), [(2, 3), (100, 0.1), (100, 30), (50_000, 3)])
def test_scores_and_derivatives_between_the_nodes(classes, scale):
    logits, labels = problem(24, classes, scale=scale)
    logits[0, 1:], logits[1], logits[2, 0] = -INF, 0, -INF
    labels[:3] = 0
    betas = torch.from_numpy(np.geomspace(1 / 8, 4, 24))[:, None]
    keys = RowKeys(labels, models=torch.arange(24, dtype=torch.int32))
    arguments = cpu.sketch(logits, labels), keys, betas, labels < 0
    scores, expected = (
        interpolate.score(*arguments),
        reference.scores(logits.numpy(), labels.numpy(), betas.numpy()),
    )
    assert not scores.invalid.any()
    assert_array_equal(scores.correct, expected["correct"])
    for name in "confidence", "nll", "brier":
        assert_allclose(getattr(scores, name)[0], expected[name], 1e-5, 3e-4, equal_nan=False)
    found, rows = interpolate.differentiate(*arguments), [0, 1, *range(3, 24)]
    assert found.used.nonzero()[:, 0].tolist() == rows
    expected = reference.derivatives(
        logits[rows].numpy(), labels[rows].numpy(), betas[rows].numpy()
    )
    assert_allclose(found.terms[0, :2, rows].T, expected[:, :2], 1e-3, 2e-3, equal_nan=False)
    assert_allclose(found.terms[0, 2, rows], expected[:, 2], 1e-2, 2e-2, equal_nan=False)


def test_derivatives_of_sketches_are_those_of_their_own_loss():
    """So a fit's long step lands on the minimum of the loss that sketches give."""
    logits, labels = problem(50, 300)
    betas = torch.tensor([[0.64 * (1 + step) for step in (-1e-3, 0, 1e-3)]], dtype=torch.float64)
    terms = interpolate.differentiate(
        cpu.sketch(logits, labels), RowKeys(labels), betas, labels < 0
    )
    plain = terms.terms.sum(2) / betas.T ** torch.arange(5)
    assert_allclose((plain[2] - plain[0])[:-1] / (betas[0, 2] - betas[0, 0]), plain[1, 1:], 1e-3)
