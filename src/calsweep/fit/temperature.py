"""Temperature scaling, for all models and folds in shared passes.

Each model has a fit on all its fit rows, in column 0, and when cross-fitting one more for each
fold, which leaves that fold out.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from calsweep import devices, kernels, limits
from calsweep.config.schema import Config
from calsweep.errors import InputError, counted
from calsweep.fit.newton import FIRST_BETAS, WIDE_BETAS, Floats, Search
from calsweep.monitor import Monitor
from calsweep.read.coded import Codes, count_codes
from calsweep.read.dataset import Dataset, Part
from calsweep.read.keys import Keys
from calsweep.read.predictions import Batch
from calsweep.read.screen import Mask

_MOST_PASSES = 80  # bisection alone would need 30


@dataclass(frozen=True)
class TemperatureFits:
    betas: Floats  # [models, 1 + folds], like the next four
    rows: npt.NDArray[np.int64]
    converged: Mask
    at_bound: Mask
    in_use: Mask  # not so where the fold that it leaves out is empty
    determined: Mask  # [models], whether column 0 is a proper minimum
    # For the interval of column 0: the fit rows, and derivatives near the minimum.
    keys: Keys
    used: Mask
    derivatives: list[Tensor]  # the first and the second, until the interval has been read
    skew: Floats  # [models], the third derivative over the second
    dropped: int

    @property
    def fitted(self) -> Mask:
        """For each model, whether it has a temperature. One with too few units has none."""
        return self.in_use[:, 0]

    def betas_by_group(self) -> Floats:
        """What each group of evaluated rows is scored with: never a fit that saw it."""
        return (self.betas[:, 1:] if self.betas.shape[1] > 1 else self.betas).ravel()


def fold_groups(keys: Keys, dataset: Dataset, at: slice = slice(None)) -> Codes:
    """Rows of one model and fold form a group."""
    models = keys.model[at]
    return models if keys.fold is None else models * len(dataset.fold_names) + keys.fold[at]


def learns_from(keys: Keys, dataset: Dataset) -> Mask:
    """[1 + folds, n]: the rows that each of a model's fits may see."""
    left_out = np.arange(-1, len(dataset.fold_names))[:, None]
    return np.ones((1, len(keys)), np.bool_) if keys.fold is None else keys.fold != left_out


class _Passes:
    def __init__(self, dataset: Dataset, part: Part, monitor: Monitor) -> None:
        self._part, self._monitor, self.count = part, monitor, 0
        keys, self._device = part.keys, part.predictions.device
        self._models, self._folds = dataset.models.size, max(1, len(dataset.fold_names))
        self._host_groups = fold_groups(keys, dataset)
        self._groups = torch.from_numpy(self._host_groups).to(self._device)
        self._weights = (
            None if keys.weight is None else torch.from_numpy(keys.weight).to(self._device)
        )
        self.slope, self.curvature = devices.empty((2, len(keys)), torch.float32, self._device)
        self._used = torch.empty(len(keys), dtype=torch.bool, device=self._device)
        self.dropped: Mask = np.zeros(0, np.bool_)
        # For each fit, the folds that it learns from.
        self.folds_of_fit = np.vstack(
            [np.ones(self._folds), 1 - np.eye(self._folds)[: len(dataset.fold_names)]]
        )

    def run(self, betas: Floats) -> Floats:
        """The sums [models, folds, M, 4] at betas [models, M]."""
        predictions, self.count = self._part.predictions, self.count + 1
        table = torch.from_numpy(betas.repeat(self._folds, axis=0)).to(self._device)
        back_end = kernels.for_device(self._device)

        def visit(batch: Batch) -> tuple[tuple[Tensor, Tensor], Tensor]:
            at, weights = batch.at, None if self._weights is None else self._weights[batch.at]
            logits = predictions.form.logits(batch.prepared)
            found = back_end.temperature(logits, batch.labels, table, self._groups[at], weights)
            self.slope[at], self.curvature[at], self._used[at] = (
                found.slope,
                found.curvature,
                found.used,
            )
            groups = found.sums.flatten(1).any(dim=1).nonzero()[:, 0]  # of many, a batch meets few
            return (groups, found.sums[groups]), found.invalid

        task = f"fit, pass {self.count}"
        parts, self.dropped = predictions.scan(
            self._part.keys, visit, self._monitor, task, again=True
        )
        sums = np.zeros((*table.shape, 4))
        for groups, part in parts:
            sums[groups.cpu().numpy()] += part.cpu().numpy()
        return sums.reshape(self._models, self._folds, -1, 4)

    @property
    def used(self) -> Mask:
        return self._used.cpu().numpy()

    def rows_by_fit(self, chosen: Mask) -> npt.NDArray[np.int64]:
        groups = self._host_groups if chosen.all() else self._host_groups[chosen]
        by_group = count_codes(groups, self._models * self._folds)
        return by_group.reshape(self._models, self._folds) @ self.folds_of_fit.T.astype(np.int64)


