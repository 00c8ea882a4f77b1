"""How often the intervals on forecasts hold the truth, and how often their gate passes.

python -m simulations.forecast_coverage [--trials 600]

Outcomes are normal, t with 3 degrees of freedom, or Poisson counts. The truth is a metric's value
on 2 million rows, or 0 for the calibration errors of a perfect forecast.
"""

import functools
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import optimize, special, stats

import calsweep
from calsweep.report.forecast_findings import ForecastOpening
from calsweep.report.view import View
from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, LEAST_COVERAGE, MOST_ERRORS, luck_of, over, share, simulate

LEVELS, DRAWS, MANY = [0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95], 10, 2_000_000
ERRORS, SHARES = ["quantile_error", "coverage_error"], ["interval_coverage", "quantile_coverage"]
EPSILON, BEYOND, GATED_ROWS, LEAST_POWER = 0.05, 0.051, 500, 0.8
SETTINGS = {
    "normal": ["data.mean=mu", "data.std=sd"],
    "quantiles": ["data.quantiles=q", f"data.levels={LEVELS}"],
    "samples": ["data.samples=x"],
}
METRICS = {
    "normal": ["crps", "nll", "mae", "rmse", "sigma_scale"],
    "quantiles": ["wis", "mae"],
    "samples": ["crps", "fair_crps", "mae", "rmse"],
}


class Case(NamedTuple):
    kind: str
    outcomes: str = "normal"
    scale: float = 1
    bias: float = 0

    @property
    def settings(self) -> list[str]:
        names = [*METRICS[self.kind], *ERRORS, *SHARES, "interval_width"]
        return [*SETTINGS[self.kind], f"metrics={names}"]


CASES = {
    "mean and σ, perfect": Case("normal"),
    "mean and σ, narrow and biased": Case("normal", scale=0.8, bias=0.2),
    "quantiles, perfect": Case("quantiles"),
    "quantiles, wide": Case("quantiles", scale=1.3),
    "10 samples, perfect": Case("samples"),
    "10 samples, narrow": Case("samples", scale=0.7),
    "10 samples of counts, perfect": Case("samples", "counts"),
    "quantiles of counts, perfect": Case("quantiles", "counts"),
    "quantiles of counts, high": Case("quantiles", "counts", bias=0.3),
    "mean and σ, heavy tails": Case("normal", "t"),
}
FAULTS = "too narrow", "too wide", "off centre"
WORDED = {name: CASES[name] for name in CASES if name.endswith("perfect")}
WORDED |= dict(
    zip(
        FAULTS,
        [Case("normal", scale=0.75), Case("normal", scale=1.33), Case("normal", bias=0.3)],
        strict=True,
    )
)


def forecasts(case: Case, rows_a_unit: int, rows: int, rng: np.random.Generator) -> pl.DataFrame:
    unit = np.arange(rows) // rows_a_unit
    spread, luck = rng.lognormal(0, 0.5, rows), luck_of(rng, unit)
    if case.outcomes == "counts":
        label = stats.poisson.ppf(luck, 3 * spread)
        forecast = stats.poisson(3 * (1 + case.bias) * spread[:, None])
    else:
        z = stats.t.ppf(luck, 3) / 3**0.5 if case.outcomes == "t" else special.ndtri(luck)
        label = spread * z
        forecast = stats.norm(case.bias * spread[:, None], case.scale * spread[:, None])
    columns = {"label": label, "id": unit, "weight": rng.lognormal(size=rows)}
    if case.kind == "normal":
        return pl.DataFrame(columns | {"mu": case.bias * spread, "sd": case.scale * spread})
    if case.kind == "quantiles":
        return pl.DataFrame(columns | {"q": forecast.ppf(LEVELS)})
    return pl.DataFrame(columns | {"x": forecast.rvs((rows, DRAWS), rng)})


@functools.cache
def truths(case: Case) -> pl.DataFrame:
    frame = forecasts(case, 1, MANY, np.random.default_rng(1))
    settings = [*case.settings, "calibrators=none", "bootstrap.resamples=0", "data.id=null"]
    found = calsweep.evaluate(data=frame, overrides=settings).metrics
    is_perfect = case.outcomes != "t" and (case.scale, case.bias) == (1, 0)
    is_zero = pl.col("metric").is_in(ERRORS) & is_perfect
    truth = pl.when(is_zero).then(0).otherwise("value")
    if case.outcomes == "t":  # whose squares have a mean that no sample shows
        exact = {"sigma_scale": 1.0, "rmse": np.exp(0.25), "nll": np.log(2 * np.pi) / 2 + 0.5}
        truth = pl.col("metric").replace_strict(exact, default=truth, return_dtype=pl.Float64)
    return found.select("metric", "param", truth=truth).drop_nulls("truth")


