"""The columns that `calsweep apply` writes: probabilities, and conformal sets."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from calsweep.calibrate.prediction_sets import THRESHOLDS, Sets
from calsweep.config import record
from calsweep.core.arrays import Codes, Floats, fetch, send
from calsweep.data.batch import Batch
from calsweep.data.plan import DataPlan
from calsweep.engine.serving import sigma
from calsweep.engine.serving.module import Served, as_tensors, serve_each
from calsweep.engine.serving.stored_fit import StoredFit
from calsweep.stats.summary.sums import on_host

Arrays = list[pa.Array]


class NewColumns:
    """Makes the new columns of each batch, with each model's own fit."""

    def __init__(self, plan: DataPlan, fit: StoredFit) -> None:
        self._plan, self._fit, self._sets, kind = plan, fit, _Sets(fit), plan.kind
        self._fits = [as_tensors(one, kind, plan.device) for one in fit.models.values()]
        has_models = bool(plan.models.values)
        self._places = plan.models.positions_in(fit.models) if has_models else np.zeros(1, np.int32)
        self.names = ["probs" if kind.has_classes else "confidence"]
        self.names += ["top_class", "top_confidence"] if kind.is_vector else []
        self.names += ["unanswered"] if kind.when_unanswered else []
        self.names += [*self._sets.names, *filter(None, [kind.answer_name])]
        self.names = sigma.NAMES if kind.data.has_forecasts else self.names

    def of(self, batch: Batch) -> tuple[Arrays, int]:
        """Give the new columns, and the number of invalid rows that were due a prediction."""
        kind, keys, source = batch.kind, batch.keys, self._plan.source
        if kind.is_vector:
            self._fit.check_classes(int(batch.classes.max()), False, source.name)
        models = self._places[keys.model]
        if models.min() < 0:
            row = int(models.argmin())
            whose = self._plan.models.describe(keys.model[row])
            complaint = f"no calibrator was fitted for the rows{whose}. Leave them out, or fit one."
            raise source.bad_row(self._plan.by[0], batch.compact.rows[row], complaint)
        if kind.data.has_forecasts:
            return sigma.new_forecasts(self._fit, batch, models)
        served = serve_each(
            self._fit.applied, self._fits, models, kind, batch.prepared, batch.lengths
        )
        sets = list(self._sets.of(served, batch, models))
        served = fetch(served)
        invalid = ~batch.valid_rows(served.invalid, keys.has_answer) & keys.has_answer
        columns = _as_arrays(served, batch.classes)
        if source.scores:  # a list for each example again
            lists = pa.FixedSizeListArray.from_arrays(columns[0], source.rows_an_example)
            columns = [lists.cast(pa.list_(columns[0].type))]
        if kind.when_unanswered:
            columns.append(pa.array(keys.unanswered))
        return [*columns, *sets], int(np.count_nonzero(invalid))


def _as_arrays(served: Served, classes: Codes) -> Arrays:
    """Convert to Arrow, with nulls for invalid rows. `classes` are those of each row, or of all."""
    flat, chosen, confidence, invalid = (column.numpy() for column in served)
    if flat.ndim == 1:
        return [pa.array(flat, mask=invalid)]
    counts = np.where(invalid, 0, classes)
    is_full = counts.sum() == flat.size
    flat = flat.ravel() if is_full else flat[np.arange(flat.shape[1]) < counts[:, None]]
    offsets = np.append(0, counts.cumsum()).astype(np.int32)
    lists = pa.ListArray.from_arrays(offsets, flat, mask=pa.array(invalid))
    return [lists, pa.array(chosen, mask=invalid), pa.array(confidence, mask=invalid)]


class _Sets:
    """A column for each method and α that the fit has thresholds for."""

    def __init__(self, fit: StoredFit) -> None:
        self._seed = record.settings_in(fit.config)["split"]["seed"]
        models = [parameters.get(THRESHOLDS, {}) for parameters in fit.models.values()]
        self._thresholds: dict[tuple[str, str], Floats] = {}  # [models], or [models, K]
        for method, alphas in models[0].items():
            for alpha in alphas:
                by_model = np.array([model[method][alpha] for model in models], float)
                self._thresholds[method, alpha] = np.nan_to_num(by_model, nan=np.inf)  # from null
        self.names = [f"{method}_set_{alpha}" for method, alpha in self._thresholds]

    def of(self, served: Served, batch: Batch, models: Codes) -> Iterator[pa.Array]:
        """Yield each column: the rows' sets, as class indices in ascending order."""
        every, invalid = served.probabilities, on_host(served.invalid)
        if self._thresholds and every.ndim == 1:
            every = torch.stack([1 - every, every], 1)
        sets = Sets(every, batch.compact.numbers, self._seed)
        for (method, _), thresholds in self._thresholds.items():
            members = on_host(sets.members(method, send(thresholds[models], every.device)))
            members[invalid] = False
            members &= np.arange(every.shape[1]) < batch.classes[:, None]
            offsets = np.append(0, members.sum(axis=1).cumsum()).astype(np.int32)
            yield pa.ListArray.from_arrays(offsets, members.nonzero()[1], mask=pa.array(invalid))
