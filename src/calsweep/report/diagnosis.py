"""What the intervals show: which models and slices are off, and to which side."""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple

import polars as pl

from calsweep.io.results.schema import DISCOVERED_GAP
from calsweep.io.results.text import Row
from calsweep.report.leaderboard import worst_first
from calsweep.report.view import SLICE_NAME, View
from calsweep.report.words import AS_IT_IS, ECES

SMALL = 0.01  # an error that is not shown to be above this counts as fixed


class Miscalibration(NamedTuple):
    """How far off one model or slice is, and to which side."""

    side: Literal["above", "below", "both", None]  # where its confidence lies, if that is shown
    row: Row  # the figure that shows it: the gap, or else ECE
    least: float  # the least size that the figure's interval allows
    gap: Row | None
    ece: Row | None

    @property
    def size(self) -> float:
        return float(abs(self.row["value"]))


class Diagnosis:
    """What the intervals show. Of several models, all but `models` is about the worst."""

    def __init__(self, view: View) -> None:
        self._view = view
        names = f"{view.weighted}gap", f"{view.weighted}ece"
        self.figures = view.of(*names).drop_nulls("value")
        self.models = self._each(self.figures, pl.col("who"))
        off = (who for who in view.worst_first if who in self.models and self.models[who].side)
        self.who = view.worst_first[0] if view.is_gated else next(off, view.worst_first[0])
        self.whole = self.models.get(self.who)
        self.sliced = view.without_truths(self.own(view.of(*names, sliced=True)))
        self.discovered = self.own(view.of(DISCOVERED_GAP, sliced=True)).drop_nulls("ci_low")
        self.bins = uncalibrated(self.own(view.reliability_bins().with_columns(value="accuracy")))
        self.slices = self._worse_slices()
        self.is_off = bool(self.whole and (self.whole.side or self.slices))

    def own(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(pl.col("value").is_not_null(), who=self.who)

    def _each(
        self, rows: pl.DataFrame, name: pl.Expr, picked_from: int = 1
    ) -> dict[str, Miscalibration]:
        groups = uncalibrated(rows).with_columns(group=name).partition_by("group")
        family = len(groups) * max(1, picked_from)
        return {own["group"][0]: self._judged(own.to_dicts(), family) for own in groups}

    def _judged(self, rows: list[Row], family: int) -> Miscalibration:
        """Judge by the signed gap, if it is significant and at least half of ECE's lower limit."""
        gap = next((row for row in rows if row["metric"] not in ECES), None)
        ece = next((row for row in rows if row["metric"] in ECES), None)
        tests = family * (2 if gap and ece else 1)  # either can raise a false alarm
        of_gap, of_ece = (least_size(self._view, row, tests) if row else 0 for row in (gap, ece))
        if gap and of_gap > 0 and 2 * abs(gap["value"]) >= of_ece:
            return Miscalibration("above" if gap["value"] > 0 else "below", gap, of_gap, gap, ece)
        return Miscalibration("both" if of_ece > 0 else None, ece or rows[0], of_ece, gap, ece)

    def _worse_slices(self) -> list[Miscalibration]:
        """Find the slices shown to be further off than the model overall. If that is not shown to
        be off, also those that a search confirmed."""
        usual = abs((self.whole.ece or self.whole.row)["value"]) if self.whole else 0
        named = self._each(self.sliced, SLICE_NAME, len(self.models)).values()
        found = [self._judged([row], 1) for row in uncalibrated(self.discovered).to_dicts()]
        of_found = usual if self.whole and self.whole.side else 0
        worse = [one for one in named if one.side and one.least > usual]
        worse += [one for one in found if one.side and one.least > of_found]
        return sorted(worse, key=lambda one: -one.least)

    def worst_bin(self) -> Row | None:
        """Return the bin that adds most to a model's error, if it is shown to be off."""
        if len(self.bins) < 2 or not (self.whole and self.whole.side) or self._view.weighted:
            return None
        error = (pl.col("confidence") - pl.col("accuracy")).abs() * pl.col("weight")
        row = self.bins.sort(error).row(-1, named=True)
        if row["ci_low"] is None:
            return None
        gap = row | {end: row[end] - row["confidence"] for end in ("value", "ci_low", "ci_high")}
        return row if least_size(self._view, gap, len(self.bins) * len(self.models)) > 0 else None

    def drifts(self, how: str) -> bool:
        """Whether the gap is shown to move over the turns of a conversation."""
        trends = self.own(self._view.of("drift_trend")).filter(how=how).to_dicts()
        return any(least_size(self._view, row) > 0 for row in trends)

    def verdict_under(self, how: str) -> str | None:
        """Return the verdict that the gate would give with that calibrator."""
        checks = worst_first(self._view.gates.filter(who=self.who, how=how))
        return next(iter(checks["verdict"]), None)


def uncalibrated(rows: pl.DataFrame) -> pl.DataFrame:
    """Keep each model as it is, or else under its first calibrator."""
    is_plain = pl.col("how") == AS_IT_IS
    kept = pl.when(is_plain.any()).then(is_plain).otherwise(pl.col("how") == pl.first("how"))
    return rows.filter(kept.over("who")) if len(rows) else rows


def least_size(view: View, row: Row, family: int = 1) -> float:
    """Return the least size that a row's interval allows. The worst of many looks worse than it
    is, so the interval is widened for the `family`, as Bonferroni would widen a normal one."""
    value = row["value"]
    if row["ci_low"] is None:
        return 0
    reach = value - row["ci_low"] if value >= 0 else row["ci_high"] - value
    return float(abs(value) - reach * _widening(view, row, family))


def most_size(view: View, row: Row, family: int = 1) -> float:
    """Return the greatest size that a row's interval allows, widened as in `least_size`."""
    value = row["value"]
    if row["ci_low"] is None:
        return math.inf
    reach = row["ci_high"] - value if value >= 0 else value - row["ci_low"]
    return float(abs(value) + reach * _widening(view, row, family))


def _widening(view: View, row: Row, family: int) -> float:
    tail = (1 - view.configs[row["job"]]["bootstrap"]["level"]) / 2
    return NormalDist().inv_cdf(tail / max(1, family)) / NormalDist().inv_cdf(tail)


def shown_verdicts(view: View, differences: pl.DataFrame, family: int = 0) -> pl.DataFrame:
    """Make each verdict inconclusive that does not hold for the family: by default, for all."""
    family = family or len(differences)
    verdicts = [
        "inconclusive"
        if row["verdict"] in ("better", "worse") and not least_size(view, row, family) > 0
        else row["verdict"]
        for row in differences.select("job", "value", "ci_low", "ci_high", "verdict").iter_rows(
            named=True
        )
    ]
    return differences.with_columns(verdict=pl.Series(verdicts, dtype=pl.String))
