"""How often each kind of claim in a report's opening is made, and how often it is false.

    python -m simulations.report_errors [--trials 400]

A trial counts as false for a kind if any one of its claims of that kind is.
"""

import json
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.special import ndtr, ndtri

import calsweep
from calsweep.report.baseline import against_baselines
from calsweep.report.diagnosis import Miscalibration
from calsweep.report.findings import Opening
from calsweep.report.forecast_findings import ForecastOpening
from calsweep.report.view import View
from common.report import Aims, markdown, read_sizes
from common.scorers import Scorer, Truth, World
from common.trials import MOST_ERRORS, over

RARE = {"rows": 50_000, "rate": 0.01, "slices": 8}
WORLDS = {
    "calibrated": World([Scorer()]),
    "a little too sharp": World([Scorer(1.15)]),
    "too sharp": World([Scorer(1.6)]),
    "too sharp, on 300 rows": World([Scorer(1.6)], rows=300, slices=3),
    "one bad slice": World([Scorer(in_one_slice=1.5)]),
    "fitted on other rows": World([Scorer(1.2)], fit_sharpness=0.6),
    "rare, calibrated": World([Scorer()], **RARE),
    "rare, far too sharp": World([Scorer(2, shift=3)], **RARE),
    "rare, with a bad segment": World([Scorer(shift=0.5, in_one_slice=1)], **RARE),
    "8 models alike": World([Scorer()] * 8, rows=2000, slices=4),
    "8 models that differ": World([Scorer(1 + at / 8) for at in range(8)], rows=2000, slices=4),
    "half dropped at random": World([Scorer()], kept=(0.5, 0.5)),
    "negatives dropped": World([Scorer()], kept=(0.6, 1)),
}
# Normal forecasts: their bias in σ, and their σ over the true one.
FORECASTS = {
    "forecasts, calibrated": (0, 1),
    "forecasts, a little narrow": (0, 0.88),
    "forecasts, narrow": (0, 0.7),
    "forecasts, narrow and biased": (0.1, 0.6),
}
FORECAST_ROWS, LEVELS = 3000, np.arange(1, 20) / 20
KINDS = (
    *("off, and to which side", "both ways", "at most", "a slice", "a bin"),
    *("helps", "fixes", "leaves", "harms", "the baseline"),
)
NOTHING = 1e-6  # a true error below this is rounding

Claim = tuple[str, bool]  # its kind, and whether it holds


def has_side(one: Miscalibration, truth: Truth) -> bool:
    sizes = {"above": truth.gap, "below": -truth.gap, "both": truth.ece}
    return sizes[str(one.side)] > NOTHING


def claims(world: World, results: calsweep.Results) -> Iterator[Claim]:
    view = View(results)
    opening = Opening(view)
    headline, shown, remedies, who = (
        opening.headline(),
        opening.shown,
        opening.remedies,
        opening.who,
    )
    fits = {
        (f["who"], f["calibrator"]): json.loads(f["parameters"]) for f in view.fits().to_dicts()
    }
    models = dict(view.metrics["who", view.keys["model"]].unique().rows())

    def truth(who: str, how: str = "", part: str = "all", **more: tuple[float, float]) -> Truth:
        is_of_scored = "that were scored" in headline
        return world.truth(models[who], fits.get((who, how), {}), part, is_of_scored, **more)

    for name, one in shown.models.items():
        if one.side:
            yield "off, and to which side", has_side(one, truth(name))
    if "both ways" in opening.findings("ungated")["How far off"]:
        yield "both ways", truth(who).ece > abs(truth(who).gap) + NOTHING
    if "at most" in headline:
        yield "at most", truth(who).ece <= shown.whole.ece["ci_high"]
    for one in shown.slices:
        own = truth(who, part=one.row["slice"])
        yield "a slice", has_side(one, own) and own.ece > truth(who).ece + NOTHING
    if row := shown.worst_bin():
        gap = truth(who, within=(row["low"], row["high"])).gap
        yield "a bin", gap * np.sign(row["confidence"] - row["accuracy"]) > NOTHING
    if (remedy := remedies.best) and remedy.outcome in ("fixes", "helps", "partly"):
        before, after = truth(who), truth(who, remedy.after["how"])
        yield "helps", after.brier < before.brier if remedy.gain else after.ece < before.ece
        if remedy.outcome == "fixes":
            yield "fixes", after.ece <= before.ece / 2
    if remedy and (left := remedy.left):
        small = min(0.01, truth(who).ece / 4)
        yield "leaves", truth(who, left["how"], left["slice"]).ece > small
    for row in remedies.harms.to_dicts():
        before, after = (truth(row["who"], how, row["slice"]) for how in ("", row["how"]))
        yield "harms", getattr(after, row["metric"]) > getattr(before, row["metric"])
    for row in against_baselines(view).filter(pl.col("verdict") != "inconclusive").to_dicts():
        old, new = (getattr(truth(name), row["metric"]) for name in ("model=0", row["who"]))
        yield "the baseline", (new - old) * np.sign(row["value"]) > NOTHING


