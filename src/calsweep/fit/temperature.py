"""Temperature scaling, for all models and folds in shared passes. It needs only sums.

Each model has a fit on all its fit rows, in column 0, and when cross-fitting one more for each
fold, which leaves that fold out.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from calsweep.batches import Batch, Passes
from calsweep.config.schema import Config
from calsweep.errors import InputError, counted
from calsweep.fit.newton import FIRST_BETAS, WIDE_BETAS, Floats, Search
from calsweep.fractional import mixed_derivatives
from calsweep.kernels.interface import Derivatives
from calsweep.keys import Keys, Role, take
from calsweep.keys.counts import Largest
from calsweep.kinds.logits import Logits
from calsweep.kinds.logprobs import TopLogprobs
from calsweep.kinds.reduced import KEEP_THE_LOGITS
from calsweep.monitor import Monitor
from calsweep.plan import Plan
from calsweep.read.columns import Mask, count_codes
from calsweep.summary import Sizes
from calsweep.summary.far import FarLabels
from calsweep.summary.sums import BatchSums, Summed, Sums, on_host
from calsweep.transfer import fetch, send

Counts = npt.NDArray[np.int64]

_MOST_PASSES = 80  # bisection alone would need 30


@dataclass
class Slopes:
    """For the interval of column 0: the rows' first two derivatives near the minimum, by model."""

    sizes: Sizes
    sums: Sums
    lowest: Largest  # minus the least slope
    highest: Largest
    rows: list[tuple[Keys, Floats, Floats]]  # for the exact bootstrap alone


@dataclass
class _Pass:
    """By model and fold."""

    derivatives: Sums
    valid: Counts
    used: Counts  # the valid rows whose label is not impossible
    weight: Floats  # of those
    slopes: Slopes | None
    far: FarLabels | None


@dataclass(frozen=True)
class TemperatureFits:
    betas: Floats  # [models, 1 + folds], like the next six
    valid: Counts
    rows: Counts  # those of them whose label is not impossible
    weight: Floats
    converged: Mask
    at_bound: Mask
    in_use: Mask  # not so where the fold that it leaves out is empty
    determined: Mask  # [models], whether column 0 is a proper minimum
    skew: Floats  # [models], the third derivative over the second
    slopes: Slopes | None
    dropped: int
    impossible: int  # rows whose label has probability 0

    @property
    def fitted(self) -> Mask:
        """For each model, whether it has a temperature. One with too few units has none."""
        return self.in_use[:, 0]

    def betas_by_group(self) -> Floats:
        """What each group of evaluated rows is scored with: never a fit that saw it."""
        return (self.betas[:, 1:] if self.betas.shape[1] > 1 else self.betas).ravel()


def _differentiate(plan: Plan, passes: Passes, betas: Floats, number: int) -> tuple[Floats, _Pass]:
    """One pass at betas [models, M]. Its sums [models, folds, M, 4] come first."""
    models, folds = plan.models.size, max(1, len(plan.fold_names))
    table = send(betas.repeat(folds, axis=0), plan.device)
    size = models * folds
    has_interval = (
        number > 1 and plan.bootstrap.resamples and "temperature" in plan.config.calibrators
    )

    def summarise(batch: Batch) -> _Pass:
        keys, groups = batch.keys, plan.fit_groups(batch.keys)
        weights = None if keys.weight is None else send(keys.weight, plan.device)
        arguments = table, send(groups, plan.device), weights
        if keys.share is None:
            derivatives = fetch(batch.kind.derivatives(batch.prepared, batch.labels, *arguments))
        else:
            derivatives = fetch(mixed_derivatives(batch, *arguments))
        valid, used = batch.valid_rows(derivatives.invalid), on_host(derivatives.used)
        rows, used_keys = count_codes(take(groups, used), size), take(keys, used)
        met = np.flatnonzero(rows)  # of many groups, a batch meets few
        weight = rows if weights is None else count_codes(groups[used], size, used_keys.weight)
        far = None
        if number == 1:  # all models start at one β, and a far label's slope is β × its distance
            far = FarLabels.among(keys.row, on_host(derivatives.slope) / float(betas[0, 0]))
        return _Pass(
            Sums(size, 1, met, on_host(derivatives.sums.flatten(1))[met].T),
            rows.copy() if used.all() else count_codes(groups[valid], size),
            rows,
            weight.astype(float),
            _slopes(plan, used_keys, derivatives, used) if has_interval else None,
            far,
        )

    total = passes.fold([plan.fit_role], summarise, f"fit, pass {number}", again=True)
    return total.derivatives.totals().reshape(models, folds, -1, 4), total


