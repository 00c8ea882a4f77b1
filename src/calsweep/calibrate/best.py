"""The calibrator `best`, which chooses among the others by their NLL on held-out fit rows.

Each fit makes its own choice, by cross-validation within its own rows. So no evaluated row has a
say in what scores it, whether it is of a test split or of a fold.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from calsweep.calibrate.calibrators import CALIBRATORS, Calibrators, fit_each, warn_of_fits
from calsweep.calibrate.curves import CHOICE, HELD_OUT, Fit, Fits
from calsweep.calibrate.matrix import MATRICES
from calsweep.calibrate.score import Scorer
from calsweep.calibrate.temperature import TooFewUnitsError
from calsweep.core.arrays import Floats, fetch
from calsweep.core.errors import InputError
from calsweep.core.lazy import cpu
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE
from calsweep.core.seeds import Purpose, seed_for
from calsweep.data.batch import Batch
from calsweep.data.keys import BatchKeys, Role
from calsweep.data.passes import Passes
from calsweep.stats.plan import Plan
from calsweep.stats.summary.rows import BEST, Calibrator
from calsweep.stats.summary.sums import on_host

_FOLDS, _BUCKETS = 5, 64
_FEWEST_ROWS = 20
_CLEARLY = 2  # standard errors, by which another must beat the simplest
_MOST_NLL = 100  # so that a row to which all give no chance favours none
_MOST_CLASSES = 200  # of a matrix that was not asked for, as each fit takes minutes beyond


def fit_calibrators(plan: Plan, passes: Passes, monitor: Monitor) -> Calibrators:
    """Fit all of the plan's calibrators on the rows of `passes`."""
    fits = fit_each(plan, passes, monitor)
    if BEST not in plan.calibrators:
        return fits
    _require_rows(plan, fits)
    names, in_use = _candidates(plan, passes.classes), fits.temperature.in_use
    losses, choices = {}, {}
    for column in np.flatnonzero(in_use.any(axis=0)).tolist():
        sums = _held_out_sums(plan, passes, names, column)
        for model in np.flatnonzero(in_use[:, column]).tolist():
            choice, losses[model, column] = _choose(sums[model])
            choices[model, column] = names[choice]

    by_name = dict(fits.by_name)
    if others := sorted(set(choices.values()) - {"none", *by_name}):
        by_name |= fit_each(_only(plan, others), passes, Monitor()).by_name
    best: Fits = {}
    for place, name in choices.items():
        as_it_is = Fit({"temperature": 1.0}, int(fits.temperature.valid[place]))
        fit = as_it_is if name == "none" else _never_certain(by_name[name][place])
        record = {CHOICE: name, HELD_OUT: dict(zip(names, losses[place].tolist(), strict=True))}
        best[place] = fit._replace(parameters=record | fit.parameters)
    warn_of_fits(BEST.name, best, plan, monitor)
    for model in np.flatnonzero(in_use[:, 0]).tolist():
        whose = plan.models.describe(model)
        monitor.notes.append(f"On all fit rows{whose}, best chooses {choices[model, 0]}.")
    return Calibrators(fits.temperature, fits.by_name | {BEST.name: best})


def _require_rows(plan: Plan, fits: Calibrators) -> None:
    assert plan.fitted
    rows = fits.temperature.valid[:, 0]
    for model in np.flatnonzero(fits.temperature.fitted & (rows < _FEWEST_ROWS)).tolist():
        raise InputError(
            f"{plan.fitted.reader.source.name}: the calibrator best needs {_FEWEST_ROWS} fit rows"
            f"{plan.models.describe(model)} to choose by, and has {rows[model]}. Add rows, or use "
            "temperature."
        )


