"""The sentences that a report opens with."""

import collections
import itertools
from collections.abc import Iterator

import polars as pl

from calsweep.core.errors import counted
from calsweep.core.settings import GateSettings, looks_often
from calsweep.gate.rules import WORSE_BY
from calsweep.io.results.text import Row
from calsweep.report import baseline, changes, study_findings, words
from calsweep.report.diagnosis import Diagnosis, Miscalibration, most_size, uncalibrated
from calsweep.report.left_out import LeftOut
from calsweep.report.remedies import Remedies
from calsweep.report.view import HAS_HIGHEST_PARAM, IS_WHOLE, View, on_an_axis
from calsweep.report.words import figure, percent, points

MOST_SLICES, _MOST_DIGITS = 3, 5
_NEARLY_ALL = 0.9
UNSETTLED = 0.1  # an error that may be above this is no reassurance
_SIDES = {"above": "overconfident", "below": "underconfident", "both": "miscalibrated"}
_SIDES_OF_CLASS_1 = _SIDES | {"above": "overpredicting", "below": "underpredicting"}
_NOT_SHOWN = "not shown to be miscalibrated"
_FLOOR = "'gate.rules=[{metric:accuracy,min:0.8}]'"
_RATIO = "'gate.rules=[{metric:observed_expected,min:0.8,max:1.25}]'"


