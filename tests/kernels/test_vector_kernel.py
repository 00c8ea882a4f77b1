import numpy as np
import pytest
import torch
from torch.testing import assert_close


@pytest.mark.parametrize(("width", "classes", "groups"), [(2, 2, 1), (16, 16, 3), (19, 40, 2)])
def test_the_loss_and_its_derivatives_are_autograds(kernels, width, classes, groups):
    """With a masked class, and with three rows that must count for nothing."""
    rng, rows, fits = np.random.default_rng(width), 30, 2
    logits, shares = (torch.from_numpy(rng.random((rows, size))) for size in (width, fits))
    pairs = torch.from_numpy(rng.normal(size=(groups, fits, 2, classes))).requires_grad_()
    labels, group = (torch.from_numpy(rng.integers(size, size=rows)) for size in (width, groups))
    logits, shares[5, 0] = (9 * logits).float(), 0
    logits[0, 0], logits[1, 1], logits[2, labels[2]] = np.nan, np.inf, -np.inf
    logits[3, labels[3] - 1] = -np.inf

    def loss_at(pairs):
        scales, biases = pairs[group[3:], :, :, :width].unbind(2)
        z = logits[3:, None].double()
        logs = (z.nan_to_num(0, 0, 0) * scales + biases - 1e4 * z.isinf()).log_softmax(2)
        return -(logs[torch.arange(rows - 3), :, labels[3:]] * shares[3:]).sum()

    arguments = logits, labels.int(), pairs.detach(), group.int(), shares
    loss, gradient = kernels.vector(*arguments, False)
    assert_close(loss, loss_at(pairs))
    assert_close(gradient, torch.autograd.grad(loss_at(pairs), pairs)[0])
    hessian = torch.autograd.functional.hessian(loss_at, pairs.detach())
    blocks = torch.einsum("gfikgfjk->gfijk", hessian).flatten(2, 3)[:, :, [0, 1, 3]]
    curvature = kernels.vector(*arguments, True).sums
    assert_close(curvature[:, :, :3], blocks)
    assert_close(curvature[:, :, 3].sum(), shares[3:].sum())
