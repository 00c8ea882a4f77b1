"""A log over time: each period's figures, and an alarm when calibration has changed."""

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from calsweep.core.arrays import Floats, Indices, Mask
from calsweep.core.calendar import Length, Schedule, in_iso_form
from calsweep.core.errors import listing, require
from calsweep.core.fold import fold
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, Keep, Needs, Traits
from calsweep.core.settings import Config
from calsweep.data.keys.slices import Slice
from calsweep.gate.rules import Rule, Ruling, rules_of
from calsweep.io.results.schema import ALARM, CHANGED, JUDGED, WHOLE
from calsweep.stats.binning import all_cuts
from calsweep.stats.figures import Figures
from calsweep.stats.metrics import METRICS, compute
from calsweep.stats.metrics.estimate import Draws, Metric, MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.means import Means
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.bins import Bins, width_tally
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator
from calsweep.studies.change import Change, find_change
from calsweep.studies.series import Series
from calsweep.studies.severity import Severity
from calsweep.studies.study import Column, Measured, Study, setting
from calsweep.studies.tail import Tail

_USUAL_TOLERANCE = 0.02
_OF_A_RATE = 0.5  # the greatest default tolerance, so that a rate which doubles is well beyond it
_USUAL_BINS = 15
# The figures that a gate can resample by period, beside the user's own.
BY_PERIOD = {*METRICS, *Tail.metrics, *Severity.metrics, ALARM} - {"classwise_ece"}


