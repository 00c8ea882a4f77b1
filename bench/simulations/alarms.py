"""How soon the study `monitor` raises its alarm, and how often it does so in a healthy year.

    python -m simulations.alarms [--trials 300]

The tolerance is 0.05. A jump comes after 180 good days, in one slice if there are several. An
alarm depends only on the days before it, so one run on a whole log tells on which day it came.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from common.logs import FIRST_DAY, MONITOR, Log, clicks
from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, LEAST_COVERAGE, MOST_ERRORS, Draw, covered, over, simulate

TOLERANCE, YEAR, GOOD_DAYS, BAD_DAYS = 0.05, 365, 180, 90
LOGS = {
    "200 rows a day": Log(),
    "with weights": Log("weights"),
    "in clusters of 3": Log("clusters"),
    "in clusters, with weights": Log("both"),
    "with weights, 550 rows": Log("weights", 550),
    "in clusters, 400 rows": Log("clusters", 400),
    "5 slices of 200 rows": Log(rows=1000, slices=5),
    "days differ": Log(spread=0.03),
    "days differ, 5,000 rows": Log(rows=5000, spread=0.03),
    "days differ, 5 slices, clusters, weights": Log("both", 1000, 5, 0.03),
    "3 rows a day": Log(rows=3),
}
CLICKS_A_DAY, OF_CLICKS = 10_000, 0.0006
CHANGES = {"none": {}, "rate × 1.5": {"times": 1.5}, "slope 0.24": {"slope": 0.24}}


def first_days(draw: Draw, settings: list[str], trials: int) -> pl.DataFrame:
    """Give each trial's first day with an alarm and with a change, from 0, or inf."""
    settings = [*MONITOR, "bootstrap.resamples=2", *settings]
    metrics = simulate(draw, settings, trials, "metrics").filter(
        pl.col("slice_by").str.starts_with("day")
    )
    day = (pl.col("slice").str.slice(0, 10).str.to_date() - FIRST_DAY.item()).dt.total_days()
    firsts = {
        name: day.filter(pl.col("metric") == f"monitor_{name}", pl.col("value") == 1).min()
        for name in ("alarm", "changed")
    }
    return metrics.group_by("trial").agg(**firsts).cast(pl.Float64).fill_null(np.inf)


def delay(found: pl.DataFrame) -> float:
    """Take the median days to the alarm, with the first bad day as 1, if none came before."""
    return float(np.median(found.filter(pl.col("alarm") >= GOOD_DAYS)["alarm"]) - GOOD_DAYS + 1)


def of_log(log: str, trials: int) -> dict[str, Any]:
    draw, settings = LOGS[log].draw, [f"monitor.tolerance={TOLERANCE}", *LOGS[log].settings]
    found: dict[str, Any] = {}
    for gap in 0, TOLERANCE:
        days = first_days(partial(draw, days=YEAR, gap=gap), settings, trials)
        found[f"% of years, at {gap}"] = 100 * days["alarm"].is_finite().mean()
    for gap in 0.1, 0.2:

        def jump(day: np.ndarray, topic: np.ndarray, gap: float = gap) -> np.ndarray:
            return gap * ((day >= GOOD_DAYS) & (topic == 0))

        days = first_days(partial(draw, days=GOOD_DAYS + BAD_DAYS, gap=jump), settings, trials // 3)
        found[f"days, to {gap}"] = delay(days)
        if gap == 0.1:
            off = (days.filter(pl.col("alarm").is_finite())["changed"] - GOOD_DAYS).abs()
            found["its start is off by"] = off.median()
    return found


def of_clicks(kept: str, change: str, trials: int) -> dict[str, Any]:
    days = YEAR if change == "none" else GOOD_DAYS + BAD_DAYS
    day = np.arange(days).repeat(CLICKS_A_DAY)

    def draw(rng: np.random.Generator) -> pl.DataFrame:
        good = GOOD_DAYS * CLICKS_A_DAY
        rows = pl.concat([clicks(rng, good), clicks(rng, len(day) - good, **CHANGES[change])])
        rows = rows.with_columns(day=FIRST_DAY + day, weight=rng.lognormal(size=len(day)))
        if kept != "2% of negatives":
            return rows
        rows = rows.filter(pl.col("label") | pl.Series(rng.random(len(day)) < 0.02))
        return rows.with_columns(weight=pl.when("label").then(1).otherwise(50))

    weights = [] if kept == "all" else ["data.weight=weight"]
    found = first_days(draw, [f"monitor.tolerance={OF_CLICKS}", *weights], trials)
    if change == "none":
        return {"figure": 100 * found["alarm"].is_finite().mean()}
    return {"figure": delay(found)}


def of_periods(design: str, rows: int, trials: int) -> dict[str, Any]:
    """Find how often a single day's intervals cover, in logs of 20 days."""
    log, found = Log(design, rows), {}
    for gap in 0, TOLERANCE:
        settings = [*MONITOR, "metrics=[gap,ece]", *log.settings]
        metrics = simulate(partial(log.draw, days=20, gap=gap), settings, trials, "metrics")
        for name in "gap", "ece":
            found[f"{name} of {gap}"] = 100 * covered(
                metrics.filter(slice_by="day", metric=name), gap
            )
    return found


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=300).trials, Aims()
    table = over(of_log, trials, log=LOGS)
    print(f"alarms by the true ECE, in {trials:,} years and {trials // 3:,} jumps")
    print(markdown(table, 1), flush=True)
    aims.at_most(
        "the most alarms of a calibrated model", table["% of years, at 0"].max() / 100, MOST_ERRORS
    )
    aims.at_most(
        "the most at the tolerance", table[f"% of years, at {TOLERANCE}"].max() / 100, MOST_ERRORS
    )
    aims.at_most("days to the alarm, at 200 plain rows", table["days, to 0.1"][0], 14)

    kept = "all", "all, with weights", "2% of negatives"
    table = over(of_clicks, trials // 7, kept=kept, change=CHANGES).pivot("change", values="figure")
    print(f"{CLICKS_A_DAY:,} clicks a day, at a tolerance of {OF_CLICKS}, in {trials // 7:,} logs:")
    print("% of healthy years with an alarm, and days to the alarm")
    print(markdown(table, 1))
    aims.at_most("alarms of a calibrated click model", table["none"].max() / 100, MOST_ERRORS)

    table = over(of_periods, trials // 3, design=DESIGNS, rows=[3, 200, 5000])
    print(f"coverage of one day's intervals, in % of {20 * (trials // 3):,} days")
    print(markdown(table, 1))
    least = table.select(pl.min_horizontal(pl.col("^.* of .*$")).min()).item()
    aims.at_least("the least coverage", least / 100, LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
