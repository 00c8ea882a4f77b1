"""Coverage for risk scores, conformal sets, several labels and shares; and Spiegelhalter's test.

    python -m simulations.risk_coverage [--trials 500]

A risk score's log-odds are normal, and its outcomes follow a logistic line in them. Conformal
trials are slices that share one threshold, and their truth is what it gives on a million more rows.
"""

import sys
import warnings
from typing import Any

import numpy as np
import polars as pl
from scipy import optimize, stats
from scipy.special import expit

import calsweep
from common.files import logits_and_labels
from common.report import Aims, markdown, read_sizes
from common.trials import (
    DESIGNS,
    LEAST_COVERAGE,
    MOST_ERRORS,
    answers,
    covered,
    luck_of,
    over,
    simulate,
)

# The mean of the log-odds, and the true intercept and slope.
RISKS = {"calibrated": (-1, 0, 1), "overfitted": (-1, -0.4, 0.6), "rare": (-4, 0.3, 1)}
SPREAD, GAPS, VOTES = 1.5, np.array([0, 0.03, 0.1]), 5
OF_SETS = "lac_coverage", "lac_set_size", "aps_coverage", "aps_set_size"
_CLASSES, _FIT_ROWS, _EVERYONE, _TRIALS_A_SEED = 10, 2000, 1_000_000, 100


def of_risks(risk: str, design: str, rows: int, trials: int) -> dict[str, Any]:
    (mean, intercept, slope), (size, settings) = RISKS[risk], DESIGNS[design]
    unit = np.arange(rows) // size

    def draw(rng: np.random.Generator) -> pl.DataFrame:
        odds = rng.normal(mean, SPREAD, rows)
        label = luck_of(rng, unit) < expit(intercept + slope * odds)
        weight = rng.lognormal(size=rows)
        return pl.DataFrame({"logits": odds, "label": label, "id": unit, "weight": weight})

    odds = stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000, mean, SPREAD)
    rate = expit(intercept + slope * odds).mean()
    shift = optimize.brentq(lambda at: expit(at + odds).mean() - rate, -5, 5)
    truths = {"cox_slope": slope, "cox_intercept": intercept, "calibration_in_the_large": shift}
    own = f"metrics=[{','.join(truths)},spiegelhalter_p]"
    found = simulate(draw, [*settings, own], trials, "metrics")
    figures = {name: covered(found.filter(metric=name), truth) for name, truth in truths.items()}
    return figures | {
        "null": found.filter(metric="cox_slope")["value"].is_null().mean(),
        "p ≤ 0.05": (found.filter(metric="spiegelhalter_p")["value"] <= 0.05).mean(),
    }


def of_sets(design: str, rows: int, trials: int) -> dict[str, float]:
    (size, settings), rng = DESIGNS[design], np.random.default_rng(0)

    def draw(rows: int, size: int, split: str) -> pl.DataFrame:
        """Draw rows that are alike within a unit."""
        unit = np.arange(rows) // size
        logits, labels = logits_and_labels(unit[-1] + 1, _CLASSES, rng)
        columns = {"logits": logits[unit], "label": labels[unit], "id": unit}
        weight = rng.lognormal(size=rows)
        return pl.DataFrame(columns | {"weight": weight}).with_columns(split=pl.lit(split))

    fit = draw(_FIT_ROWS, 1, "val").with_columns(id=-1 - pl.col("id"), trial=-1)

    def figures(samples: list[pl.DataFrame], seed: int) -> pl.DataFrame:
        numbered = (one.with_columns(trial=number) for number, one in enumerate(samples))
        own = ["sweep=conformal", "calibrators=none", "metrics=accuracy", "slices=trial"]
        with warnings.catch_warnings(action="ignore"):
            results = calsweep.evaluate(
                data=pl.concat([fit, *numbered]),
                overrides=[*settings, *own, "device=cpu", f"bootstrap.seed={seed}"],
            )
        return results.metrics.filter(slice_by="trial")

    truths = dict(figures([draw(_EVERYONE, 1, "test")], 0)["metric", "value"].rows())
    found = pl.concat(
        figures([draw(rows, size, "test") for _ in range(min(_TRIALS_A_SEED, trials - at))], at)
        for at in range(0, trials, _TRIALS_A_SEED)
    )
    return {name: covered(found.filter(metric=name), truths[name]) for name in OF_SETS}


def of_outcomes(design: str, rows: int, trials: int) -> dict[str, float]:
    size, settings = DESIGNS[design]
    unit, span = np.arange(rows) // size, (0.1, 1)

    def several(rng: np.random.Generator) -> pl.DataFrame:
        probs = rng.uniform(*span, (rows, len(GAPS)))
        label = luck_of(rng, unit.repeat(len(GAPS))).reshape(probs.shape) < probs - GAPS
        return answers(rng, unit, 0, span)["id", "weight"].with_columns(probs=probs, label=label)

    def shares(rng: np.random.Generator) -> pl.DataFrame:
        frame = answers(rng, unit, 0, span)
        chance = frame["confidence"].to_numpy() - GAPS[-1]
        return frame.with_columns(
            correct=stats.binom.ppf(luck_of(rng, unit), VOTES, chance) / VOTES
        )

    labels = simulate(
        several, [*settings, "data.multilabel=true", "metrics=[ece,macro_ece]"], trials, "metrics"
    )
    votes = simulate(
        shares, [*settings, "data.fractional=true", "metrics=[gap,ece]"], trials, "metrics"
    )
    return {
        f"labels: {name}": covered(labels.filter(metric=name, slice="all"), GAPS.mean())
        for name in ("ece", "macro_ece")
    } | {f"shares: {name}": covered(votes.filter(metric=name), GAPS[-1]) for name in ("gap", "ece")}


def main() -> int:
    trials, aims, sizes = read_sizes(__doc__, trials=500).trials, Aims(), (200, 2000)
    risks = over(of_risks, trials, risk=RISKS, design=DESIGNS, rows=sizes)
    others = over(of_sets, trials, design=DESIGNS, rows=sizes).join(
        over(of_outcomes, trials, design=DESIGNS, rows=sizes), ["design", "rows"]
    )
    for table in risks, others:
        print(markdown(table, 3))
        coverage = table.drop("risk", "design", "rows", "null", "p ≤ 0.05", strict=False)
        aims.at_least("coverage", coverage.to_numpy().min(), LEAST_COVERAGE)
    alarms = risks.filter(risk="calibrated")["p ≤ 0.05"].mean()
    aims.at_most("the test's false alarms, on average", alarms, MOST_ERRORS)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
