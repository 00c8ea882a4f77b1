"""Measure a model in a validation loop, and serve it with the temperature that was fitted."""

import torch
from torch.utils.data import DataLoader

import calsweep
import toy

training, validation = toy.datasets()
model = toy.trained(training)

meter = calsweep.Accumulator()
with torch.no_grad():
    for inputs, labels in DataLoader(validation, 256):
        meter.update(model(inputs), labels)
results = meter.compute()
print(results)

served = torch.nn.Sequential(model, calsweep.calibrator(results, "temperature"))
torch.export.save(torch.export.export(served, (inputs,)), "served.pt2")
