"""Each metric, from its statistic to its value (docs/metrics.md) and draws (docs/methods.md)."""

from typing import Any

from calsweep.core.needs import CONFIDENCE, Offer
from calsweep.core.settings import Config
from calsweep.stats.metrics import (
    baselines,
    binned,
    classwise,
    decomposition,
    entropy,
    floor,
    forecast,
    macro,
    means,
    ranking,
    risk,
    separation,
    unbinned,
)
from calsweep.stats.metrics.estimate import Metric
from calsweep.stats.metrics.own import own_metrics

METRICS: dict[str, Metric[Any]] = {
    "accuracy": means.ACCURACY,
    "confidence": means.MEAN_CONFIDENCE,
    "gap": means.GAP,
    "observed_expected": means.OBSERVED_EXPECTED,
    "nll": means.NLL,
    "brier": means.BRIER,
    "ece": binned.ECE,
    "rmsce": binned.RMSCE,
    "mce": binned.MCE,
    "debiased_rmsce": binned.DEBIASED_RMSCE,
    "ece_floor": floor.ECE_FLOOR,
    "calibration_p": floor.CALIBRATION_P,
    "classwise_ece": classwise.CLASSWISE_ECE,
    "sweep_ece": unbinned.SWEEP_ECE,
    "smooth_ece": unbinned.SMOOTH_ECE,
    "ks": unbinned.KS,
    "miscalibration": decomposition.MISCALIBRATION,
    "discrimination": decomposition.DISCRIMINATION,
    "uncertainty": decomposition.UNCERTAINTY,
    "separation": separation.SEPARATION,
    "auroc": ranking.AUROC,
    "aurc": ranking.AURC,
    "augrc": ranking.AUGRC,
    "majority_accuracy": baselines.MAJORITY_ACCURACY,
    "brier_skill": baselines.BRIER_SKILL,
    "cox_slope": risk.COX_SLOPE,
    "cox_intercept": risk.COX_INTERCEPT,
    "calibration_in_the_large": risk.CALIBRATION_IN_THE_LARGE,
    "spiegelhalter_p": risk.SPIEGELHALTER_P,
    "entropy": entropy.ENTROPY,
    "mutual_information": entropy.MUTUAL_INFORMATION,
    "macro_ece": macro.MACRO_ECE,
    **forecast.FORECAST_METRICS,
}


def metrics_with(config: Config) -> dict[str, Metric[Any]]:
    """Give every metric that a config can name: ours, and the user's own."""
    of_forecasts = {"nll": forecast.NLL} if config.data.has_forecasts else {}
    return METRICS | of_forecasts | own_metrics(config.row_metrics)


def needs_of_metric(config: Config, name: str) -> tuple[Offer, ...]:
    """Return what an entry of `metrics` needs of the input. It may be the fitted temperature."""
    metric = metrics_with(config).get(name)
    return metric.needs if metric else (CONFIDENCE,)
