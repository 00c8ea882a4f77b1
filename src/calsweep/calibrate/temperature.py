"""Temperature scaling (Guo and others 2017) from sums, for all models and folds in shared passes.

Each model has a fit on all its fit rows, in column 0, and when cross-fitting one more for each
fold, which leaves that fold out. On a large source a sample gives a β so near to all of a model's
that one pass settles them: see start.py.
"""

import functools
from dataclasses import dataclass

import numpy as np

from calsweep.calibrate.derivatives import DerivativeSums, Differentiator, RowSlopes, used_rows
from calsweep.calibrate.newton import FIRST_BETAS, WIDE_BETAS, Search
from calsweep.calibrate.start import betas_of_a_sample
from calsweep.core.arrays import Floats, Mask
from calsweep.core.errors import InputError, counted
from calsweep.core.monitor import Monitor
from calsweep.data.keys import Role
from calsweep.data.keys.census import Counts
from calsweep.data.passes import Passes
from calsweep.kernels.rows import ORDERS
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Sizes
from calsweep.stats.summary.rows import NONE
from calsweep.stats.summary.sums import Sums
from calsweep.stats.unit_sizes import count_units

_MOST_PASSES = 80  # bisection alone would need 30


class TooFewUnitsError(InputError):
    """The rows cannot be cross-fitted, as one fold has them all."""


@dataclass
class Slopes:
    """The rows' first two derivatives near the minimum, by model, for column 0's interval."""

    sizes: Sizes
    sums: Sums
    steepest: Floats  # [2, models]: minus the least slope, and the greatest
    rows: list[RowSlopes]  # for the exact bootstrap alone
    long_step: Floats  # [models]: the share of β from there to the minimum, if that is not tiny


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

    @property
    def fitted(self) -> Mask:
        """For each model, whether it has a temperature. One with too few units has none."""
        return self.in_use[:, 0]

    def betas_by_group(self) -> Floats:
        """Give the β that scores each group of rows [groups]: never of a fit that saw it."""
        return (self.betas[:, 1:] if self.betas.shape[1] > 1 else self.betas).ravel()


def _slopes(plan: Plan, passes: Passes, last: DerivativeSums, search: Search) -> Slopes:
    assert last.slopes
    assert last.steepest
    by_group = last.used, last.weight, last.squares
    rows, weight, squares = (each.reshape(plan.models.size, -1).sum(axis=1) for each in by_group)
    sizes = Sizes(rows, weight, squares, None)
    has_unused = rows.sum() < passes.census.rows[plan.fit_role]
    counts = functools.partial(used_rows, plan) if has_unused else None
    count_units(plan, passes, (plan.fit_role,), [sizes], counts)
    return Slopes(sizes, last.slopes, last.steepest.values, last.rows, search.long_steps[:, 0])


def _first_betas(plan: Plan, passes: Passes) -> Floats:
    """Choose the first whole pass's betas [models, M]: one from a sample, or else several."""
    lowest, highest = plan.temperatures
    wide, few = (b[(lowest <= 1 / b) & (1 / b <= highest)] for b in (WIDE_BETAS, FIRST_BETAS))
    near = betas_of_a_sample(plan, passes, wide)
    several = few if passes.is_cached else wide
    return np.tile(several, (plan.models.size, 1)) if near is None else near


def folds_learned_from(plan: Plan) -> Counts:
    """Mark the folds that each of a model's fits learns from: [1 + folds, folds or 1]."""
    folds = len(plan.fold_names)
    return np.vstack([np.ones(folds or 1), 1 - np.eye(folds or 1)[:folds]]).astype(np.int64)


