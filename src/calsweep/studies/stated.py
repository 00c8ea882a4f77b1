"""The uncalibrated confidence of rows that were not scored: one more pass over a source."""

import torch
from torch import Tensor

from calsweep.monitor import Monitor
from calsweep.read.keys import Keys
from calsweep.read.predictions import Batch, Predictions


def read_stated(
    predictions: Predictions, keys: Keys, monitor: Monitor, task: str
) -> tuple[Keys, Tensor, Tensor]:
    """The rows that are valid, and on the host their confidence and whether they are right."""
    confidence = torch.empty(len(keys), dtype=torch.float64)
    correct = torch.empty(len(keys), dtype=torch.bool)

    def visit(batch: Batch) -> tuple[None, Tensor]:
        scores = predictions.form.stored_scores(batch.prepared, batch.labels)
        is_stated = predictions.layout.role == "confidence"
        confidence[batch.at] = scores.confidence[0].cpu()
        correct[batch.at] = (batch.labels == 1 if is_stated else scores.correct).cpu()
        return None, scores.invalid

    _, dropped = predictions.scan(keys, visit, monitor, task)
    kept = torch.from_numpy(~dropped)
    return keys.where(~dropped), confidence[kept], correct[kept]