def forecast_claims(bias: float, scale: float, results: calsweep.Results) -> Iterator[Claim]:
    view = View(results)
    opening = ForecastOpening(view)
    headline, findings = opening.headline(), opening.findings("ungated")

    def errors(factor: float) -> dict[str, float]:
        gaps = ndtr(bias + scale * factor * ndtri(LEVELS)) - LEVELS
        of_intervals = gaps[:9] - gaps[:9:-1]
        return {
            "quantile_error": np.abs(gaps).mean(),
            "coverage_error": np.abs(of_intervals).mean(),
        }

    factor = json.loads(view.fits()["parameters"].item())["scale"]
    before, after = (max(errors(each).values()) for each in (1, factor))
    faults = {"too narrow": scale < 1, "too wide": scale > 1, "too high": bias > 0}
    faults |= {"too low": bias < 0, "are miscalibrated": before > NOTHING}
    yield from (("off, and to which side", faults[one]) for one in faults if one in headline)
    if "at most" in headline:
        stated = view.of("quantile_error", "coverage_error").filter(calibrator="none")
        yield "at most", before <= stated["ci_high"].max()
    answer = findings.get("Can a calibrator fix it?", "").partition(".")[0]
    if answer in ("Yes", "It helps", "Partly"):
        yield "helps", after < before
    if answer in ("Yes", "Partly"):
        yield ("fixes", after <= before / 2) if answer == "Yes" else ("leaves", after > 0.01)
    for row in opening.remedies.harms.to_dicts():
        is_worse = errors(factor)["quantile_error"] > errors(1)["quantile_error"]
        yield (
            "harms",
            abs(np.log(scale * factor)) > abs(np.log(scale))
            if row["metric"] == "crps"
            else is_worse,
        )


def trial_of(name: str, rng: np.random.Generator, seed: int) -> Iterator[Claim]:
    settings = ["device=cpu", "confident_errors=0", f"bootstrap.seed={seed}", f"split.seed={seed}"]
    if name in FORECASTS:
        bias, scale = FORECASTS[name]
        spread = rng.lognormal(0, 0.5, FORECAST_ROWS)
        data = {"mu": bias * spread, "sd": scale * spread, "label": rng.normal(0, spread)}
        settings += ["data={mean:mu,std:sd}"]
        return forecast_claims(bias, scale, calsweep.evaluate(data=data, overrides=settings))
    world = WORLDS[name]
    settings += ["data={by:model,id:id,invalid:drop}", "slices=part"]
    settings += ["calibrators=[none,temperature,platt]"]
    settings += ["compare.baseline=0"] * (len(world.scorers) > 1)
    return claims(world, calsweep.evaluate(data=world.sample(rng), overrides=settings))


def rates(name: str, trials: int) -> dict[str, list[str] | list[float]]:
    rng = np.random.default_rng(0)
    made, false = np.zeros((2, trials, len(KINDS)), bool)
    warnings.simplefilter("ignore")
    for trial in range(trials):
        for kind, holds in trial_of(name, rng, trial):
            made[trial, KINDS.index(kind)] = True
            false[trial, KINDS.index(kind)] |= not holds
    return {"kind": list(KINDS), "made": list(made.mean(0)), "false": list(false.mean(0))}


def main() -> int:
    table, aims = (
        over(rates, read_sizes(__doc__, trials=400).trials, world=WORLDS | FORECASTS),
        Aims(),
    )
    table = table.explode("kind", "made", "false")
    for column in "made", "false":
        print(f"The share of trials in which a claim is {column}:")
        print(markdown(table.pivot("kind", index="world", values=column), 3))
    for kind, most in table.group_by("kind", maintain_order=True).agg(pl.max("false")).rows():
        aims.at_most(f"false claims of the kind {kind!r}", most, MOST_ERRORS)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