def fit_temperatures(plan: Plan, passes: Passes, monitor: Monitor) -> TemperatureFits:
    models, learns = plan.models.size, folds_learned_from(plan)
    fit_rows = int(passes.census.rows[plan.fit_role])
    if not fit_rows:
        fittable(np.zeros((models, 1), np.int64), plan, monitor)
    is_reported = "temperature" in plan.calibrator_names
    has_interval = bool(plan.bootstrap.resamples) and is_reported

    def one_pass(betas: Floats, number: int, is_near: bool) -> tuple[Floats, DerivativeSums]:
        """Make a pass at betas [models, M]. Give its sums [models, folds, M, ORDERS] first."""
        is_only_fit = not plan.studies and all(c.is_scaling or c == NONE for c in plan.calibrators)
        again = Role.EVALUATED if is_near and number == 1 and is_only_fit else True
        differentiator = Differentiator(plan, passes, betas, has_interval and is_near)
        total = differentiator.over_all(f"fit, pass {number}", again)
        return total.orders.reshape(models, -1, betas.shape[1], ORDERS), total

    tried = _first_betas(plan, passes)
    is_near = tried.shape[1] == 1
    by_fold, first = one_pass(tried, 1, is_near)
    assert first.impossible is not None
    valid_rows = first.used + first.impossible
    if valid_rows.any():
        passes.check_classes()
    valid, used = (rows.reshape(models, -1) @ learns.T for rows in (valid_rows, first.used))
    fitted = fittable(valid, plan, monitor)
    by_beta = np.einsum("jf,mfkd->mjkd", learns, by_fold)
    lowest, highest = plan.temperatures
    search = Search(by_beta, tried[:, None], (1 / highest, 1 / lowest))
    last, sums = first, by_beta[:, :, 0]
    for number in range(2, _MOST_PASSES + 1):
        if is_near and search.converged.all():  # the interval needs a pass near the minimum
            break
        is_near = True
        by_fold, last = one_pass(search.probes, number, is_near)
        sums = np.einsum("jf,mfjd->mjd", learns, by_fold)
        search.step(sums)

    in_use = valid < valid[:, :1]
    in_use[:, 0] = True
    if is_reported:
        fitted &= _within_the_range(search, in_use & fitted[:, None], plan, monitor)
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
        slopes=_slopes(plan, passes, last, search) if has_interval else None,
        dropped=fit_rows - int(valid_rows.sum()),
    )
    if first.far:
        monitor.warn(first.far.warning(passes.source))
    if is_reported:
        has_confidence = ~plan.evaluated.reader.gives_no_confidence[:, None]
        _warn(search, in_use & has_confidence, bool(first.far), plan, monitor)
    return fits


def fittable(rows: Counts, plan: Plan, monitor: Monitor) -> Mask:
    """Mark the models whose every fit has rows. Only the default calibrator may be left out."""
    assert plan.fitted
    fitted: Mask = rows.min(axis=1) > 0
    is_evaluated = plan.evaluated.census.by_model[Role.EVALUATED] > 0
    for model in np.flatnonzero(is_evaluated & ~fitted).tolist():
        name, whose = plan.fitted.reader.source.name, plan.models.describe(model)
        if not plan.fold_names:
            reason = f"no valid rows{whose} are there to fit calibrators on"
            raise InputError(f"{name}: {reason}. Add some, or set calibrators=none.")
        reason = f"the valid rows{whose} are in one unit or fold at most, too few to cross-fit on"
        if plan.insists_on_fit:
            way_out = "Add rows, or set split.fit_path or calibrators=none"
            raise TooFewUnitsError(f"{name}: {reason}. {way_out}.")
        monitor.warn(f"The calibrators are left out: {reason}.")
    return fitted


def _within_the_range(search: Search, in_use: Mask, plan: Plan, monitor: Monitor) -> Mask:
    """Mark the models whose fits all lie strictly inside the range that the input is limited to."""
    limit = next(filter(None, (kind.beyond_temperatures for kind in plan.kinds)), None)
    beyond = search.at_bound & in_use & (limit is not None)
    for model in np.flatnonzero(beyond.any(axis=1)).tolist():
        side = "below" if search.betas[model, beyond[model].argmax()] > 1 else "above"
        reason = f"the temperature{plan.models.describe(model)} is {side} {limit}"
        if plan.insists_on_fit:
            raise InputError(f"{plan.source.name}: {reason}")
        monitor.warn(f"Temperature scaling is left out: {reason}")
    return np.asarray(~beyond.any(axis=1))


def _warn(search: Search, in_use: Mask, has_far: bool, plan: Plan, monitor: Monitor) -> None:
    lowest, highest = plan.temperatures
    cause = (
        "it can only move a confidence towards a half, which is not enough here. The calibrator "
        "platt can also shift it"
    )
    if has_far:
        cause = "a few labels are scored far below the rest"
    elif plan.kind.is_vector:
        cause = (
            "on the fit rows, labels are scored no higher than other classes on average. Check "
            "that they follow the classes' order, and if so try calibrators=[none,platt]"
        )
    at_lowest = search.at_bound & (search.betas > 1)
    findings = {
        f"is at its lower bound, {lowest:g}: next to no fit row is wrong": at_lowest,
        f"is at its upper bound, {highest:g}: {cause}": search.at_bound & (search.betas < 1),
        "is left at 1, as no value changes the NLL of the fit rows": search.flat,
        f"did not converge in {_MOST_PASSES} passes": ~search.converged,
    }
    for finding, anywhere in findings.items():
        holds = anywhere & in_use
        for model in np.flatnonzero(holds.any(axis=1)).tolist():
            which = "" if holds[model, 0] else f", in {counted(holds[model].sum(), 'fold')},"
            monitor.warn(f"The temperature{plan.models.describe(model)}{which} {finding}.")
