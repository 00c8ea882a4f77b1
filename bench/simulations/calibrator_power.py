"""How often a fall in ECE under temperature scaling is found, and whether its interval covers.

    python -m simulations.calibrator_power [--trials 300]

Confidences are uniform, and the chance of being right is expit(slope·logit(c) + intercept). No
temperature fixes an intercept: each model but the last goes from an ECE of 0.063 to 0.038.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, logit

from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, LEAST_COVERAGE, covered, luck_of, over, simulate

ROWS, _BINS = 3000, 15
SCALED = "calibrators=[none,temperature]"


class Model(NamedTuple):
    span: tuple[float, float]
    slope: float
    intercept: float

    def chance(self, confidence: np.ndarray) -> np.ndarray:
        return expit(self.slope * logit(confidence) + self.intercept)

    def ece(self, temperature: float) -> float:
        stated = np.linspace(*self.span, 20_000)
        scaled = expit(logit(stated) / temperature)
        gaps = np.bincount((scaled * _BINS).astype(int), scaled - self.chance(stated))
        return float(np.abs(gaps).sum() / len(stated))


FALLING = {
    "too high, from 0.5": Model((0.5, 0.999), 1.0287, -0.3825),
    "too high, from 0.3": Model((0.3, 0.99), 0.8291, -0.2339),
    "too sharp, from 0.5": Model((0.5, 0.999), 0.4479, 0.3506),
    "too sharp, from 0.3": Model((0.3, 0.99), 0.5698, 0.2276),
}
MODELS = FALLING | {"calibrated": Model((0.5, 0.999), 1, 0)}


def predictions(
    rng: np.random.Generator, model: Model, rows: int, size: int = 1, held_out: bool = False
) -> pl.DataFrame:
    places = np.arange(rows * (1 + held_out))
    unit, confidence = places // size, rng.uniform(*model.span, len(places))
    columns = {"confidence": confidence, "correct": luck_of(rng, unit) < model.chance(confidence)}
    split = {"split": np.where(places < rows, "test", "val")} if held_out else {}
    return pl.DataFrame(columns | split | {"id": unit, "weight": rng.lognormal(size=len(unit))})


def falls(model: str, fit: str, design: str, trials: int) -> dict[str, Any]:
    size, settings = DESIGNS[design]
    draw = partial(
        predictions, model=MODELS[model], rows=ROWS, size=size, held_out=fit == "held out"
    )
    figures = simulate(draw, [SCALED, *settings], trials, "metrics", "comparisons")
    fitted = dict(figures.filter(metric="temperature").select("trial", "value").rows())
    differences = figures.filter(metric="ece", compared="calibrator")
    truths = [MODELS[model].ece(fitted[n]) - MODELS[model].ece(1) for n in differences["trial"]]
    return {
        "found": 100 * len(differences.filter(verdict="better")) / trials,
        "covered": 100 * covered(differences, pl.Series(truths)),
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=300).trials, Aims()
    table = over(falls, trials, model=MODELS, fit=["held out", "cross-fitted"], design=DESIGNS)
    print(f"On {ROWS:,} rows, in % of {trials:,} trials")
    print(markdown(table.pivot("design", values=["found", "covered"], separator=" "), 1))
    for model in FALLING:
        found = table.filter(model=model, design="plain")["found"]
        aims.at_least(f"the fall is found, {model}", found.min() / 100, 0.7)
    aims.at_least("the lowest coverage", table["covered"].min() / 100, LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
