"""A small classifier and its data, which the examples share."""

import torch
from torch.utils.data import TensorDataset

FEATURES, CLASSES = 20, 40


def datasets() -> tuple[TensorDataset, TensorDataset]:
    """To train on, and to validate on."""
    torch.manual_seed(0)
    inputs = torch.randn(3000, FEATURES)
    truth = torch.distributions.Categorical(logits=inputs @ torch.randn(FEATURES, CLASSES))
    labels = truth.sample()
    return TensorDataset(inputs[:1000], labels[:1000]), TensorDataset(inputs[1000:], labels[1000:])


def network() -> torch.nn.Module:
    return torch.nn.Linear(FEATURES, CLASSES)


def trained(
    training: TensorDataset, model: torch.nn.Module | None = None, rate: float = 0.1
) -> torch.nn.Module:
    model, (inputs, labels) = model or network(), training.tensors
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for _ in range(200):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
    return model.eval()
