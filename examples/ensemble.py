"""Calibration under shift, of one network, MC dropout and a deep ensemble.

python examples/ensemble.py

It prints the table, and draws shift.png.
"""

import torch

import calsweep
from toy import CLASSES, FEATURES, datasets, trained

MEMBERS, NOISES = 5, (0, 0.5, 1, 1.5, 2)


def network() -> torch.nn.Module:
    layers = torch.nn.Linear(FEATURES, 64), torch.nn.ReLU(), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, CLASSES))


def with_dropout(inputs: torch.Tensor) -> torch.Tensor:
    logits = networks[0].train()(inputs)
    networks[0].eval()
    return logits


training, validation = datasets()
networks = [trained(training, network(), rate=0.01) for _ in range(MEMBERS)]
methods = {"single": networks[:1], "dropout": [with_dropout] * MEMBERS, "ensemble": networks}

inputs, labels = validation.tensors
is_fit = torch.arange(len(labels)) < 500
for noise in NOISES:
    # Only the test rows are shifted, so every calibrator is fitted on clean ones.
    shifted = inputs + noise * torch.randn_like(inputs) * ~is_fit[:, None]
    split = ["val" if one else "test" for one in is_fit]
    for name, members in methods.items():
        logits = torch.stack([member(shifted) for member in members], 1)  # [rows, members, classes]
        with calsweep.Writer(f"shift/{name}/{noise}.parquet", members=True) as writer:
            writer.write(logits, labels, data={"split": split})

results = calsweep.run("shift/{method}/{noise}.parquet", "shift_results")
print(calsweep.table(results, rows=["method", "calibrator"], columns="noise", digits=2))
calsweep.plot(results, "sweep", against="noise").figure.savefig("shift.png", bbox_inches="tight")
