"""The rows that a report's figures leave out."""

from collections.abc import Iterator

import polars as pl

from calsweep.core.errors import counted
from calsweep.report.view import IS_WHOLE, View

_REASONS = {
    "invalid": "invalid",
    "absent": "absent",
    "unlabelled": "unlabelled",
    "unanswered": "unanswered",
    "abstained": "abstained on",
}


def _fates(view: View) -> pl.DataFrame:
    """Count each model's rows that are `scored`, and those that its figures lack, by _REASONS."""
    figures = view.of(view.headline).group_by("who", "job").agg(pl.max("n"))
    account = view.named(view.account().filter(IS_WHOLE)).join(figures, ["who", "job"], "left")
    # A judge's verdicts, or weights, stand in for the labels that are missing.
    is_estimated = pl.col("job").is_in(view.of("true_labels", "weighted_accuracy")["job"].implode())
    stood_in_for = pl.when(is_estimated).then("rows_unlabelled").otherwise(0)
    # A row that abstained is scored all the same, if it has a prediction.
    further = (pl.col("n").fill_null(0) - pl.col("rows_scored") - stood_in_for).clip(0)
    held_back = pl.min_horizontal(further, "rows_abstained")
    fates = {fate: pl.col(f"rows_{fate}") for fate in _REASONS}
    fates["unlabelled"] -= stood_in_for
    fates["abstained"] -= held_back
    return account.select("who", scored=pl.col("rows_scored") + stood_in_for + held_back, **fates)


class LeftOut:
    """Counts over all models."""

    def __init__(self, view: View) -> None:
        self._models, jobs, account = len(view.worst_first), view.jobs, view.account()
        self._by_model, account = _fates(view), account.filter(IS_WHOLE)
        fates = {fate: int(self._by_model[fate].sum()) for fate in _REASONS}
        others = jobs.join(account, "job", "anti")
        # Earlier releases wrote no account. Beside a split, dropped rows may have been fit rows.
        with_split = view.fits().filter(pl.col("fitted_on").str.contains("="))
        fates["invalid"] += int(others.join(with_split, "job", "anti")["rows_dropped"].sum())
        self._fates = {fate: rows for fate, rows in fates.items() if rows}
        self.scored = int(self._by_model["scored"].sum()) + int(others["rows_evaluated"].sum())
        self.due = self.scored + sum(fates.values())
        accounted = sum(fates[fate] for fate in ("abstained", "unanswered"))
        accounted += int(account["rows_unlabelled"].sum())
        self._ignored = max(0, int(jobs["rows_ignored"].sum()) - accounted)
        self._dropped_elsewhere = max(0, int(jobs["rows_dropped"].sum()) - fates["invalid"])

    @property
    def are_most(self) -> bool:
        """Whether most rows were lost. An abstention is an answer."""
        return 2 * self.scored < self.due - self._fates.get("abstained", 0)

    def scoped(self, claim: str) -> str:
        """Limit a sentence to the rows that it rests on, unless those are all."""
        if self.scored == self.due:
            return claim
        rows = f"{self.scored:,} of {self.due:,} rows that {'was' if self.scored == 1 else 'were'}"
        return f"On the {rows} scored, {claim[0].lower()}{claim[1:]}"

    def sentences(self) -> Iterator[str]:
        if self._fates:
            reasons = ", ".join(f"{rows:,} {_REASONS[fate]}" for fate, rows in self._fates.items())
            due, left_out = counted(self.due, "row"), self.due - self.scored
            due += f", over {self._models:,} models" if self._models > 1 else ""
            yield f"Of {due}, {left_out:,} had no score: {reasons}."
            lost = self._by_model.select("who", rows=pl.sum_horizontal(*_REASONS)).sort("rows")
            if self._models > 1 and len(lost) and 2 * lost["rows"][-1] > left_out:
                yield f"{lost['rows'][-1]:,} of those are of {lost['who'][-1]}."
            yield "What is said of calibration rests on the others, and may not hold for these."
        if rows := self._dropped_elsewhere:
            yield f"Dropped as invalid{' besides' if self._fates else ''}: {counted(rows, 'row')}."
        if self._ignored:
            ignored = counted(self._ignored, "row")
            yield f"Not scored for other reasons, such as their split or label: {ignored}."