def _slopes(plan: Plan, keys: Keys, derivatives: Derivatives, used: Mask) -> Slopes:
    models, bootstrap = plan.models.size, plan.bootstrap
    slope, curvature = take((on_host(derivatives.slope), on_host(derivatives.curvature)), used)
    places = keys.model * bootstrap.buckets + bootstrap.buckets_of(keys.unit)
    return Slopes(
        Sizes.of(keys, keys.model, models, bootstrap.clustered),
        BatchSums(Summed(()), keys, [slope, curvature]).by(places, models, bootstrap.buckets),
        Largest.by_code(keys.model, models, -slope),
        Largest.by_code(keys.model, models, slope),
        [(keys, slope, curvature)] * bootstrap.is_exact,
    )


def fit_temperatures(plan: Plan, passes: Passes, monitor: Monitor) -> TemperatureFits:
    assert plan.fitted
    models, folds = plan.models.size, len(plan.fold_names)
    # For each fit, the folds that it learns from.
    learns = np.vstack([np.ones(folds or 1), 1 - np.eye(folds or 1)[:folds]]).astype(np.int64)
    if not (fit_rows := int(plan.fitted.census.rows[plan.fit_role])):
        _fittable(np.zeros((models, 1), np.int64), plan, monitor)

    (lowest, highest), tried = plan.temperatures, FIRST_BETAS if passes.is_cached else WIDE_BETAS
    tried = tried[(lowest <= 1 / tried) & (1 / tried <= highest)]
    sums, first = _differentiate(plan, passes, np.tile(tried, (models, 1)), 1)
    if first.valid.any():
        passes.check_classes()
    valid, used = (rows.reshape(models, -1) @ learns.T for rows in (first.valid, first.used))
    fitted = _fittable(valid, plan, monitor)
    search = Search(np.einsum("jf,mfkd->mjkd", learns, sums), tried, (1 / highest, 1 / lowest))
    for number in range(2, _MOST_PASSES + 1):
        by_fold, last = _differentiate(plan, passes, search.probes, number)
        search.step(sums := np.einsum("jf,mfjd->mjd", learns, by_fold))
        if search.converged.all():
            break

    in_use = valid < valid[:, :1]
    in_use[:, 0] = True
    if plan.has_sketches and "temperature" in plan.config.calibrators:
        fitted &= _within_the_sketches(search, in_use & fitted[:, None], plan, monitor)
    in_use &= fitted[:, None]
    determined = fitted & (search.converged & ~search.at_bound & ~search.flat)[:, 0]
    fits = TemperatureFits(
        betas=search.betas,
        valid=valid,
        rows=used,
        weight=first.weight.reshape(models, -1) @ learns.T,
        converged=search.converged,
        at_bound=search.at_bound,
        in_use=in_use,
        determined=determined,
        skew=np.divide(sums[:, 0, 3], sums[:, 0, 2], out=np.zeros(models), where=determined),
        slopes=last.slopes,
        dropped=fit_rows - int(first.valid.sum()),
        impossible=int(first.valid.sum() - first.used.sum()),
    )
    if first.far:
        monitor.warn(first.far.warning(passes.source))
    _warn(fits, search, bool(first.far), plan, monitor)
    return fits