class Monitoring(Study):
    name = "monitor"

    @dataclass(frozen=True)
    class Settings:
        period: str = setting("1d", "of the figures and the alarm: such as 1h, 1d, 1w or 1mo")
        tolerance: float | None = setting(
            None, "the ECE that raises no alarm; null is gate.epsilon or 0.02, less for rare events"
        )
        settle: str = setting(
            "0d", "how long labels take: the newest periods are shown, not judged"
        )
        since: str | None = setting(None, "a date before which the same holds, as after a fix")

    columns: ClassVar = {"time": Column(None, "a date or timestamp")}
    metrics: ClassVar = {ALARM: Traits(of_calibration=True, is_flag=True)}
    highlights = (ALARM,)
    flag = "change"

    @classmethod
    def needs(cls, config: Config) -> Needs:
        settings, column = cls.settings_in(config), getattr(config.data, "time", None)
        period, settle = (
            Length.read(getattr(settings, key), f"monitor.{key}") for key in ("period", "settle")
        )
        ruled = {rule.metric for rule in rules_of(config.gate)} - {ALARM}
        are_summed = all(name in METRICS and _is_summed(METRICS[name]) for name in ruled)
        is_summed = are_summed and "mass" not in config.binning.scheme
        return Needs(
            offers=(CONFIDENCE,),
            keep=Keep.ROWS if ruled and config.looks_often() and not is_summed else Keep.SUMS,
            whole_source=True,
            schedule=Schedule(str(column), period, settle, settings.since),
            required=("time",),
            metrics=("gap", "ece"),
        )

    @classmethod
    def check_settings(cls, config: Config) -> None:
        settings, schedule = cls.settings_in(config), cls.needs(config).schedule
        assert schedule
        require(schedule.period.count, "monitor.period", "be above 0")
        require(0 <= (settings.tolerance or 0) < 1, "monitor.tolerance", "lie from 0 up to 1")
        is_date = settings.since is None or in_iso_form(settings.since)
        require(is_date, "monitor.since", "be a date, such as 2026-03-01")
        has_edges = {"width", "logit"} & set(config.binning.scheme)
        require(has_edges, "binning.scheme", "include width or logit, for the study monitor")
        others = {
            "slice_bins": config.slice_bins,
            "compare.reference": config.compare.reference,
            "data.by": config.data.by,
        }
        for key, columns in others.items():
            require(
                schedule.column not in columns, key, "not have data.time, which monitor.period cuts"
            )

    @classmethod
    def alarms(cls, plan: Plan) -> list[Rule]:
        return [Rule(ALARM, "max", 0)] if plan.bootstrap.resamples else []

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        assert self.plan.periods
        self._periods, self._view = self.plan.periods, summary.by_period
        ceilings = (
            rule.bound
            for rule in self.plan.gate.rules
            if rule.is_ece_ceiling and WHOLE in (rule.slices or [WHOLE])
        )
        self._ceiling = min(ceilings, default=_USUAL_TOLERANCE)
        self._metrics = {name: one for name, one in self.plan.metrics.items() if _is_summed(one)}

    def conclude(self) -> Iterator[Measured]:
        self._say_what_is_left_out()
        yield from self._if_labels_have_stopped()
        runs = list(self._view.runs())
        is_serial = self.plan.device.type != "cpu" or len(runs) < 4
        workers = 1 if is_serial else torch.get_num_threads()
        yield from fold([iter(runs)], self._of_run, workers) or []
        tolerances = list(map(self._tolerance, self.plan.slicings[0].slices))
        for slicing in self.plan.slicings:
            for where in slicing.slices:
                yield from self._of_slice(where, tolerances[where.model])

    def _say_what_is_left_out(self) -> None:
        if others := [name for name in self.plan.metrics if name not in self._metrics]:
            self.monitor.notes.append(
                f"Single periods have no {listing(others)}, as those are no sums of scores."
            )
        if len(self._periods) == 1:
            self.monitor.warn(
                "All rows are of one period. If each file is one, give their folder as PATH, in "
                "place of a pattern, which makes each a model of its own."
            )

    def _if_labels_have_stopped(self) -> Iterator[Ruling]:
        """Hold up the gate if the last settled periods have gone unscored for longer than ever."""
        calendar, periods = self.plan.evaluated.reader.calendar, self._periods
        assert calendar
        scored = periods.ordinals[periods.is_judged]
        unusual = max(2, np.diff(scored).max(initial=0))
        if calendar.last_settled is None or calendar.last_settled - scored[-1] < unusual:
            return
        last, due = periods.length.names([scored[-1], calendar.last_settled])
        self.monitor.warn(
            f"No row after {last} has been scored, though labels are due up to {due}. So no gate "
            "passes. Check that they still arrive, or raise monitor.settle."
        )
        for whole in self.plan.slicings[0].slices if self.plan.gate.is_set else ():
            yield Ruling(whole, Rule("recent_labels", "min", 1), "inconclusive")

    def _tolerance(self, whole: Slice) -> float:
        """Choose a model's tolerance. The default suits the rate of events that it predicts."""
        if self.settings.tolerance is not None:
            return float(self.settings.tolerance)
        calibrators = self.summary.calibrators_of(whole.model)
        if not (calibrators and self.summary.rows_in(whole)):
            return self._ceiling
        totals = Means(self.summary.of(whole), calibrators[0]).observed
        tolerance = float(_OF_A_RATE * totals.confidence / totals.weight)
        if tolerance < self._ceiling:
            whose = self.plan.models.describe(whole.model)
            self.monitor.notes.append(
                f"Events{whose} are rare, so the alarm's tolerance is {tolerance:.2g}."
            )
        return min(tolerance, self._ceiling)

    def _of_run(self, run: Sequence[Slice]) -> list[Figures]:
        """Measure consecutive periods at once."""
        part, bootstrap = self._view.of(run), self._periods.bootstrap
        few_buckets = float(bootstrap.stretch(bootstrap.buckets))
        figures, where = [], self._after_the_slices(run)
        for place, calibrator in enumerate(self._view.calibrators_of(run[0].model)):
            values: MetricValues = {}
            for _, _, of_view in compute.by_view(part, calibrator, self._metrics, joint=True):
                values |= {key: value.widened(few_buckets) for key, value in of_view.items()}
            # The draws of all periods would not fit in memory.
            estimates = {key: value.without_draws(bootstrap.level) for key, value in values.items()}
            figures.append(
                Figures(where, calibrator, estimates, part.sample, place=place, is_of_periods=True)
            )
        return figures

    def _after_the_slices(self, slices: Sequence[Slice]) -> list[Slice]:
        """Renumber periods' slices, so that they follow the job's own in the tables."""
        return [where._replace(slicing=where.slicing + len(self.plan.slicings)) for where in slices]

    def _of_slice(self, where: Slice, tolerance: float) -> Iterator[Figures]:
        """Yield a slice's alarm under each calibrator, and what that means for each period."""
        every = self._periods.of(where)
        part = self._view.of(every)
        rows = part.sample.rows
        if not len(filled := np.flatnonzero(rows)):
            return
        is_judged = self._periods.is_judged[filled]
        shown = self._after_the_slices([every[at] for at in filled])
        is_watched = is_judged.any() and where.by not in self.plan.slicings_by_truth
        family = self._families[where.model, where.is_whole]
        for place, calibrator in enumerate(self.summary.calibrators_of(where.model)):
            flags = {JUDGED: is_judged.astype(float)}
            if is_watched:
                series = self._series(part, filled[is_judged], calibrator)
                change = find_change(series, tolerance, self._periods.length.days, family)
                flags |= _flags_of(change, is_judged)
                yield self._alarm(where, calibrator, place, bool(change))
            values = {
                MetricKey(name): MetricValue(flags[name], rows=rows[filled]) for name in flags
            }
            yield Figures(shown, calibrator, values, place=place, is_of_periods=True)

    def _alarm(self, where: Slice, calibrator: Calibrator, place: int, is_raised: bool) -> Figures:
        resamples, flag = self.plan.bootstrap.resamples, float(is_raised)
        draws = Draws(*np.full((3, resamples), flag)) if resamples else None
        value = MetricValue(flag, draws, (0, 1)).exposed(0)  # the rules weigh any missing rows
        sample = self.summary.of(where).sample
        return Figures(where, calibrator, {MetricKey(ALARM): value}, sample, place=place)

    def _series(self, part: SliceView, judged: Indices, calibrator: Calibrator) -> Series:
        """Sum a slice's judged periods between the cuts of each scheme's usual binning."""
        binnings = self.plan.widths(calibrator)
        usual = min((one.bins for one in binnings), key=lambda bins: abs(bins - _USUAL_BINS))
        cuts = all_cuts([one for one in binnings if one.bins == usual])
        sums, sample = width_tally(part, calibrator, cuts).by_bucket[:3, judged], part.sample
        if not sample.is_weighted and (sample.units == sample.rows).all():
            return Series(sums, None)
        lightest = self.plan.evaluated.census.weight_range[0]
        with np.errstate(invalid="ignore"):  # in periods with no rows
            return Series(sums, (lightest, sample.row_weight[judged], sample.unit_weight[judged]))

    @functools.cached_property
    def _families(self) -> collections.Counter[tuple[int, bool]]:
        """Count the series that share a chance of a false alarm: a model's whole, or its slices."""
        return collections.Counter((one.model, one.is_whole) for one in self.summary.slices())


def _flags_of(change: Change | None, is_judged: Mask) -> dict[str, Floats]:
    """Give each period's flags, which are NaN for one that is not judged."""
    changed, raised = np.where([is_judged, is_judged], 0, np.nan)
    if change:
        changed[is_judged] = change.is_changed
        raised[np.flatnonzero(is_judged)[change.raised :]] = 1
    return {CHANGED: changed, ALARM: raised}


def _is_summed(metric: Metric[Any]) -> bool:
    return metric.statistic in (Means, Bins)
