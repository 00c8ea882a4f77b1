"""Checks and standings in words, as the terminal and the reports share them."""

import math

import polars as pl

from calsweep.core.errors import counted, listing
from calsweep.gate.rules import POOLED_ECE, demand
from calsweep.io.results.text import Row, metric_name, slice_name

RANGE_OF_RANKS = "In parentheses: the ranks that the data cannot tell apart."


def of_stale_results(jobs: pl.DataFrame) -> list[str]:
    """A sentence on the jobs that failed and kept their earlier results, if there are any."""
    is_done = pl.col("status") == "done"
    stale = jobs.filter(~is_done & is_done.any().over("job"))["source"].to_list()
    text = f"The results of {listing(stale, 3)} are from an earlier run: the last one failed."
    return [text] if stale else []


class UnitCounts:
    """How many values of `data.id` a check rests on, and how many more a user would have to get."""

    def __init__(self, metrics: pl.DataFrame) -> None:
        self._place = [*metrics.columns[: metrics.columns.index("calibrator")], "slice_by", "slice"]
        counts = metrics.filter(metric="units").select(*self._place, "value").rows()
        self._counts = {row[:-1]: int(row[-1]) for row in counts}

    def of(self, check: Row) -> int | None:
        """None where each row is a unit."""
        return self._counts.get(tuple(check[name] for name in self._place))

    def needed(self, check: Row) -> int | None:
        if not ((units := self.of(check)) and check["rows_needed"] and check["n"]):
            return None
        return max(units + 1, math.ceil(float(f"{units * check['rows_needed'] / check['n']:.2g}")))

    def shortfall(self, check: Row) -> str:
        """Of a check that has `rows_needed`."""
        has, needs = counted(check["n"], "row"), f"{check['rows_needed']:,}"
        if needed := self.needed(check):
            has, needs = f"{counted(self.of(check) or 0, 'value')} of data.id", f"{needed:,}"
        return f"{has}, and about {needs} would settle it"


def place_of(check: Row) -> str:
    return f"pooled by {check['slice_by']}" if check["metric"] == POOLED_ECE else slice_name(check)


def rule_of(check: Row) -> str:
    name = f"|{metric_name(check)}|" if check["absolute"] else metric_name(check)
    at = "" if check["fixed_t"] is None else f" at T={check['fixed_t']:g}"
    return f"{name} {demand(check['rule'], check['bound'])}{at}"


def rank_of(model: Row) -> str:
    rank, best, worst = model["rank"], model["best_rank"], model["worst_rank"]
    return f"{rank or ''}" if best == worst else f"{rank} ({best} to {worst})"


def remarks_on(model: Row) -> str:
    """The caveats on a row of the leaderboard."""
    remarks = []
    if omitted := model["rows_omitted"]:
        remarks.append(f"{counted(omitted, 'row')} omitted")
    if model["rank"] and abs(model["ranked_accuracy"] - model["accuracy"]) >= 0.0005:
        ranked = f"ranked at {model['ranked_accuracy']:.3f}"
        remarks = [
            f"{remarks[0]}, so {ranked}" if remarks else f"{ranked}, with each unit counted once"
        ]
    if skipped := model["slices_skipped"]:
        remarks.append(f"{counted(skipped, 'slice')} skipped")
    if model["is_informative"] is False:
        remarks.append("confidence not shown to be informative")
    return "; ".join(remarks)
