"""The conformal sets that `calsweep apply` writes."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from calsweep.calibrate.prediction_sets import THRESHOLDS, Sets
from calsweep.config import record
from calsweep.core.arrays import Codes, Floats, send
from calsweep.engine.serving.module import Served
from calsweep.engine.serving.stored_fit import StoredFit
from calsweep.io.read.tensors import Block
from calsweep.stats.summary.sums import on_host


class SetColumns:
    """A column for each method and α that the fit has thresholds for."""

    def __init__(self, fit: StoredFit) -> None:
        self._seed = record.settings_in(fit.config)["split"]["seed"]
        models = [parameters.get(THRESHOLDS, {}) for parameters in fit.models.values()]
        self._thresholds: dict[tuple[str, str], Floats] = {}
        for method, alphas in models[0].items():
            for alpha in alphas:
                by_model = np.array([model[method][alpha] for model in models], float)
                self._thresholds[method, alpha] = np.nan_to_num(by_model, nan=np.inf)  # from null
        self.names = [f"{method}_set_{alpha}" for method, alpha in self._thresholds]

    def of(self, served: Served, block: Block, models: Codes) -> Iterator[pa.Array]:
        """Yield each column: the rows' sets, as class indices in ascending order."""
        every, invalid = served.probabilities, on_host(served.invalid)
        if self._thresholds and every.ndim == 1:
            every = torch.stack([1 - every, every], 1)
        sets = Sets(every, np.arange(len(every)) + block.start, self._seed)
        for (method, _), thresholds in self._thresholds.items():
            members = on_host(sets.members(method, send(thresholds[models], every.device)))
            members[invalid] = False
            if block.lengths is not None:
                members &= np.arange(every.shape[1]) < block.lengths[:, None]
            offsets = np.append(0, members.sum(axis=1).cumsum()).astype(np.int32)
            yield pa.ListArray.from_arrays(offsets, members.nonzero()[1], mask=pa.array(invalid))
