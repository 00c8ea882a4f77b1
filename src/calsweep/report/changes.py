"""What the study `monitor` found, in words."""

from collections.abc import Iterator

import polars as pl

from calsweep.core.errors import counted
from calsweep.io.results.periods import alarms_in
from calsweep.io.results.schema import JUDGED
from calsweep.io.results.text import Row
from calsweep.report import words
from calsweep.report.view import View

_MOST_TOLD = 4


def periods_as_judged(view: View) -> pl.DataFrame:
    """Select the periods under the gate's calibrator, or else the first, the worst model first."""
    return view.judged(view.of(table=view.periods, sliced=True, with_periods=True))


def alarms(view: View) -> pl.DataFrame:
    """List the stretches that are off, with `who` and `how`. Those that last come first."""
    periods, model = periods_as_judged(view), ["job", *view.keys.values()]
    names = periods.select(*model, "who", "how").unique()
    found = alarms_in(periods).join(names, model, nulls_equal=True, maintain_order="left")
    return found.sort(pl.col("until").is_not_null(), maintain_order=True)


def headline(view: View) -> str | None:
    """Say that calibration has changed, if there is an alarm. A change that lasts comes first."""
    found, models = alarms(view), len(view.worst_first)
    if found.is_empty():
        return None
    if models > 1:
        return f"{found['who'].n_unique():,} of {models:,} models have raised an alarm."
    return f"Calibration{_course(found.row(0, named=True))}."


def _course(alarm: Row) -> str:
    """Tell where and when, as the end of a sentence on calibration."""
    within, after = alarm["within"], words.after(alarm["how"])
    place = "where {} is {}".format(*within.split("=", 1)) if within else "overall"
    start = f"the start, {alarm['since']}" if alarm["is_first"] else f"about {alarm['since']}"
    if alarm["until"]:
        return f"{after} was off {place} from {start} to about {alarm['until']}"
    if alarm["is_first"]:
        return f"{after} has been off {place} from {start}"
    return f"{after} has changed {place}, since {start}"


def sentences(view: View) -> Iterator[str]:
    flags = periods_as_judged(view).filter(pl.col("within").is_null(), metric=JUDGED)
    if flags.is_empty():
        return
    judged, shown = (flags.filter(value=value)["period"].unique().sort() for value in (1, 0))
    found = alarms(view)
    for alarm in found.head(_MOST_TOLD).to_dicts():
        whose = f"For {alarm['who']}, calibration" if len(view.worst_first) > 1 else "Calibration"
        yield f"{whose}{_course(alarm)}."
        if alarm["raised"]:
            yield f"The alarm was raised on {alarm['raised']}."
    if len(found) > _MOST_TOLD:
        yield f"That leaves out {counted(len(found) - _MOST_TOLD, 'more change')}."
    lead = "The figures are of" if len(found) else "No alarm was raised in"
    yield f"{lead} {counted(len(judged), 'period')}, from {judged[0]} to {judged[-1]}."
    if len(shown):
        yield f"Shown over time, and not judged: {counted(len(shown), 'more period')}."
