"""How often the intervals and the gate are right behind a judge, and how many labels it saves.

    python -m simulations.judge_errors [--trials 1000]

A row is right with the chance c − gap, so the true gap and ECE are the same in any bins. Each judge
agrees with the truth on about 90% of the rows. `alone` has the same true labels, and no judge.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import (
    DESIGNS,
    LEAST_COVERAGE,
    MOST_ERRORS,
    answers,
    covered,
    over,
    share_of,
    simulate,
)

SPAN, EPSILON, BEYOND, SLICES = (0.4, 1.0), 0.05, 0.051, 4
ROWS_A_LABEL = 10
JUDGED = ["data.judge=judge", "metrics=[accuracy,gap,ece]"]
ALONE = ["data.invalid=drop", "metrics=[accuracy,gap,ece]"]
# The chance that a judge errs, given the truth and the confidence.
JUDGES = {
    "symmetric": lambda right, _: 0.1,
    "lenient": lambda right, _: np.where(right, 0, 0.3),
    "swayed": lambda right, confidence: np.where(right, 0.25 * (1 - confidence), 0.28 * confidence),
}
# Besides the usual designs: labels that are drawn by the verdict and the confidence, with their
# propensities; single rows of units; and slices.
MORE = {"propensities": "plain", "rows of clusters": "clusters", "slices": "both"}


def graded(
    rng: np.random.Generator, judge: str, design: str, labels: int, gap: float
) -> pl.DataFrame:
    size = DESIGNS[MORE.get(design, design)].rows_a_unit
    unit = np.arange(labels * ROWS_A_LABEL) // size
    rows = answers(rng, unit, gap, SPAN, topic=unit % SLICES)
    right, confidence = rows["correct"].to_numpy(), rows["confidence"].to_numpy()
    verdict = right ^ (rng.random(len(unit)) < JUDGES[judge](right, confidence))
    chance, lots = np.full(len(unit), 1 / ROWS_A_LABEL), rng.random(len(unit))
    if design == "propensities":
        chance = np.where(verdict, 1, 3) * (1.5 - confidence)
        chance /= chance.mean() * ROWS_A_LABEL
        rows = rows.with_columns(propensity=chance)
    is_labelled = (lots if design == "rows of clusters" else lots[unit]) < chance
    return rows.with_columns(judge=verdict, correct=pl.when(pl.Series(is_labelled)).then("correct"))


def settings_of(design: str) -> list[str]:
    return DESIGNS[MORE.get(design, design)].settings + (
        ["slices=topic"] if design == "slices" else []
    )


def coverage(judge: str, design: str, labels: int, gap: float, trials: int) -> dict[str, Any]:
    """Give each figure's coverage in %. A null one, after a false alarm, counts as a miss."""
    draw = partial(graded, judge=judge, design=design, labels=labels, gap=gap)
    settings = [*JUDGED, *settings_of(design), f"gate.epsilon={EPSILON}"]
    tables = simulate(draw, settings, trials, "metrics", "bins", "gates")
    tables = tables.with_columns(pl.col("ci_low").fill_null(np.inf))
    figures, gates = (
        tables.filter(pl.col("rule").is_null(), pl.col("n") > 0),
        tables.drop_nulls("rule"),
    )
    truths = {"accuracy": np.mean(SPAN) - gap, "gap": gap, "ece": gap}
    found = {name: covered(figures.filter(metric=name), truths[name]) for name in truths}
    found["bins"] = covered(
        figures.drop_nulls(["bin", "accuracy"]), (pl.col("low") + pl.col("high")) / 2 - gap
    )
    found["false pass"] = share_of("pass", gates) if gap > EPSILON else 0
    found["false fail"] = share_of("fail", gates) if gap < EPSILON else 0
    found["false alarm"] = len(gates.filter(metric="random_labels")) / trials
    return {name: 100.0 * share for name, share in found.items()}


def paired(judge: str, design: str, labels: int, trials: int) -> dict[str, Any]:
    """Give the coverage of differences between two models, whose labels are drawn apart."""

    def draw(rng: np.random.Generator) -> pl.DataFrame:
        old, new = (graded(rng, judge, design, labels, gap) for gap in (0.02, 0.1))
        both = {"old": old, "new": new.with_columns(old["weight"])}
        return pl.concat(rows.with_columns(release=pl.lit(name)) for name, rows in both.items())

    settings = [*JUDGED, *settings_of(design), "data.by=[trial,release]", "compare.baseline=old"]
    differences = simulate(draw, settings, trials, "comparisons")
    truths = {"accuracy": -0.08, "gap": 0.08, "ece": 0.08}
    return {name: 100 * covered(differences.filter(metric=name), truths[name]) for name in truths}