def fit_temperatures(
    dataset: Dataset, part: Part, config: Config, monitor: Monitor
) -> TemperatureFits:
    passes = _Passes(dataset, part, monitor)
    tried = FIRST_BETAS if part.predictions.stream.can_keep(part.keys.row) else WIDE_BETAS
    first = passes.run(np.tile(tried, (dataset.models.size, 1)))
    if not passes.dropped.all():
        part.predictions.check_classes()
    valid_rows = passes.rows_by_fit(~passes.dropped)
    fitted = _fittable(valid_rows, dataset, config, monitor)
    in_use = fitted[:, None] & (valid_rows < valid_rows[:, :1])
    in_use[:, 0] = fitted
    search = Search(np.einsum("jf,mfkd->mjkd", passes.folds_of_fit, first), tried)
    while True:
        sums = np.einsum("jf,mfjd->mjd", passes.folds_of_fit, passes.run(search.probes))
        search.step(sums)
        if search.converged.all() or passes.count >= _MOST_PASSES:
            break

    determined = fitted & (search.converged & ~search.at_bound & ~search.flat)[:, 0]
    fits = TemperatureFits(
        betas=search.betas,
        rows=passes.rows_by_fit(passes.used),
        converged=search.converged,
        at_bound=search.at_bound,
        in_use=in_use,
        determined=determined,
        keys=part.keys,
        used=passes.used,
        derivatives=[passes.slope, passes.curvature],
        skew=np.divide(sums[:, 0, 3], sums[:, 0, 2], out=np.zeros(len(sums)), where=determined),
        dropped=int(passes.dropped.sum()),
    )
    _warn(fits, search, dataset, config, monitor)
    return fits


def _fittable(
    rows: npt.NDArray[np.int64], dataset: Dataset, config: Config, monitor: Monitor
) -> Mask:
    """The models whose every fit has rows. Only the default calibrator may be left out."""
    fitted: Mask = rows.min(axis=1) > 0
    evaluated = count_codes(dataset.to_evaluate.keys.model, len(rows)) > 0
    for model in np.flatnonzero(evaluated & ~fitted).tolist():
        assert dataset.to_fit is not None
        name, whose = dataset.to_fit.predictions.source.name, dataset.models.describe(model)
        if dataset.method != "folds":
            raise InputError(
                f"{name}: no valid rows{whose} are there to fit calibrators on. Add some, or "
                "set calibrators=none."
            )
        reason = f"the valid rows{whose} are in one unit or fold at most, too few to cross-fit on"
        if "calibrators" in config.given or "temperature" in config.metrics:
            raise InputError(
                f"{name}: {reason}. Add rows, or set split.fit_path or calibrators=none."
            )
        monitor.warn(f"Temperature scaling is left out: {reason}.")
    return fitted


def _warn(
    fits: TemperatureFits, search: Search, dataset: Dataset, config: Config, monitor: Monitor
) -> None:
    can_clip = dataset.to_evaluate.predictions.layout.role != "logits"
    names = {"temperature": "The temperature", "vector": "Vector scaling"}
    impossible = int((~fits.used).sum()) - fits.dropped
    for name in [names[name] for name in config.calibrators if name in names and impossible]:
        monitor.warn(
            f"{name} is fitted without {counted(impossible, 'row')} whose label has "
            "probability 0." + (" data.clip includes them." if can_clip else "")
        )
    if "temperature" not in config.calibrators:
        return
    findings = {
        f"is at its lower bound, {limits.LOWEST_TEMPERATURE:g}: next to no fit row is wrong": (
            search.at_bound & (search.betas > 1)
        ),
        f"is at its upper bound, {limits.HIGHEST_TEMPERATURE:g}: the predictions do no better "
        "than chance on the fit rows": search.at_bound & (search.betas < 1),
        "is left at 1, as no value changes the NLL of the fit rows": search.flat,
        f"did not converge in {_MOST_PASSES} passes": ~search.converged,
    }
    for finding, anywhere in findings.items():
        holds = anywhere & fits.in_use
        for model in np.flatnonzero(holds.any(axis=1)).tolist():
            which = "" if holds[model, 0] else f", in {counted(holds[model].sum(), 'fold')},"
            monitor.warn(f"The temperature{dataset.models.describe(model)}{which} {finding}.")
