"""The calibrator sigma on new forecasts: for `calsweep apply`, and as a torch module."""

import math

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from calsweep.core.arrays import Codes, fetch
from calsweep.data.batch import Batch
from calsweep.engine.serving.module import FittedModule
from calsweep.engine.serving.stored_fit import StoredFit
from calsweep.kernels.rows import working_dtype

NAMES = ["mean", "std"]


def new_forecasts(fit: StoredFit, batch: Batch, models: Codes) -> tuple[list[pa.Array], int]:
    """Give the columns `NAMES`, and the number of invalid rows that were due a forecast."""
    prepared, has_answer = fetch(batch.prepared), batch.keys.has_answer
    is_invalid = ~batch.valid_rows(prepared[:, 0].isnan(), has_answer)
    scales = np.array([parameters["scale"] for parameters in fit.models.values()])
    mean, std = prepared.T.numpy()
    columns = [pa.array(values, mask=is_invalid) for values in (mean, std * scales[models])]
    return columns, int(np.count_nonzero(is_invalid & has_answer))


class SigmaModule(FittedModule):
    """Standard deviations in, calibrated ones out. The means need no change."""

    fitted_scale: Tensor

    def __init__(self, fit: StoredFit) -> None:
        super().__init__()
        (parameters,) = fit.models.values()
        scale = torch.tensor(parameters["scale"], dtype=torch.float64, device="cpu")
        self.register_buffer("fitted_scale", scale)

    def forward(self, std: Tensor) -> Tensor:
        """Return them in float32 unless they are float64. One that is invalid gives NaN."""
        scaled = std.double() * self.fitted_scale.to(std.device)
        scaled = scaled.masked_fill(~((scaled > 0) & (scaled < math.inf)), math.nan)
        return scaled.to(working_dtype(std.dtype))
