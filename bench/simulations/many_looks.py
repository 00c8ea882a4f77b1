"""How often a gate that is run every day for a year is ever wrong, and what that costs in rows.

    python -m simulations.many_looks [--trials 200]

Each rule's bound is the true value, so a pass and a fail are both wrong by a hair. Logs whose days
differ are run under the study `monitor`. Its alarm is left to `simulations.alarms`.

To save time, all logs are judged on days that are 15% apart. A log is judged on each day between
two of those if, on either, an interval ends within a fifth of its reach from a bound. Otherwise it
would have to move by over three times the usual change between them, and back.
"""

import itertools
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import calsweep
from common.logs import FIRST_DAY, MONITOR, SPAN, Log, clicks
from common.report import Aims, markdown, read_sizes
from common.trials import MOST_ERRORS, over, share

GAP, YEAR, NEAR, AT_ONCE, POWER = 0.05, 365, 0.2, 20, 0.8
DAYS = sorted({min(YEAR, round(1.15**step)) for step in range(44)})
CLICKS_A_DAY = 1000


class Case(NamedTuple):
    draw: Callable[[np.random.Generator], pl.DataFrame]
    settings: list[str]
    rules: dict[str, str]  # what each metric's rule says, but for its name


def truths() -> dict[str, str]:
    """Write a rule at the true value of each metric, for confidences that are too high by GAP."""
    confidence = np.linspace(*SPAN, 100_001)
    right = confidence - GAP
    wrong_below = (1 - right).cumsum() - (1 - right) / 2
    return {
        "ece": f"max:{GAP}",
        "gap": f"max:{GAP}",
        "rmsce": f"max:{GAP}",
        "mce": f"max:{GAP}",
        "accuracy": f"min:{right.mean()}",
        "observed_expected": f"min:{right.mean() / confidence.mean()}",
        "brier": f"max:{np.mean(right * (1 - right)) + GAP**2}",
        "auroc": f"min:{right @ wrong_below / right.sum() / (1 - right).sum()}",
        "tail_gap": f"max:{GAP},param:0.2",
    }


def of_log(log: Log, metrics: tuple[str, ...], *settings: str) -> Case:
    study = MONITOR if log.spread else []
    if "tail_gap" in metrics:
        study = [f"studies=[tail{',monitor' * bool(log.spread)}]", "tail.shares=0.2", *study[1:]]
    rules = {name: truths()[name] for name in metrics}
    return Case(partial(log.draw, days=YEAR, gap=GAP), [*log.settings, *study, *settings], rules)


def releases(rng: np.random.Generator, log: Log) -> pl.DataFrame:
    """Draw two releases on the same ids, the new one less accurate by GAP."""
    old, new = (log.draw(rng, YEAR, gap) for gap in (0, GAP))
    return pl.concat(
        [old.with_columns(release=pl.lit("old")), new.with_columns(release=pl.lit("new"))]
    )


def rare(rng: np.random.Generator) -> pl.DataFrame:
    day = FIRST_DAY + np.arange(YEAR).repeat(CLICKS_A_DAY)
    return clicks(rng, len(day)).with_columns(day=day)


SUMS = "ece", "gap", "rmsce", "mce", "accuracy", "observed_expected", "brier"
OF_ROWS = "auroc", "tail_gap"
PAIRED = ["data.by=[trial,release]", "data.id=id", "compare.baseline=old"]
CASES = {
    "plain": of_log(Log(), SUMS),
    "weights": of_log(Log("weights"), SUMS),
    "clusters": of_log(Log("clusters"), SUMS),
    "5 slices": of_log(Log(slices=5), ("ece", "accuracy")),
    "5 slices, pooled": of_log(Log(slices=5), ("ece",), "gate.slices=pooled"),
    "from rows": of_log(Log(), OF_ROWS),
    "a baseline": Case(
        partial(releases, log=Log()),
        PAIRED,
        {"accuracy": f"worse_by:{GAP}", "ece": f"worse_by:{GAP}"},
    ),
    "3 events a day": Case(rare, [], {"observed_expected": "min:1,max:1"}),
    "days differ": of_log(Log(spread=0.03), SUMS),
    "days differ, 1,000 rows": of_log(Log(rows=1000, spread=0.03), ("ece", "accuracy")),
    "days differ, clusters, weights, 3 slices": of_log(
        Log("both", slices=3, spread=0.03), ("ece",)
    ),
    "days differ, from rows": of_log(Log(spread=0.03), ("tail_gap",)),
}


