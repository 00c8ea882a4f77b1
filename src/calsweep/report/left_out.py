"""The rows that a report's figures leave out."""

from collections.abc import Iterator

from calsweep.core.errors import counted
from calsweep.report.view import IS_WHOLE, View

_REASONS = {
    "invalid": "invalid",
    "absent": "absent",
    "unlabelled": "unlabelled",
    "unanswered": "unanswered",
    "abstained": "abstained on",
}


class LeftOut:
    """Counts over all models."""

    def __init__(self, view: View) -> None:
        jobs, account = view.jobs, view.account().filter(IS_WHOLE)
        fates = {fate: int(account[f"rows_{fate}"].sum()) for fate in _REASONS}
        unscored = fates["abstained"] + fates["unanswered"] + fates["unlabelled"]
        self._not_due = max(0, int(jobs["rows_ignored"].sum()) - unscored)
        self._dropped_elsewhere = max(0, int(jobs["rows_dropped"].sum()) - fates["invalid"])
        # A judge's verdicts, or weights, stand in for the labels that these lack.
        estimated = account.join(view.of("true_labels", "weighted_accuracy"), "job", "semi")
        stood_in_for = int(estimated["rows_unlabelled"].sum())
        fates["unlabelled"] -= stood_in_for
        self._fates = {fate: rows for fate, rows in fates.items() if rows}
        of_whole_jobs = int(jobs.join(account, "job", "anti")["rows_evaluated"].sum())
        self.scored = int(account["rows_scored"].sum()) + stood_in_for + of_whole_jobs
        self.due = self.scored + sum(fates.values())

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
            yield f"Of {due}, {left_out:,} had no score: {reasons}."
            yield "What is said of calibration rests on the others, and may not hold for these."
        if rows := self._dropped_elsewhere:
            yield f"Dropped as invalid{' besides' if self._fates else ''}: {counted(rows, 'row')}."
        if rows := self._not_due:
            yield f"Not due to be scored, such as those of another split: {counted(rows, 'row')}."