def saving(judge: str, design: str, trials: int) -> dict[str, Any]:
    """Give the share of labels in % that the judge saves: for as narrow an interval of accuracy or
    the gap, as the run says, and for a calibrated model to pass in half of the trials."""

    def run(settings: list[str], labels: int) -> pl.DataFrame:
        draw = partial(graded, judge=judge, design=design, labels=labels, gap=0)
        return simulate(draw, [*settings, *settings_of(design)], trials, "metrics")

    def labels_to_pass(settings: list[str]) -> float:
        counts = np.array([500, 1000, 2000, 4000])
        highs = [run(settings, count).filter(metric="ece")["ci_high"].median() for count in counts]
        return float(np.exp(np.interp(-np.log(EPSILON), -np.log(highs), np.log(counts))))

    def width(figures: pl.DataFrame, name: str) -> Any:
        return (
            figures.filter(metric=name).select((pl.col("ci_high") - pl.col("ci_low")).mean()).item()
        )

    judged, alone = run(JUDGED, 1000), run(ALONE, 1000)
    mean = dict(judged.group_by("metric").agg(pl.mean("value")).rows())
    found = {"agreement": mean["judge_agreement"]}
    found |= {
        name: 1 - (width(judged, name) / width(alone, name)) ** 2 for name in ("accuracy", "gap")
    }
    found["as the run says"] = mean["labels_saved"] / (mean["labels_saved"] + mean["true_labels"])
    found["to pass"] = 1 - labels_to_pass(JUDGED) / labels_to_pass(ALONE)
    return {name: 100 * share for name, share in found.items()}


def noticed(choice: str, labels: int, trials: int) -> dict[str, Any]:
    """Give how often, in %, it is noticed that some rows get twice as many labels as others."""

    def draw(rng: np.random.Generator) -> pl.DataFrame:
        rows = graded(rng, "symmetric", "plain", labels * 4 // 3, 0)
        is_favoured = {
            "verdict": ~pl.col("judge"),
            "confidence": pl.col("confidence") < 0.7,
            "slice": pl.col("topic") < 2,
        }[choice]
        stays = is_favoured | pl.Series(rng.random(len(rows)) < 0.5)
        return rows.with_columns(pl.when(stays).then("correct"))

    figures = simulate(draw, [*JUDGED, "slices=topic"], trials, "metrics")
    return {
        "noticed": 100 * figures.filter(metric="ece", slice="all")["value"].null_count() / trials
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=1000).trials, Aims()
    designs, figures = [*DESIGNS, *MORE], ["accuracy", "gap", "ece", "bins"]
    errors = ["false pass", "false fail", "false alarm"]
    table = over(coverage, trials, judge=JUDGES, design=designs, labels=(60, 600), gap=(0, BEYOND))
    large = over(
        coverage, trials, judge=JUDGES, design=["plain", "both"], labels=[6000], gap=[BEYOND]
    )
    table = pl.concat([table, large], how="vertical_relaxed")
    print(f"The least coverage and the most errors, in % of {trials:,} trials")
    for axis in "design", "judge", "labels":
        by_axis = table.group_by(axis, maintain_order=True)
        print(markdown(by_axis.agg(pl.min(*figures), pl.max(*errors)), 1))
    differences = over(paired, trials, judge=JUDGES, design=["plain", "both"], labels=[600])
    print(f"Coverage of differences\n{markdown(differences, 1)}")
    saved = over(saving, trials // 5, judge=JUDGES, design=["plain"])
    print(f"Labels saved\n{markdown(saved.drop('design'), 0)}")
    seen = over(noticed, trials // 5, choice=("verdict", "confidence", "slice"), labels=(200, 1000))
    print(f"Labels that are no random draw\n{markdown(seen.pivot('labels', index='choice'), 0)}")

    least = min(
        table.select(figures).to_numpy().min(), differences.select(figures[:3]).to_numpy().min()
    )
    aims.at_least("the least coverage", least / 100, LEAST_COVERAGE)
    aims.at_most("the most false passes", table["false pass"].max() / 100, MOST_ERRORS)
    aims.at_least(
        "the fewest labels saved",
        saved.select("accuracy", "gap", "to pass").to_numpy().min() / 100,
        0.4,
    )
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