def checks_on(day: int, logs: pl.DataFrame, case: Case, looks: str, seed: int) -> pl.DataFrame:
    """Run the gate on the logs' first days."""
    rules = ",".join(f"{{metric:{name},{rest}}}" for name, rest in case.rules.items())
    settings = ["data.by=trial", "calibrators=none", "metrics=ece", "data.id=null", "data.due=own"]
    settings += [f"gate.rules=[{rules}]", f"gate.looks={looks}", f"bootstrap.seed={seed}"]
    rows = logs.filter(pl.col("day") < (FIRST_DAY + day).item())
    with warnings.catch_warnings(action="ignore"):
        gates = calsweep.evaluate(
            data=rows, overrides=[*settings, "device=cpu", *case.settings]
        ).gates
    gates = gates.filter(release="new") if "release" in gates.columns else gates
    return gates.filter(pl.col("metric") != "monitor_alarm")


def are_near(checks: pl.DataFrame) -> set[int]:
    def is_near(end: str) -> pl.Expr:
        return (pl.col(end) - pl.col("bound")).abs() < NEAR * (pl.col(end) - pl.col("value")).abs()

    is_wrong = pl.col("verdict").is_in(["pass", "fail"])
    return set(checks.filter(is_near("ci_low") | is_near("ci_high") | is_wrong)["trial"])


def ever_wrong(case: str, trials: int) -> dict[str, Any]:
    """Find the share of logs that ever pass, and fail, the rule for which that is greatest.

    A pass is of the overall check or of the pooled one, and a fail of any slice.
    """
    rng, found = np.random.default_rng(0), {"many": [], "once": []}
    for first in range(0, trials, AT_ONCE):
        numbers = range(first, min(trials, first + AT_ONCE))
        logs = pl.concat(CASES[case].draw(rng).with_columns(trial=number) for number in numbers)
        look = partial(checks_on, case=CASES[case], seed=first)
        coarse = [look(day, logs, looks="many") for day in DAYS]
        found["many"] += coarse
        if case in ("plain", "days differ"):
            found["once"] += (look(day, logs, looks="once") for day in DAYS)
        for days, ends in zip(itertools.pairwise(DAYS), itertools.pairwise(coarse), strict=True):
            near = logs.filter(pl.col("trial").is_in(are_near(ends[0]) | are_near(ends[1])))
            if len(near):
                found["many"] += (
                    look(day, near, looks="many") for day in range(days[0] + 1, days[1])
                )
    shares = {}
    for looks, verdict in itertools.product(found, ["pass", "fail"]):
        name = f"{verdict}, {looks}"
        shares[name] = (
            100 * most_logs(pl.concat(found[looks]), verdict) / trials if found[looks] else None
        )
    return shares


def most_logs(checks: pl.DataFrame, verdict: str) -> int:
    wrong = checks.filter(verdict=verdict)
    wrong = wrong.filter(slice="all") if verdict == "pass" else wrong
    return wrong.group_by("metric", "rule").agg(pl.n_unique("trial"))["trial"].max() or 0


COSTS = {
    "plain": Log(),
    "weights": Log("weights"),
    "clusters": Log("clusters"),
    "5 slices": Log(slices=5),
    "under monitor": Log(),
    "under monitor, days differ": Log(spread=0.03),
}


def rows_to_pass(case: str, trials: int) -> dict[str, Any]:
    """Find the rows with which a calibrated model passes ε = GAP in POWER of the trials."""
    log, rows = COSTS[case], {}
    for looks in "once", "many":
        settings = [f"gate.epsilon={GAP}", f"gate.looks={looks}", *log.settings]
        settings += MONITOR if "monitor" in case else []
        low, high = 500, 100_000
        while high > 1.04 * low:
            size = round((low * high) ** 0.5)

            def draw(rng: np.random.Generator, size: int = size) -> pl.DataFrame:
                return log.draw(rng, -(-size // log.rows), 0).head(size)

            low, high = (
                (low, size) if share("pass", draw, settings, trials) >= POWER else (size, high)
            )
        rows[looks] = high
    return rows | {"ratio": rows["many"] / rows["once"]}


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=200).trials, Aims()
    table = over(rows_to_pass, trials, case=COSTS)
    print(f"rows with which a calibrated model passes in {POWER:.0%} of {trials:,} trials")
    print(markdown(table, 2), flush=True)
    for case, ratio in table["case", "ratio"].rows():
        aims.at_most(f"rows over those of one look, {case}", ratio, 2)

    table = over(ever_wrong, trials, case=CASES)
    print(f"wrong at any of {YEAR} looks, in % of {trials:,} logs, under the worst rule")
    print(markdown(table, 1))
    for verdict in "pass", "fail":
        aims.at_most(
            f"the most that ever {verdict}", table[f"{verdict}, many"].max() / 100, MOST_ERRORS
        )
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
