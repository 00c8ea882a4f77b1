"""A Hydra app in which Optuna chooses the label smoothing with the least ECE.

pip install hydra-optuna-sweeper
python examples/tuning/app.py -m
"""

import hydra
import torch
from omegaconf import DictConfig

import calsweep

FEATURES, CLASSES = 20, 5


def examples(count: int, truth: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    features = torch.randn(count, FEATURES)
    return features, torch.distributions.Categorical(logits=features @ truth).sample()


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    torch.manual_seed(cfg.seed)
    truth = torch.randn(FEATURES, CLASSES) / 3
    (train, train_labels), (test, test_labels) = examples(100, truth), examples(5000, truth)

    # So few examples make the model overconfident.
    weights = torch.zeros(FEATURES, CLASSES, requires_grad=True)
    loss = torch.nn.CrossEntropyLoss(label_smoothing=cfg.smoothing)
    for _ in range(200):
        (gradient,) = torch.autograd.grad(loss(train @ weights, train_labels), weights)
        weights.data -= gradient

    ece = calsweep.evaluate(test @ weights, test_labels, config=cfg.calsweep).to_dict()["ece"]
    print(f"smoothing {cfg.smoothing:.3f}: ECE {ece:.3f}")
    return ece


if __name__ == "__main__":
    main()