def _fittable(rows: Counts, plan: Plan, monitor: Monitor) -> Mask:
    """The models whose every fit has rows. Only the default calibrator may be left out."""
    assert plan.fitted
    fitted: Mask = rows.min(axis=1) > 0
    is_evaluated, config = plan.evaluated.census.by_model[Role.EVALUATED] > 0, plan.config
    for model in np.flatnonzero(is_evaluated & ~fitted).tolist():
        name, whose = plan.fitted.reader.source.name, plan.models.describe(model)
        if plan.method != "folds":
            raise InputError(
                f"{name}: no valid rows{whose} are there to fit calibrators on. Add some, or "
                "set calibrators=none."
            )
        reason = f"the valid rows{whose} are in one unit or fold at most, too few to cross-fit on"
        if _is_asked_for(config):
            raise InputError(
                f"{name}: {reason}. Add rows, or set split.fit_path or calibrators=none."
            )
        monitor.warn(f"Temperature scaling is left out: {reason}.")
    return fitted


def _within_the_sketches(search: Search, in_use: Mask, plan: Plan, monitor: Monitor) -> Mask:
    """The models whose fits all lie strictly inside the range that sketches hold."""
    beyond, (lowest, highest), config = search.at_bound & in_use, plan.temperatures, plan.config
    for model in np.flatnonzero(beyond.any(axis=1)).tolist():
        is_low = search.betas[model, beyond[model].argmax()] > 1
        reason = (
            f"the temperature{plan.models.describe(model)} is {'below' if is_low else 'above'} "
            f"the range that sketches hold, {lowest:g} to {highest:g}. {KEEP_THE_LOGITS}"
        )
        if _is_asked_for(config):
            raise InputError(f"{plan.source.name}: {reason}")
        monitor.warn(f"Temperature scaling is left out: {reason}")
    return np.asarray(~beyond.any(axis=1))


def _is_asked_for(config: Config) -> bool:
    """Whether the fit is a choice, and not only the default."""
    is_gated = config.gate.calibrator == "temperature"
    return "calibrators" in config.given or "temperature" in config.metrics or is_gated


def _warn(
    fits: TemperatureFits, search: Search, has_far: bool, plan: Plan, monitor: Monitor
) -> None:
    names = {"temperature": "The temperature", "vector": "Vector scaling"}
    way_out = " data.clip includes them." * (not isinstance(plan.kind, Logits))
    for name in [name for name in plan.config.calibrators if name in names and fits.impossible]:
        monitor.warn(
            f"{names[name]} is fitted without {counted(fits.impossible, 'row')} whose label has "
            f"probability 0.{way_out}"
        )
    if "temperature" not in plan.config.calibrators:
        return
    if isinstance(plan.kind, TopLogprobs):
        monitor.warn(
            "The temperature scales the log-odds of the top token. It is not the softmax's, so do "
            "not sample with it."
        )
    lowest, highest = plan.temperatures
    cause = (
        "it can only move a confidence towards a half, which is not enough here. Try "
        "calibrators=[none,platt], which can also shift it"
    )
    if has_far:
        cause = "a few labels are scored far below the rest"
    elif plan.kind.is_vector:
        cause = (
            "on the fit rows, labels are scored no higher than other classes on average. Check "
            "that they follow the classes' order, and if so try calibrators=[none,platt]"
        )
    findings = {
        f"is at its lower bound, {lowest:g}: next to no fit row is wrong": (
            search.at_bound & (search.betas > 1)
        ),
        f"is at its upper bound, {highest:g}: {cause}": search.at_bound & (search.betas < 1),
        "is left at 1, as no value changes the NLL of the fit rows": search.flat,
        f"did not converge in {_MOST_PASSES} passes": ~search.converged,
    }
    for finding, anywhere in findings.items():
        holds = anywhere & fits.in_use
        for model in np.flatnonzero(holds.any(axis=1)).tolist():
            which = "" if holds[model, 0] else f", in {counted(holds[model].sum(), 'fold')},"
            monitor.warn(f"The temperature{plan.models.describe(model)}{which} {finding}.")