def _candidates(plan: Plan, classes: int) -> list[str]:
    """List the other calibrators, or without two of them all that apply. The simplest is first."""
    offers = set.intersection(*(kind.offers for kind in plan.kinds))
    usable = [
        name for name, needs in CALIBRATORS.items() if offers.issuperset(needs or [CONFIDENCE])
    ]
    usable = [name for name in usable if name not in ("fixed", BEST.name)]
    names = [name for name in usable if name in plan.calibrator_names]
    if len(names) < 2:
        names += (
            n for n in usable if n not in names and (classes <= _MOST_CLASSES or n not in MATRICES)
        )
    return sorted(names, key=lambda name: (name != "temperature", usable.index(name)))


def _only(plan: Plan, names: list[str]) -> Plan:
    """Plan to fit these calibrators, with no interval for the temperature."""
    bootstrap = plan.bootstrap.without_draws()
    return dataclasses.replace(plan, calibrators=list(map(Calibrator, names)), bootstrap=bootstrap)


def _never_certain(fit: Fit) -> Fit:
    """Keep a curve's rates off 0 and 1, at which one new row would make the NLL infinite."""
    if "to" not in fit.parameters:
        return fit
    least = 1 / (fit.rows + 2)
    rates = np.clip(fit.parameters["to"], least, 1 - least).tolist()
    return fit._replace(parameters=fit.parameters | {"to": rates})


def _held_out_sums(plan: Plan, passes: Passes, names: list[str], column: int) -> Floats:
    """Cross-fit within the rows of one fit of each model: all, or all but the fold `column` − 1.

    It sums the weight, and then each candidate's NLL: [models, 1 + candidates, buckets of units].
    """
    seed, outer = seed_for(Purpose.CHOICE, plan.split.seed), passes.census.random_folds

    def refold(keys: BatchKeys) -> BatchKeys:
        role = keys.role
        if column:
            folds = outer.assign(keys.models, keys.units) if outer else keys.fold
            role = np.where(folds == column - 1, Role.IGNORED, role).astype(np.int8)
        fold = cpu.hash_into(keys.units, seed, _FOLDS).astype(np.int8)
        return dataclasses.replace(keys, role=role, fold=fold, nll_among_others=None)

    folds = list(map(str, range(_FOLDS)))
    inner = dataclasses.replace(_only(plan, names), fold_names=folds, insists_on_fit=True)
    within = passes.with_keys(inner, refold)
    try:
        fits = fit_each(inner, within, Monitor())
    except TooFewUnitsError:
        raise InputError(
            f"{plan.source.name}: the calibrator best cross-validates within the fit rows, whose "
            "units are too few for that. Add units, or use temperature."
        ) from None
    for some in fits.by_name.values():
        some.update({place: _never_certain(fit) for place, fit in some.items()})
    scorer, models = Scorer(inner, fits), plan.models.size

    def of_batch(batch: Batch) -> Floats:
        scored, keys = fetch(scorer.score(batch)), batch.keys
        valid = batch.valid_rows(scored.invalid)
        slots = (keys.model * _BUCKETS + cpu.hash_into(keys.unit, seed + 1, _BUCKETS))[valid]
        losses = (on_host(scored.scores[one].nll).clip(max=_MOST_NLL) for one in inner.calibrators)
        terms = [keys.weights, *(keys.weights * loss for loss in losses)]
        return np.array([np.bincount(slots, one[valid], models * _BUCKETS) for one in terms], float)

    sums = within.fold([plan.fit_role], of_batch, "choose a calibrator", again=True)
    return sums.reshape(-1, models, _BUCKETS).swapaxes(0, 1)


def _choose(sums: Floats) -> tuple[int, Floats]:
    """Choose the candidate with the least NLL, of the first and those that clearly beat it.

    It gives each one's mean NLL too.
    """
    weights, totals = sums[0], sums[1:]
    losses = totals.sum(axis=1) / weights.sum()
    gains = losses[0] - losses
    residuals = totals[0] - totals - gains[:, None] * weights
    errors = np.linalg.norm(residuals, axis=1) / weights.sum()
    return int(np.where(gains > _CLEARLY * errors, gains, 0).argmax()), losses