class Opening:
    """Tells a Diagnosis in words."""

    def __init__(self, view: View) -> None:
        self._view, self.shown = view, Diagnosis(view)
        self.who = self.shown.who  # of several models, the one that the details are of
        self.remedies, self._left_out = Remedies(view, self.shown), LeftOut(view)
        hows = view.gates.filter("binding", who=self.shown.who)["how"]
        self._gated = set(hows) - {words.AS_IT_IS}  # the calibrators that it is judged under
        self._has_changed = self.shown.who in changes.alarms(view)["who"]

    def headline(self) -> str:
        return changes.headline(self._view) or self._left_out.scoped(self._claim())

    def _claim(self) -> str:
        shown, whole = self.shown, self.shown.whole
        if whole is None or whole.row["ci_low"] is None:
            return self._main_figure()
        if len(shown.models) > 1:
            return self._count()
        if whole.side:
            return f"The model is {self._off(whole)}."
        after = words.after(whole.row["how"])
        if shown.slices:
            return f"The model is {self._in_slice(shown.slices[0])}."
        if whole.ece is None:
            return f"The model is not shown to be off on average{after}."
        most = points(whole.ece["ci_high"])
        if self._is_unsettled():
            return f"There are too few rows to tell{after}: its ECE may be up to {most}."
        if self._has_one_bin():
            return f"Nearly all rows share one bin, which can hide any miscalibration{after}."
        return f"No miscalibration is shown{after}, and ECE is at most {most}."

    def findings(self, verdict: str) -> dict[str, str]:
        """Return a paragraph for each topic on which there is something to say."""
        sentences = {
            "Rows left out": self._left_out.sentences(),
            "Over time": changes.sentences(self._view),
            "Over the sweep": self._trend(),
            "How far off": self._how_far(),
            "The judge": self._judge(),
            "Where": self._where(),
            "Can a calibrator fix it?": self._remedy(),
            "Where calibration does harm": self.remedies.harm_sentences(),
            "Against the baseline": baseline.sentences(self._view),
            "Also measured": study_findings.sentences(self._view, self.shown),
            "What to do next": self._next_steps(verdict),
        }
        texts = {topic: " ".join(some) for topic, some in sentences.items()}
        return {topic: text for topic, text in texts.items() if text}

    def _is_of_class_1(self, row: Row) -> bool:
        return bool(self._view.targets[row["job"]] == "positive")

    def _is_unsettled(self) -> bool:
        ece = self.shown.whole.ece if self.shown.whole and not self.shown.is_off else None
        if ece is None:
            return False
        # An error of a point is small beside a rate of a half, and large beside one of 1%.
        stated = self._mean_confidence(ece) or 0.5
        return bool((ece["ci_high"] or 0) > min(UNSETTLED, stated / 2, (1 - stated) / 2))

    def _mean_confidence(self, row: Row) -> float | None:
        rows = self.shown.own(self._view.of(f"{self._view.weighted}confidence"))
        return next(iter(rows.filter(how=row["how"])["value"]), None)

    def _has_one_bin(self) -> bool:
        """Whether the first or the last of equal-width bins has nearly all of the weight."""
        is_an_end = (pl.col("bin") == 0) | (pl.col("bin") == pl.col("bins") - 1)
        is_crowded = pl.col("weight") > _NEARLY_ALL * pl.sum("weight")
        return bool(len(self.shown.bins.filter(is_an_end, is_crowded, scheme="width")))

    def _side(self, one: Miscalibration) -> str:
        return (_SIDES_OF_CLASS_1 if self._is_of_class_1(one.row) else _SIDES)[one.side or "both"]

    def _off(self, one: Miscalibration) -> str:
        state = f"{self._side(one)} by {points(one.size)}" if one.side else _NOT_SHOWN
        return state + words.after(one.row["how"])

    def _in_slice(self, one: Miscalibration) -> str:
        return f"{self._off(one)} {words.place(one.row)}"

    def _stated(self, confidence: float, outcome: float, row: Row) -> str:
        said, seen = words.percents(confidence, min(max(0, round(outcome, 9)), 1))
        if self._is_of_class_1(row):
            return f"it predicts {said}, and {seen} are positive"
        return f"it is {said} sure, and right {seen} of the time"

    def _count(self) -> str:
        models = self.shown.models.values()
        off = [model for model in models if model.side]
        after = after_all([model.row for model in models])
        if not off:
            return f"None of {len(models):,} models is shown to be miscalibrated overall{after}."
        side, *others = set(map(self._side, off))
        verb, reach = ("is", "by") if len(off) == 1 else ("are", "by up to")
        state = f"{verb} {_SIDES['both'] if others else side}{after}, {reach}"
        return f"{len(off):,} of {len(models):,} models {state} {points(max(m.size for m in off))}."

    def _main_figure(self) -> str:
        """State the headline metric, where there is no gap or ECE with an interval to judge by."""
        view = self._view
        rows = uncalibrated(view.of(view.headline)).drop_nulls("value")
        rows = rows.filter(HAS_HIGHEST_PARAM).sort("value")
        if rows.is_empty():
            return f"The {words.spelled(view.headline)} is undefined."
        first, is_accuracy = rows.row(0, named=True), view.headline == "accuracy"
        ends = (words.percents if is_accuracy else words.numbers_apart)(*rows["value"][[0, -1]])
        span = " to ".join(dict.fromkeys(ends))
        what = words.described(view.headline, first["param"]) + words.after(first["how"])
        whose = "The model's" if len(rows) == 1 else f"Over {len(rows):,} models,"
        return f"{whose} {what} is {span}."

    def _trend(self) -> Iterator[str]:
        """Tell how the headline metric moves over the sweep. Only models that were run at every
        value count, so that none moves a mean by its absence."""
        view = self._view
        if not view.sweep_key:
            return
        column, rows = view.keys[view.sweep_key], uncalibrated(view.of(view.headline))
        others = pl.struct("param", *(key for key in view.keys.values() if key != column))
        rows = rows.filter(HAS_HIGHEST_PARAM).drop_nulls([column, "value"])
        rows = rows.filter(pl.n_unique(column).over(others) == pl.n_unique(column))
        means = dict(rows.group_by(x=column).agg(pl.mean("value")).sort("x").rows())
        if len(means) < 2:
            return
        first, *between, last = means
        digits = min(words.digits_apart(means[first], means[last]), _MOST_DIGITS)
        at = {x: f"{mean:.{digits}f} at {view.sweep_key}={x}" for x, mean in means.items()}
        what = words.capitalised(words.described(view.headline, rows["param"][0]))
        each = len(rows) // len(means)
        averaged = f", as a mean of {each:,} models" if each > 1 else ""
        yield f"{what} goes from {at[first]} to {at[last]}{averaged}."
        ends = rows.filter(pl.col(column) == last)["value"].sort()
        if each > 1:
            yield "They end between {} and {}.".format(*words.numbers_apart(ends[0], ends[-1]))
        at_the_ends = round(means[first], digits), round(means[last], digits)
        for name, pick in ("lowest", min), ("highest", max):
            extreme = pick(means, key=means.__getitem__)
            if extreme in between and round(means[extreme], digits) not in at_the_ends:
                yield f"Its {name} is {at[extreme]}."

    def _how_far(self) -> Iterator[str]:
        view, shown, whole = self._view, self.shown, self.shown.whole
        if whole is None:
            return
        sides = collections.Counter(self._side(one) for one in shown.models.values() if one.side)
        if len(sides) > 1 or (sides and view.is_gated and len(shown.models) > 1):
            parts = [f"{n:,} {'is' if n == 1 else 'are'} {side}" for side, n in sides.most_common()]
            yield f"Of the {len(shown.models):,} models, {' and '.join(parts)}."
        if whole.row["ci_low"] is None:
            if len(view.worst_first) > 1:
                yield f"The details are of {self.who}."
        elif len(view.worst_first) > 1:
            yield f"The details are of {self.who}, which overall is {self._off(whole)}."
        elif view.is_gated:  # the headline is then the gate's
            is_before = self._gated and whole.row["how"] == words.AS_IT_IS
            lead = "Before calibration" if is_before else "Overall"
            yield f"{lead}, the model is {self._off(whole)}."
        row = whole.ece or whole.row
        if whole.gap and (stated := self._mean_confidence(row)) is not None:
            lead = "On average"
            for rate in shown.own(view.logged_abstentions()).to_dicts():
                is_credited = view.configs[row["job"]]["abstention"].get("credit_handoffs")
                lead = "With its hand-offs," if is_credited else "With its withheld answers,"
                lead = "Where it has an answer," if rate["n"] > row["n"] else lead
            yield f"{lead} {self._stated(stated, stated - whole.gap['value'], row)}."
        if whole.side == "both" and whole.gap and whole.least > most_size(view, whole.gap):
            yield "Its errors go both ways, and partly cancel in the mean."
        what = words.spelled(row["metric"]) + words.after(row["how"])
        yield f"Its {what} is {figure(row)}, on {counted(row['n'], 'row')}."
        if row["ci_low"] is None:
            yield "With no intervals, nothing shows whether that is more than noise."

    def _judge(self) -> Iterator[str]:
        rows = self.shown.own(self._view.of("true_labels", "judge_agreement", "labels_saved"))
        figures = {row["metric"]: row for row in uncalibrated(rows).to_dicts()}
        if agreement := figures.get("judge_agreement"):
            labels = counted(int(figures["true_labels"]["value"]), "true label")
            lead = f"For {self.shown.who}, the" if len(self._view.worst_first) > 1 else "The"
            yield f"{lead} judge agrees with {percent(agreement['value'])} of {labels}."
            yield "The figures allow for its errors."
        if (saved := figures.get("labels_saved")) and saved["value"] >= 1:
            yield f"Its verdicts are worth about {counted(round(saved['value']), 'more label')}."

    def _where(self) -> Iterator[str]:
        view, shown = self._view, self.shown
        if worst := list(map(self._in_slice, shown.slices[:MOST_SLICES])):
            yield f"It is {'; '.join(worst)}."
            if more := len(shown.slices) - len(worst):
                yield f"That leaves out {counted(more, 'more slice')} of this kind."
        elif shown.sliced["ci_low"].count() or len(shown.discovered):
            yield "No slice is shown to be further off than the model is overall."
        if row := shown.worst_bin():
            mass = "weight" if view.configs[row["job"]]["data"]["weight"] else "rows"
            share = f"{percent(row['weight'] / shown.bins['weight'].sum())} of the {mass}"
            span = f"from {percent(row['low'])} to {percent(row['high'])}"
            stated = self._stated(row["confidence"], row["accuracy"], row)
            yield f"At confidences {span}, which have {share}, {stated}."

    def _remedy(self) -> Iterator[str]:
        if not self._has_changed:  # a fit spans all periods
            yield from self.remedies.sentences()

    def _next_steps(self, verdict: str) -> Iterator[str]:
        view, shown = self._view, self.shown
        if self._left_out.are_most:
            yield "Find out why most rows have no score."
        elif self._has_changed:
            joined = (one for one in view.configs.values() if one["data"].get("labels_path"))
            if any(one.get("monitor", {}).get("settle") == "0d" for one in joined):
                yield "If labels take time to arrive, set monitor.settle: the first are biased."
            yield "Find the cause. Once it is fixed, set monitor.since to the day after."
        elif verdict != "pass":
            yield from self._against_serving()
            yield from self._fixing(verdict)
        elif self._gated and len(view.bins):
            yield f"Serve it as it was gated, with {words.method(min(self._gated))}."
        open_checks = view.gates.filter("binding", verdict="inconclusive")
        margins = open_checks.filter(rule=WORSE_BY)
        if len(open_checks.filter(metric="random_labels")):
            yield "Label rows that calsweep audit draws, or give each label's propensity."
            return
        if verdict == "inconclusive" and margins["value"].has_nulls():
            yield "Check that it has the same slices as the baseline."
            if any(config.get("slice_bins") for config in view.configs.values()):
                yield "Give slice_bins as edges, as quantiles differ between files."
        elif verdict == "inconclusive" and margins["rows_needed"].has_nulls():
            yield "Check that it was scored on every row that the baseline was."
        elif verdict == "inconclusive" or (self._is_unsettled() and not view.is_gated):
            what = "true labels" if len(view.of("true_labels")) else "rows"
            gates = ((GateSettings(**one["gate"]), one["studies"]) for one in view.configs.values())
            yield f"More {what} can settle it."
            if not all(itertools.starmap(looks_often, gates)):
                yield "Choose their number first, and run it once."
        if shown.whole and shown.whole.row["ci_low"] is None:
            yield "For intervals, run again with bootstrap.resamples=1000."
            return
        yield from self._without_none()
        if shown.whole and not (len(shown.sliced) or len(shown.discovered)):
            yield (
                "An average can hide a bad slice: name columns in slices, or search them with "
                "sweep=discover."
            )
        if dated := [key for key, own in view.keys.items() if _are_dates(view.metrics[own])]:
            yield f"If this is one model over time, add studies=monitor data.time={dated[0]}."
        if not view.is_gated:
            rule = "gate.epsilon=0.05" if len(view.bins) else _FLOOR
            rule = _RATIO if len(view.of("observed_expected")) else rule
            yield f"For a pass or a fail, run again with a bound, such as {rule}."

    def _without_none(self) -> Iterator[str]:
        if "none" not in self._view.of(self._view.headline)["calibrator"]:
            yield "To see the model as it is, add none to calibrators."

    def _against_serving(self) -> Iterator[str]:
        """Warn if the calibrator to serve (the gate's, or else temperature scaling) does harm."""
        how = min(self._gated, default="temperature")
        harmed = self.remedies.harms.filter(IS_WHOLE, how=how)["who"].to_list()
        if harmed:
            whom = words.series(harmed[:MOST_SLICES]) if len(self._view.worst_first) > 1 else "it"
            yield (
                f"Do not serve {whom} with {words.method(how)}. Check that the fit rows are from "
                "the same model, and like the evaluated ones."
            )

    def _fixing(self, verdict: str) -> Iterator[str]:
        """Advise on a fix. A calibrator is offered for a gate only if it would pass every rule."""
        view, shown, remedy = self._view, self.shown, self.remedies.best
        good = ("fixes", "helps", "partly") if view.is_gated else ("fixes", "helps")
        how = remedy.after["how"] if remedy and remedy.outcome in good else None
        how = None if how and (self.remedies.does_harm(how) or shown.drifts(how)) else how
        would_be = shown.verdict_under(how) if how and how not in self._gated else None
        if how and (not view.is_gated or would_be == "pass"):
            whom = self.who if len(view.worst_first) > 1 else "it"
            ways = f"calsweep apply --calibrator {how}, or calsweep.calibrator"
            yield f"Serve {whom} with {words.method(how)}: {ways}."
            if view.is_gated:
                yield f"If you do, gate it that way, with gate.calibrator={how}."
            return
        if how and would_be == "inconclusive" and verdict == "fail":
            yield f"With {words.method(how)}, no check would fail, but some would be inconclusive."
            yield f"To see which, run again with gate.calibrator={how}."
            return
        if remedy and remedy.outcome == "degenerate":
            yield "Check that the labels belong to these predictions, and number the classes alike."
            yield "If they do, fit on more rows, or try sweep=calibrators."
            return
        if verdict == "fail":
            yield "Start with the first check above, and read the rows that it is about."
        if not shown.is_off or (remedy and remedy.outcome in ("fixes", "helps")):
            return
        left = remedy.left if remedy and remedy.left is not remedy.after else None
        if shown.drifts(words.AS_IT_IS):
            yield "Look for the cause of the drift, as a calibrator does not see the turn."
        elif worst := left or (shown.slices[0].row if shown.slices else None):
            if verdict != "fail":
                yield f"Look at the rows {words.place(worst)}."
            config, by = view.configs[worst["job"]], worst["slice_by"]
            if [by] in config["slices"] and by not in config.get("slice_bins", {}):
                yield f"To fit a calibrator for each {by}, add that to data.by."
        elif set(shown.figures["calibrator"]) <= {"none", "fixed", "temperature", "platt"}:
            yield "To try other calibrators, add sweep=calibrators."


def after_all(rows: list[Row]) -> str:
    """Say that some models' figures are of calibrated predictions, if any are."""
    first, *others = {row["how"] for row in rows}
    return " after calibration" if others else words.after(first)


def _are_dates(values: pl.Series) -> bool:
    return (
        not values.dtype.is_numeric() and values.n_unique() > 1 and on_an_axis(values) is not None
    )
