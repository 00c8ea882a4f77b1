"""The settings of a job on forecasts: their defaults, and what does not go with them."""

from collections.abc import Mapping, Sequence

import numpy as np

from calsweep.config.keys import with_values
from calsweep.core.errors import InputError, require
from calsweep.core.settings import Config
from calsweep.data.kinds.forecasts import DECIMALS, pairs_in
from calsweep.stats.metrics.forecast import FORECAST_METRICS

_OF_ALL = "quantile_error", "coverage_error", "interval_coverage", "interval_width"
# By role: the default metrics. The first is the proper score that ranks models.
_METRICS = {
    "mean": ("crps", "nll", "mae", "rmse", "sigma_scale", *_OF_ALL),
    "quantiles": ("wis", "mae", *_OF_ALL),
    "samples": ("crps", "fair_crps", "mae", "rmse", *_OF_ALL),
}


def score_of(data: Mapping[str, object]) -> str | None:
    """Name the proper score that goes with the settings under `data`, or None for a classifier."""
    return next((_METRICS[role][0] for role in _METRICS if data.get(role)), None)


def fits_the_input(config: Config, name: str) -> bool:
    """Whether a metric or a calibrator is for this kind of forecast, or else for a classifier."""
    for role in _METRICS:
        if getattr(config.data, role):
            return name in (*_METRICS[role], *_calibrators_of(role))
    return name not in (*FORECAST_METRICS, "sigma")


def defaults_of(role: str) -> dict[str, object]:
    """Give the defaults that a forecast has in place of a classifier's. Other roles have none."""
    if role not in _METRICS:
        return {}
    return {
        "metrics": list(_METRICS[role]),
        "calibrators": _calibrators_of(role),
        "data.ignore_label": None,
    }


def _calibrators_of(role: str) -> list[str]:
    return ["none", "sigma"] if role == "mean" else ["none"]


def for_forecasts(config: Config) -> Config:
    """Check the keys of forecasts, and if they are set, put their defaults for a classifier's."""
    data, typed = config.data, config.origins.typed
    require(bool(data.mean) == bool(data.std), "data.mean and data.std", "be set together")
    has_levels = data.levels is not None
    require(bool(data.quantiles) == has_levels, "data.quantiles and data.levels", "be set together")
    role = next((role for role in _METRICS if getattr(data, role)), None)
    if role is None:
        require(data.intervals is None, "data.intervals", "go with a forecast, such as data.mean")
        return config
    _refuse_a_classifiers(config, role)
    changes: dict[str, object] = {}
    if has_levels and not isinstance(data.levels, str):
        changes["data.levels"] = levels = (
            data.levels if isinstance(data.levels, list) else [data.levels]
        )
        _require_levels(levels, "data.levels")
    if data.intervals is not None:
        _require_levels(data.intervals, "data.intervals")
    if "metrics" not in typed:
        changes["metrics"] = list(_METRICS[role])
    if "calibrators" not in typed and config.fits_any():
        changes["calibrators"] = _calibrators_of(role)
    if "data.ignore_label" not in config.origins.changed:  # −100 may well have been observed
        changes["data.ignore_label"] = None
    if (epsilon := config.gate.epsilon) is not None:
        rules = [{"metric": name, "max": epsilon} for name in _errors_of(config)]
        changes |= {"gate.epsilon": None, "gate.rules": [*rules, *config.gate.rules]}
    return with_values(config, changes)


def _errors_of(config: Config) -> list[str]:
    """List the calibration errors. Quantiles with no central interval have only the first."""
    levels = config.data.levels
    is_one_sided = levels is not None and not isinstance(levels, str)
    is_one_sided = is_one_sided and not pairs_in(np.round(levels, DECIMALS).ravel().tolist())
    return ["quantile_error"] if is_one_sided else ["quantile_error", "coverage_error"]


def _require_levels(levels: Sequence[object], key: str) -> None:
    are_shares = all(type(level) is float and 0 < level < 1 for level in levels)
    is_sound = bool(levels) and are_shares and len(set(levels)) == len(levels)
    require(is_sound, key, f"list distinct numbers between 0 and 1, but is {levels!r}")


def _refuse_a_classifiers(config: Config, role: str) -> None:
    data = config.data
    chosen = {f"The study {name}": True for name in config.studies}
    chosen |= {
        f"data.{key}": getattr(data, key) for key in ("members", "multilabel", "judge", "clip")
    }
    for what in filter(chosen.get, chosen):
        raise InputError(f"{what} is for classifiers, and data.{role} is a forecast. Leave it out.")