def coverage(case: str, design: str, rows: int, trials: int) -> dict[str, object]:
    own, (rows_a_unit, settings) = CASES[case], DESIGNS[design]
    draw = partial(forecasts, own, rows_a_unit, rows)
    found = simulate(draw, [*own.settings, *settings], trials, "metrics")
    found = found.filter(pl.col("metric") != "spread_coverage").drop_nulls("ci_low")
    # A share is a curve's point at each of many levels, so they are taken together.
    holds = pl.col("truth").is_between("ci_low", "ci_high").mean()
    joined = found.join(truths(own), ["metric", "param"], nulls_equal=True)
    shares = dict(joined.group_by("metric").agg(holds).rows())
    scores = [shares[name] for name in shares if name not in (*ERRORS, *SHARES)]
    squares = [shares[name] for name in shares if name in ("rmse", "nll", "sigma_scale")]
    linear = [shares[name] for name in shares if name in ("mae", "crps", "fair_crps", "wis")]
    return {
        **{name: shares[name] for name in ERRORS},
        "shares": min(shares[name] for name in SHARES),
        "mae, crps, wis": min(linear),
        "rmse, nll, sigma_scale": min(squares, default=None),
        "any score or width": min(scores),
    }


def just_beyond(fault: str) -> Case:
    """Find the normal forecast whose larger error is `BEYOND`."""
    levels = np.arange(1, 20) / 20

    def case_at(size: float) -> Case:
        faults = {"narrow": {"scale": 1 - size}, "wide": {"scale": 1 + size}}
        return Case("normal", **faults.get(fault, {"bias": size}))  # type: ignore[arg-type]

    def excess(size: float) -> float:
        case = case_at(size)
        gaps = special.ndtr(case.bias + case.scale * special.ndtri(levels)) - levels
        return float(max(np.abs(gaps).mean(), np.abs(gaps[:9] - gaps[:9:-1]).mean()) - BEYOND)

    return case_at(optimize.brentq(excess, 0, 0.9))


def passes(model: str, rows: int, trials: int) -> dict[str, float]:
    case = CASES[model] if model in CASES else just_beyond(model)
    settings = [*case.settings, f"gate.epsilon={EPSILON}"]
    return {"passes": share("pass", partial(forecasts, case, 1, rows), settings, trials)}


def worded(model: str, rows: int, trials: int) -> dict[str, float]:
    """Give the shares of reports whose headline names any fault, and each of the three."""
    case, rng, headlines = WORDED[model], np.random.default_rng(0), []
    for trial in range(trials):
        settings = [*case.settings, "calibrators=none", f"bootstrap.seed={trial}", "data.id=null"]
        results = calsweep.evaluate(data=forecasts(case, 1, rows, rng), overrides=settings)
        headlines.append(ForecastOpening(View(results)).headline())
    phrases = {"any fault": "The forecasts are"} | {one: one for one in FAULTS}
    return {name: pl.Series(headlines).str.contains(phrases[name]).mean() for name in phrases}


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=600).trials, Aims()
    table = over(coverage, trials, case=CASES, design=("plain", "both"), rows=(60, 200, 5000))
    figures = table.columns[3:]
    print(markdown(table.group_by("case", maintain_order=True).agg(pl.min(*figures)), 3))
    light = table.filter(~pl.col("case").str.contains("heavy"))
    for name in figures:
        aims.at_least(f"the least coverage of {name}", light[name].min(), LEAST_COVERAGE)
    perfect = [name for name in CASES if name.endswith("perfect")]
    good = over(passes, 3 * trials, model=perfect, rows=(GATED_ROWS, 600))
    bad = over(passes, trials, model=("narrow", "wide", "biased"), rows=(GATED_ROWS, 5000))
    print(markdown(pl.concat([good, bad]), 3))
    aims.at_least(
        "a calibrated model passes", good.filter(rows=GATED_ROWS)["passes"].min(), LEAST_POWER
    )
    aims.at_most("one just beyond passes", bad["passes"].max(), MOST_ERRORS)
    said = over(worded, trials, model=WORDED, rows=(30, GATED_ROWS))
    print(markdown(said, 3))
    false = said.filter(pl.col("model").is_in(perfect))["any fault"]
    aims.at_most("a calibrated model is said to have a fault", false.max(), MOST_ERRORS)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
