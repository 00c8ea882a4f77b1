"""The sentences that a report opens with."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from calsweep.errors import counted
from calsweep.report import words
from calsweep.report.diagnosis import Diagnosis, Miscalibration, uncalibrated
from calsweep.report.view import View
from calsweep.report.words import figure, percent, points
from calsweep.results.text import Row

_MOST_SLICES = 3
_SIDES = {"above": "overconfident", "below": "underconfident", "both": "miscalibrated"}
_SIDES_OF_CLASS_1 = _SIDES | {"above": "too high on class 1", "below": "too low on class 1"}
_ANSWERS = {"mends": "Yes", "helps": "Partly", "fails": "No", "unclear": "That is not shown"}
# From a study's figure at its highest `param`: {0} is the value, and {1} that param.
_OF_STUDIES = {
    "pass_hat_k": "All {1:g} runs of a task succeed for {0} of the tasks.",
    "pass_at_k": "At least one of {1:g} succeeds for {0}.",
    "compliance": "{0} of the runs do no harm.",
    "abstention_rate": "It abstains in {0} of the runs.",
    "confident_error_rate": "Where its confidence is {1:g} or more, {0} of its answers are wrong.",
    "lac_coverage": "Its LAC sets for α = {1:g} hold the label in {0} of the rows.",
    "aps_coverage": "Its APS sets for α = {1:g} hold the label in {0} of the rows.",
}


class Finding(NamedTuple):
    topic: str
    text: str


class Findings:
    def __init__(self, view: View) -> None:
        self._view, self._shown = view, Diagnosis(view)

    def headline(self) -> str:
        shown = self._shown
        if len(shown.models) > 1:
            return self._count()
        if shown.whole is None:
            return self._without_confidence()
        if shown.whole.side:
            return f"The model is {self._off(shown.whole)}."
        if shown.slices:
            return (
                f"The model looks calibrated as a whole, but is {self._in_slice(shown.slices[0])}."
            )
        if shown.whole.ece and (most := shown.whole.ece["ci_high"]) is not None:
            return f"No miscalibration is shown, and any is within {points(most)}."
        return "No miscalibration is shown."

    def details(self, verdict: str) -> list[Finding]:
        sentences = {
            "Over the sweep": self._trend(),
            "How far off": self._how_far(),
            "Where": self._where(),
            "Can a calibrator mend it?": self._remedy(),
            "What the studies found": self._studies(),
            "What to do next": self._next_steps(verdict),
        }
        texts = {topic: " ".join(some) for topic, some in sentences.items()}
        return [Finding(topic, text) for topic, text in texts.items() if text]

    def _is_of_class_1(self, row: Row) -> bool:
        return bool(self._view.targets[row["job"]] == "positive")

    def _side(self, one: Miscalibration) -> str:
        return (_SIDES_OF_CLASS_1 if self._is_of_class_1(one.row) else _SIDES)[one.side or "both"]

    def _off(self, one: Miscalibration) -> str:
        return f"{self._side(one)} by {points(one.size)}" if one.side else "not shown to be off"

    def _in_slice(self, one: Miscalibration) -> str:
        return f"{self._off(one)} {words.place(one.row)}"

    def _stated(self, confidence: float, outcome: float, row: Row) -> str:
        said, seen = percent(confidence), percent(min(max(0, round(outcome, 9)), 1))
        if self._is_of_class_1(row):
            return f"it gives class 1 a chance of {said}, and {seen} are of that class"
        return f"it is {said} sure, and right {seen} of the time"

    def _count(self) -> str:
        models = self._shown.models.values()
        if not (off := [model for model in models if model.side]):
            return f"None of {len(models):,} models is shown to be miscalibrated as a whole."
        side, *others = set(map(self._side, off))
        verb, reach = ("is", "by") if len(off) == 1 else ("are", "by up to")
        state = f"{verb} {_SIDES['both'] if others else side}, {reach}"
        return f"{len(off):,} of {len(models):,} models {state} {points(max(m.size for m in off))}."

    def _without_confidence(self) -> str:
        view = self._view
        accuracies = view.judged(view.of("accuracy"))["value"].drop_nulls().sort()
        if len(accuracies) == 1:
            return f"The model is right in {percent(accuracies[0])} of its rows."
        if len(accuracies):
            span = f"{percent(accuracies[0])} to {percent(accuracies[-1])}"
            return f"{len(accuracies):,} models are right in {span} of their rows."
        for row in view.judged(view.of(view.headline)).head(1).to_dicts():
            what = words.described(row["metric"], row["param"])
            return f"The {what} of {row['who']} is {figure(row)}."
        return "Only slices were measured."

    def _trend(self) -> Iterator[str]:
        """Only models that were run at every value count, so that none moves a mean by its
        absence."""
        view = self._view
        if not view.sweep_key:
            return
        column, rows = view.keys[view.sweep_key], uncalibrated(view.of(view.headline))
        others = pl.struct("param", *(key for key in view.keys.values() if key != column))
        rows = rows.filter(pl.col("param").eq_missing(pl.max("param")))
        rows = rows.drop_nulls([column, "value"])
        rows = rows.filter(pl.n_unique(column).over(others) == pl.n_unique(column))
        means = dict(rows.group_by(x=column).agg(pl.mean("value")).sort("x").rows())
        if len(means) < 2:
            return
        first, *between, last = means
        at = {x: f"{mean:.3f} at {view.sweep_key}={x}" for x, mean in means.items()}
        what = words.capitalised(words.described(view.headline, rows["param"][0]))
        each = len(rows) // len(means)
        averaged = f", as a mean of {each:,} models" * (each > 1)
        yield f"{what} goes from {at[first]} to {at[last]}{averaged}."
        for name, pick in ("lowest", min), ("highest", max):
            if (extreme := pick(means, key=means.__getitem__)) in between:
                yield f"Its {name} is {at[extreme]}."

    def _how_far(self) -> Iterator[str]:
        view, shown = self._view, self._shown
        if (whole := shown.whole) is None:
            return
        sides = collections.Counter(self._side(one) for one in shown.models.values() if one.side)
        if len(sides) > 1 or (sides and view.is_gated and len(shown.models) > 1):
            counts = ", ".join(f"{count:,} {side}" for side, count in sides.most_common())
            yield f"Of {len(shown.models):,} models: {counts}."
        if len(view.worst_first) > 1:
            yield f"The worst is {shown.who}, which as a whole is {self._off(whole)}."
        elif view.is_gated:  # the headline is then the gate's
            yield f"As a whole, the model is {self._off(whole)}."
        row = whole.ece or whole.row
        stated = shown.own(view.of(f"{view.weighted}confidence")).filter(how=row["how"])["value"]
        if len(stated) and whole.gap:
            yield f"On average {self._stated(stated[0], stated[0] - whole.gap['value'], row)}."
        if whole.side == "both" and whole.gap:
            yield "Its errors go both ways, and partly cancel in the mean."
        what = words.spelled(row["metric"]) + words.after(row["how"])
        yield f"Its {what} is {figure(row)}, on {counted(row['n'], 'row')}."
        if row["ci_low"] is None:
            yield "With no intervals, any of this may be noise."

    def _where(self) -> Iterator[str]:
        view, shown = self._view, self._shown
        if worst := list(map(self._in_slice, shown.slices[:_MOST_SLICES])):
            yield f"It is {'; '.join(worst)}."
            if more := len(shown.slices) - len(worst):
                yield f"That leaves out {counted(more, 'more slice')} of this kind."
        elif len(shown.sliced) or len(shown.discovered):
            yield "No slice is shown to be worse than the whole."
        if not (shown.whole and shown.whole.side) or view.weighted:
            return
        bins = uncalibrated(shown.own(view.reliability_bins().with_columns(value="accuracy")))
        is_clear = ~pl.col("confidence").is_between("ci_low", "ci_high").fill_null(False)
        error = (pl.col("confidence") - pl.col("accuracy")).abs() * pl.col("weight")
        for row in bins.filter(is_clear).sort(error).tail(1).to_dicts():
            yield (
                f"Confidences from {percent(row['low'])} to {percent(row['high'])} add most to the "
                f"error, with {percent(row['weight'] / bins['weight'].sum())} of the rows: there "
                f"{self._stated(row['confidence'], row['accuracy'], row)}."
            )

    def _remedy(self) -> Iterator[str]:
        whole, remedy = self._shown.whole, self._shown.remedy
        if whole and whole.ece and remedy:
            change = f"from {whole.ece['value']:.3f} to {figure(remedy.ece)}"
            method = words.method(remedy.ece["how"])
            yield f"{_ANSWERS[remedy.outcome]}: {method} takes its ECE {change}."
            if left := remedy.left:
                what = words.described(left["metric"], None)
                yield f"That leaves its {what} at {figure(left)} {words.place(left)}."

    def _studies(self) -> Iterator[str]:
        view = self._view
        rows = self._shown.own(view.judged(view.of(*_OF_STUDIES, "drift_growing", "drift_trend")))
        is_one_run = pl.col("metric").str.starts_with("pass_") & (pl.col("param") == 1)
        last = {row["metric"]: row for row in rows.filter(~is_one_run).sort("param").to_dicts()}
        if last and len(view.worst_first) > 1:
            yield f"These are of {self._shown.who}."
        for metric, text in _OF_STUDIES.items():
            if row := last.get(metric):
                yield text.format(percent(row["value"]), row["param"])
        if (growing := last.get("drift_growing")) and (trend := last.get("drift_trend")):
            grows = f"grows by {points(trend['value'])} a turn"
            course = grows if growing["value"] else "is not shown to grow"
            yield f"Within a conversation, the distance between confidence and accuracy {course}."

    def _next_steps(self, verdict: str) -> Iterator[str]:
        view, shown, remedy = self._view, self._shown, self._shown.remedy
        judged = set(view.gates.filter("binding", who=shown.who)["how"]) - {words.AS_IT_IS}
        if verdict == "pass" and judged:
            yield f"Serve it as it was gated, with {words.method(min(judged))}."
        elif verdict != "pass" and remedy and remedy.outcome == "mends":
            how = remedy.ece["how"]
            yield f"Serve it with {words.method(how)}: calsweep apply or calsweep.calibrator."
            if view.is_gated and how not in judged:
                yield f"If you do, gate it that way, with gate.calibrator={how}."
        elif verdict != "pass" and shown.is_off:
            if shown.slices:
                yield f"Look at the rows {words.place(shown.slices[0].row)}."
            if set(shown.figures["calibrator"]) <= {"none", "fixed", "temperature"}:
                yield "Try other calibrators, with sweep=calibrators."
        elif verdict == "fail":
            yield "Start with the first check above: read the rows that it is about."
        if verdict == "inconclusive":
            yield "More rows can settle the gate. Choose their number first, and run it once."
        if shown.whole and not (len(shown.sliced) or len(shown.discovered)):
            yield (
                "The whole can hide a bad slice: name columns in slices, or search them with "
                "sweep=discover."
            )
        if not view.is_gated:
            rule = (
                "gate.epsilon=0.05" if shown.whole else "'gate.rules=[{metric:accuracy,min:0.8}]'"
            )
            yield f"For a pass or a fail, run again with a bound, such as {rule}."
