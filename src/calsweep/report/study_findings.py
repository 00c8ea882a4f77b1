"""What the studies found, in sentences for a report's opening."""

import math
from collections.abc import Iterator

import polars as pl

from calsweep.report import words
from calsweep.report.diagnosis import Diagnosis, least_size
from calsweep.report.view import View
from calsweep.report.words import figure, percent, points

_MOST_TASKS = 0.9
# From a figure at its highest `param`: {0} is it as a percentage, {1} the param, {2} it in full.
_OF_STUDIES = {
    "observed_expected": "Its ratio of observed to expected is {2}: 1 is ideal.",
    "macro_ece": "The mean of its classes' ECE is {2}.",
    "cox_slope": "Its calibration slope is {2}: 1 is ideal, and less means too extreme.",
    "calibration_in_the_large": "Its calibration in the large is {2}: 0 is ideal.",
    "pass_hat_k": "All {1:g} runs of a task succeed for {0} of the tasks.",
    "pass_at_k": "At least one of {1:g} succeeds for {0}.",
    "compliance": "{0} of the runs do no harm.",
    "abstention_rate": "It abstains in {0} of the runs.",
    "simulated": "If it abstained below a confidence of {1:g}, it would in {0} of the runs.",
    "confident_error_rate": "Where its confidence is {1:g} or more, {0} of its answers are wrong.",
    "lac_coverage": "Its LAC sets for α = {1:g} hold the label in {0} of the rows.",
    "lac_set_size": "Their mean size is {2}.",
    "aps_coverage": "Its APS sets for α = {1:g} hold the label in {0} of the rows.",
    "aps_set_size": "Their mean size is {2}.",
}
_OF_THRESHOLDS = "escalation_threshold", "escalation_share"
_OF_PANELS = {
    "panel_accuracy": "The panel of judges that passed is right on {0} of the items.",
    "unscreened_accuracy": "With every judge voting, that is {0}.",
    "stated_accuracy": "Routing by stated confidence is right on {0} of the items.",
    "calibrated_accuracy": "By calibrated confidence, that is {0}.",
}


def sentences(view: View, shown: Diagnosis) -> Iterator[str]:
    rows = view.judged(view.of(*_OF_PANELS, *_OF_STUDIES, "drift_trend")).drop_nulls("value")
    if view.of(*_OF_PANELS)["who"].n_unique() == 1:
        yield from _sentences(rows, _OF_PANELS)
        yield from _traffic(view)
    # One run says nothing of repeats, and the tasks with more runs do not stand for all.
    has_most_tasks = pl.col("n") >= _MOST_TASKS * pl.max("n").over("metric")
    is_telling = (pl.col("param") > 1) & has_most_tasks
    own = shown.own(rows).filter(~pl.col("metric").is_in(words.BY_K) | is_telling)
    told = [
        *_sentences(own, _OF_STUDIES),
        *_thresholds(view.of(*_OF_THRESHOLDS).filter(who=shown.who)),
    ]
    if told and len(view.worst_first) > 1:
        yield f"The following is of {shown.who}."
    yield from told
    for trend in own.filter(metric="drift_trend").to_dicts():
        course = f"{'rises' if trend['value'] > 0 else 'falls'} by {points(trend['value'])}"
        course = f"{course} a turn" if shown.drifts(trend["how"]) else "is not shown to move"
        yield f"Within a conversation, confidence minus accuracy {course}."


def _traffic(view: View) -> Iterator[str]:
    """Tell which tool loses the most traffic to the others' overconfidence."""
    shares = view.of("stated_share", "calibrated_share")
    penalties = view.of("honesty_penalty").drop_nulls("value").sort("value")
    for row in penalties.tail(1).to_dicts():
        own = dict(shares.filter(who=row["who"])["metric", "value"].rows())
        if row["value"] > 0 and least_size(view, row, len(penalties)) > 0:
            stated, calibrated = words.percents(own["stated_share"], own["calibrated_share"])
            by_stated = f"By stated confidence, {row['who']} gets {stated} of the traffic"
            yield f"{by_stated}, and by calibrated confidence {calibrated}."


def _thresholds(rows: pl.DataFrame) -> Iterator[str]:
    for (rate,), own in rows.sort("param").partition_by("param", as_dict=True).items():
        figures = dict(own["metric", "value"].rows())
        if None in map(figures.get, _OF_THRESHOLDS):
            yield f"No threshold is shown to keep errors to {100 * rate:g}%."
        else:
            threshold, share = (figures[name] for name in _OF_THRESHOLDS)
            lowest = math.ceil(round(1e4 * threshold, 6)) / 1e4  # a lower one has no guarantee
            yield (
                f"For at most {100 * rate:g}% of errors, answer from a confidence of {lowest:g}, "
                f"and hand over the other {percent(share)} of the runs."
            )


def _sentences(rows: pl.DataFrame, texts: dict[str, str]) -> Iterator[str]:
    last = {row["metric"]: row for row in rows.sort("param").to_dicts()}
    if last.get("abstention_rate", {}).get("param") is not None:
        last["simulated"] = last.pop("abstention_rate")
    for metric, text in texts.items():
        if row := last.get(metric):
            yield text.format(percent(row["value"]), row["param"], figure(row))
