"""What the intervals show: which models and slices are off, and whether a calibrator fixes that."""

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


class Remedy(NamedTuple):
    ece: Row  # under the best calibrator
    outcome: Literal["fixes", "helps", "fails", "unclear", "degenerate"]
    left: Row | None  # a slice that is still clearly off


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
        sliced = self.own(view.of(*names, sliced=True))
        slicings = sliced.unique("slice_by").to_dicts()
        by_truth = [row["slice_by"] for row in slicings if view.is_by_truth(row)]
        self.sliced = sliced.filter(~pl.col("slice_by").is_in(by_truth))
        self.discovered = self.own(view.of(DISCOVERED_GAP, sliced=True)).drop_nulls("ci_low")
        self.slices = self._worse_slices()
        self.is_off = bool(self.whole and (self.whole.side or self.slices))
        self.remedy = self._remedy()

    def own(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(pl.col("value").is_not_null(), who=self.who)

    def _each(self, rows: pl.DataFrame, name: pl.Expr) -> dict[str, Miscalibration]:
        groups = uncalibrated(rows).with_columns(group=name).partition_by("group")
        return {own["group"][0]: self._judged(own.to_dicts(), len(groups)) for own in groups}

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
        named = self._each(self.sliced, SLICE_NAME).values()
        found = [self._judged([row], 1) for row in uncalibrated(self.discovered).to_dicts()]
        of_found = usual if self.whole and self.whole.side else 0
        worse = [one for one in named if one.side and one.least > usual]
        worse += [one for one in found if one.side and one.least > of_found]
        return sorted(worse, key=lambda one: -one.least)

    def _best(self, fitted: list[Row]) -> Row:
        """Of the calibrators whose ECE is about the lowest, pick the best by the Brier score, as
        one can lower ECE by blunting a model. Temperature scaling wins a near tie."""
        nll, brier = (self.own(self._view.of(name)) for name in ("nll", "brier"))
        unsafe = nll.filter(pl.col("value").is_infinite())["how"]  # gave some label no chance
        fitted = [row for row in fitted if row["how"] not in unsafe] or fitted
        near = {row["how"]: row for row in fitted if row["value"] <= fitted[0]["ci_high"]}
        scores = brier.filter(pl.col("how").is_in(list(near))).sort("value").to_dicts()
        hows = [row["how"] for row in scores if row["value"] <= scores[0]["ci_high"]] or list(near)
        return near["temperature" if "temperature" in hows else hows[0]]

    def _remedy(self) -> Remedy | None:
        before = self.whole.ece if self.whole and self.is_off else None
        if before is None or before["how"] != AS_IT_IS:
            return None
        rows = self.own(self.figures).filter(metric=before["metric"]).sort("value")
        fitted = rows.filter(~pl.col("calibrator").is_in(["none", "fixed"])).to_dicts()
        if not fitted:
            return None
        at_bound = self._view.fits_at_bound().filter(who=self.who)["calibrator"]
        sound = [row for row in fitted if row["calibrator"] not in at_bound]
        if not sound:
            return Remedy(fitted[0], "degenerate", None)
        after = self._best(sound)
        paired = self._changes().filter(how=after["how"])["verdict"].to_list()
        is_apart = after["ci_high"] < before["ci_low"]
        left = self._worst_slice_under(after)
        if not (is_apart or paired == ["better"]):
            return Remedy(after, "fails" if left or paired == ["worse"] else "unclear", left)
        is_left = left or self.drifts(after["how"]) or after["ci_low"] > SMALL
        return Remedy(after, "helps" if is_left else "fixes", left)

    def _changes(self) -> pl.DataFrame:
        """Select what each calibrator does to ECE."""
        view = self._view
        changes = view.of(f"{view.weighted}ece", table=view.comparisons)
        return self.own(changes).filter(compared="calibrator", baseline="none")

    def ece_if_worse(self, how: str) -> Row | None:
        """Return ECE under a calibrator, if that is shown to raise it."""
        worse = self._changes().filter(verdict="worse", how=how)
        rows = self.own(self.figures).join(worse, ["metric", "how"], "semi")
        return next(rows.iter_rows(named=True), None)

    def drifts(self, how: str) -> bool:
        """Whether the gap is shown to move over the turns of a conversation."""
        trends = self.own(self._view.of("drift_trend")).filter(how=how).to_dicts()
        return any(least_size(self._view, row) > 0 for row in trends)

    def verdict_under(self, how: str) -> str | None:
        """Return the verdict that the gate would give with that calibrator."""
        checks = worst_first(self._view.gates.filter(who=self.who, how=how))
        return next(iter(checks["verdict"]), None)

    def _worst_slice_under(self, calibrated: Row) -> Row | None:
        named = self.sliced.filter(metric=calibrated["metric"], how=calibrated["how"]).to_dicts()
        found = self.discovered.filter(how=calibrated["how"]).to_dicts()
        leasts = [(least_size(self._view, row, len(named)), row) for row in named]
        leasts += [(least_size(self._view, row), row) for row in found]
        least, row = max(leasts, key=lambda each: each[0], default=(0, None))
        return row if least > SMALL else None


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
    tail = (1 - view.configs[row["job"]]["bootstrap"]["level"]) / 2
    quantile = NormalDist().inv_cdf
    return float(abs(value) - reach * quantile(tail / family) / quantile(tail))
