"""What the calibrators that were tried are shown to do: which is best, and where any does harm."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import polars as pl

from calsweep.core.errors import counted
from calsweep.io.results.sides import NEW, OLD
from calsweep.io.results.text import Row
from calsweep.report import words
from calsweep.report.diagnosis import SMALL, Diagnosis, least_size, most_size, shown_verdicts
from calsweep.report.view import IS_WHOLE, View

PROPER_SCORES = "brier", "nll", "crps", "wis"  # the first that was computed chooses
_MOST_HARMS = 3
_STEPWISE = "histogram", "isotonic"  # the likeliest to blunt, where no score tells
_LEFT_OVER = 0.25  # of the error before, at most, if that is under SMALL
_ANSWERS = {
    "fixes": "Yes.",
    "helps": "It helps.",
    "partly": "Partly.",
    "unclear": "That is not shown.",
    "degenerate": "That is not shown.",
}


class Remedy(NamedTuple):
    """What the best calibrator does to one model."""

    before: Row  # ECE
    after: Row
    # It `helps` if it lowers ECE or the Brier score, and `fixes` if it halves ECE. Where an error
    # is shown to be left, or a harm, it does so `partly`.
    outcome: Literal["fixes", "helps", "partly", "unclear", "degenerate"]
    left: Row | None = None  # the figure that shows such an error
    gain: Row | None = None  # the change in the Brier score, if that alone shows that it helps


def by_proper_score(view: View, rows: pl.DataFrame) -> list[str]:
    """Order the fitted calibrators of some models' rows, from the best.

    ECE would reward one that blunts a model. One that gives some label no chance comes last.
    """
    hows = rows.filter(~pl.col("calibrator").is_in(["none", "fixed"]))["how"]
    scores = view.of(*PROPER_SCORES).filter(pl.col("who").is_in(rows["who"].implode()))
    name = next((name for name in PROPER_SCORES if name in scores["metric"]), None)
    means = dict(
        scores.filter(pl.col("metric").eq_missing(name))
        .group_by("how")
        .agg(pl.mean("value"))
        .rows()
    )
    infinite = set(scores.filter(pl.col("value").is_infinite())["how"])

    def badness(how: str) -> tuple[bool, float, bool]:
        score = math.inf if means.get(how) is None else means[how]
        return how in infinite, score, how in _STEPWISE

    return sorted(hows.unique(maintain_order=True), key=badness)


def where_fitted(fit: Row) -> str:
    """Say which rows a calibrator that gave the reported figures was fitted on."""
    if fit["fitted_on"] == "all rows":
        return "the other folds of the scored rows"
    return f"{counted(fit['n'], 'row')} of {fit['fitted_on']}"


def _changes(view: View, metrics: list[str]) -> pl.DataFrame:
    """Select what each fitted calibrator does to these metrics, overall and in slices.

    Where it was compared with another than `none`, a change lies between the intervals' far ends.
    """

    def of(table: pl.DataFrame) -> pl.DataFrame:
        both = (view.of(*metrics, table=table, sliced=sliced) for sliced in (False, True))
        return view.without_truths(pl.concat(both)).filter(pl.col("calibrator") != "fixed")

    paired = of(view.comparisons).filter(compared="calibrator", baseline="none")
    figures, figure = of(view.metrics), ["who", "slice_by", "slice", "metric"]
    before = figures.filter(calibrator="none").select(
        *figure, pl.col("value").alias(OLD), least="ci_low", most="ci_high"
    )
    unpaired = (
        figures.filter(pl.col("calibrator") != "none")
        .join(paired, [*figure, "how"], "anti", nulls_equal=True, maintain_order="left")
        .join(before, figure, nulls_equal=True, maintain_order="left")
        .with_columns(
            pl.col("value").alias(NEW),
            value=pl.col("value") - pl.col(OLD),
            ci_low=pl.col("ci_low") - pl.col("most"),
            ci_high=pl.col("ci_high") - pl.col("least"),
        )
        .with_columns(
            verdict=pl.when(pl.col("value") > 0).then(pl.lit("worse")).otherwise(pl.lit("better"))
        )
    )
    return pl.concat([paired, unpaired.drop("least", "most")], how="diagonal")


class Remedies:
    def __init__(self, view: View, shown: Diagnosis) -> None:
        self._view, self._shown = view, shown
        self._ece = view.headline if view.is_of_forecasts else f"{view.weighted}ece"
        self._changes = _changes(view, [self._ece, "brier", "crps"])
        self.harms = self._harms()
        self.best = self._best()

    def _harms(self) -> pl.DataFrame:
        """Find where each calibrator harms each model: overall, or else in its worst slice."""
        worse = shown_verdicts(self._view, self._changes).filter(verdict="worse")
        urgency = self._view.is_of_the_gates_calibrator(), IS_WHOLE, pl.col("metric") == self._ece
        worse = worse.sort(*urgency, "value", descending=True, maintain_order=True)
        return worse.unique(["who", "how"], keep="first", maintain_order=True)

    def _best(self) -> Remedy | None:
        view, shown = self._view, self._shown
        before = shown.whole.ece if shown.whole and shown.is_off else None
        if before is None or before["how"] != words.AS_IT_IS:
            return None
        eces = shown.own(shown.figures).filter(metric=self._ece)
        if not (hows := by_proper_score(view, eces)):
            return None
        at_bound = set(view.fits().filter("at_bound", who=shown.who)["calibrator"])
        sound = [how for how in hows if how not in at_bound]
        after = eces.filter(how=self._simplest(sound, eces) if sound else hows[0]).row(
            0, named=True
        )
        if not sound:
            return Remedy(before, after, "degenerate")
        family = 2 * len(hows) * len(shown.models)  # the model and the calibrator were both picked
        least, most = least_size(view, before, family), most_size(view, after, family)
        paired = shown.own(self._changes).filter(IS_WHOLE, how=after["how"])
        better = shown_verdicts(view, paired, family).filter(verdict="better")
        is_lower = most < least or self._ece in better["metric"]
        gain = None if is_lower else next(better.iter_rows(named=True), None)
        small = min(SMALL, _LEFT_OVER * before["value"])
        left = self._left(after, small, family)
        if not (is_lower or gain):
            return Remedy(before, after, "unclear", left)
        if left or shown.drifts(after["how"]) or self.does_harm(after["how"]):
            return Remedy(before, after, "partly", left, gain)
        is_fixed = 2 * most <= least and not self._left(after, small, 0)
        return Remedy(before, after, "fixes" if is_fixed else "helps", None, gain)

    def _simplest(self, hows: list[str], eces: pl.DataFrame) -> str:
        """Take the best, or temperature scaling if it is about as good in Brier score and ECE."""
        gains = self._shown.own(self._changes).filter(IS_WHOLE, metric="brier")

        def is_as_good(rows: pl.DataFrame) -> bool:
            ours, best = rows.filter(how="temperature"), rows.filter(how=hows[0])
            return len(ours) == len(best) == 1 and (ours["value"] <= best["ci_high"]).any()

        is_tie = "temperature" in hows and is_as_good(gains) and is_as_good(eces)
        return "temperature" if is_tie else hows[0]

    def _left(self, after: Row, small: float, family: int) -> Row | None:
        """Find the largest error that is shown to be left, overall or in a slice.

        With a `family` of 0, no interval is widened, so that any sign of one counts.
        """
        view, shown = self._view, self._shown
        sliced = pl.concat([shown.sliced.filter(metric=self._ece), shown.discovered])
        rows = [after, *sliced.filter(how=after["how"]).to_dicts()]
        leasts = [least_size(view, row, family * len(rows)) for row in rows]
        return rows[leasts.index(max(leasts))] if max(leasts) > small else None

    def does_harm(self, how: str) -> bool:
        """Whether it is shown to make the model worse anywhere, or alone makes its NLL infinite."""
        nll = self._shown.own(self._view.of("nll")).filter(pl.col("value").is_infinite())["how"]
        rules_out_labels = how in nll and words.AS_IT_IS not in nll
        return rules_out_labels or bool(len(self.harms.filter(who=self._shown.who, how=how)))

    def sentences(self) -> Iterator[str]:
        view, remedy = self._view, self.best
        if remedy is None:
            return
        how, who = remedy.after["how"], self._shown.who
        old, new = words.apart(remedy.before, remedy.after)
        yield _ANSWERS[remedy.outcome]
        method = words.capitalised(words.method(how))
        yield f"{method} takes {self._of(who, 'ECE')} from {old} to {new}."
        if remedy.gain:
            fall = words.about(-remedy.gain["value"])
            yield f"That may be noise, but it is shown to lower the Brier score, by {fall}."
        if remedy.outcome == "degenerate":
            yield "But its fit ran to a limit, and cannot be trusted on new rows."
        if remedy.left is remedy.after:
            yield "What is left is more than noise."
        elif left := remedy.left:
            what = words.described(left["metric"], None)
            yield f"That leaves its {what} at {words.figure(left)} {words.place(left)}."
        elif self._shown.drifts(how):
            yield "That leaves the drift over turns."
        for fit in view.fits().filter(who=who, calibrator=how).to_dicts():
            yield f"It was fitted on {where_fitted(fit)}."

    def _of(self, who: str, what: str) -> str:
        return f"the {what} of {who}" if len(self._view.worst_first) > 1 else f"its {what}"

    def harm_sentences(self) -> Iterator[str]:
        for row in self.harms.head(_MOST_HARMS).to_dicts():
            what = self._of(row["who"], words.spelled(row["metric"]))
            change = f"by {words.figure(row)}"
            if row[OLD] is not None:
                change = "from {} to {}".format(*words.numbers_apart(row[OLD], row[NEW]))
            method = words.capitalised(words.method(row["how"]))
            yield f"{method} raises {what} {change} {words.place(row)}."
        if len(self.harms) > _MOST_HARMS:
            more = counted(len(self.harms) - _MOST_HARMS, "more such case")
            yield f"The table `comparisons` has {more}."
