"""A kind of input: a normal forecast of a number, as its mean and its standard deviation."""

import math

import numpy as np
import torch

from calsweep.core.needs import TRUE_CLASS, Offer
from calsweep.data.kinds import KINDS, Runs
from calsweep.io.read.columns import floats


class Normal(Runs):
    name = role = "normal"
    is_vector, is_fused = True, False

    @property
    def offers(self):
        return super().offers - {TRUE_CLASS} | {Offer("a forecast's distribution")}

    @property
    def label_columns(self):
        return {"data.label": self.data.label}

    def are_class_numbers(self, bounds):
        return False

    def read_outcomes(self, columns, rows):
        observed = floats(columns[self.data.label])
        rows.reject(~np.isfinite(observed), self.data.label, lambda _: "it is no number.")
        return np.zeros(len(observed), np.int32), observed

    def score(self, predictions, keys, betas):
        mean, spread = predictions.values.T
        constant = torch.where(mean.isfinite() & (spread > 0), 0.5, math.nan)
        return super().score(self.predictions(constant), keys, betas)

    def row_columns(self, predictions, keys, betas):
        mean, spread = predictions.values.double().T
        return {"pit": torch.special.ndtr((keys.observed - mean) / spread)}

    def explain(self, row):
        return "the standard deviation must be above 0."


KINDS.append(Normal)
