"""A job's summary, slice by slice."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats, Indices, Mask, Units
from calsweep.data.keys.slices import Slice, slices_of
from calsweep.io.read.columns import order_by_code
from calsweep.stats.account import Account
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import RowSample, Sample, SlicingSizes, Tally, Which, is_mixed
from calsweep.stats.summary import Summary
from calsweep.stats.summary.rows import NONE, Calibrator, Rows, Scored
from calsweep.stats.summary.sums import Sums

_REPLICATES_AT_ONCE = 1 << 20  # slices × bins × resamples, so that they stay in the CPU's cache


class SummaryView:
    has_sums = True  # of the rows that its slices have

    def __init__(
        self,
        plan: Plan,
        summary: Summary,
        account: Account,
        fitted: Mask,
        fit_rows: Rows | None,
        learned: Mapping[str, Any] | None = None,
    ) -> None:
        """View a summary. `fitted` marks the models with calibrators, which need enough units."""
        self.account = account
        self.learned = learned or {}  # by study: see Study.learn
        self.plan, self.summary, self.fitted, self.fit_rows = plan, summary, fitted, fit_rows
        self.sizes = [SlicingSizes(s.sizes, plan.is_weighted) for s in summary.slicings.values()]
        self._orders: dict[int, tuple[Indices, Indices]] = {}
        # The models whose true labels are plainly no random draw of a judge's rows, and why.
        self.biased: dict[int, str] = {}
        self.may_hide_errors = False  # if it has rare events, and no bins of log-odds for them

    def calibrators_of(self, model: int) -> list[Calibrator]:
        return [c for c in self.plan.calibrators if self.fitted[model] or not c.is_fitted]

    def rows_in(self, where: Slice) -> int:
        return int(self.summary.slicings[where.slicing].sizes.rows[where.code])

    def slices(self) -> Iterator[Slice]:
        """Yield the slices that have rows, in the order of the tables."""
        every = (where for slicing in self.plan.slicings for where in slicing.slices)
        return filter(self.rows_in, every)

    def runs(self) -> Iterator[list[Slice]]:
        """Yield the slices that have rows, in runs that can be measured at once."""
        bootstrap, bins = self.plan.bootstrap, sum(self.plan.binning.bins)
        most = max(1, _REPLICATES_AT_ONCE // (max(bins, 16) * max(bootstrap.resamples, 256)))
        is_bare = self.plan.evaluated.reader.gives_no_confidence

        def alike(numbered: tuple[int, Slice]) -> object:
            number, where = numbered
            of_model = self.fitted[where.model], is_bare[where.model]
            return where.slicing, where.code - number, where.code // most, of_model

        for _, run in itertools.groupby(enumerate(self.slices()), alike):
            if bootstrap.is_exact or self.plan.has_judge:
                yield from ([where] for _, where in run)
            else:
                yield [where for _, where in run]

    @functools.cached_property
    def all_rows(self) -> Rows:
        """Every row, also those with no outcome or a bad prediction. The plan must keep rows."""
        self.summary.rows[:] = [Rows.joined(self.summary.rows)]
        return self.summary.rows[0]

    @functools.cached_property
    def rows(self) -> Rows:
        """The evaluated rows."""
        every, is_scored = self.all_rows, self.all_rows.is_scored
        return every if is_scored.all() else every.renumbered(is_scored)

    @functools.cached_property
    def places(self) -> Indices:
        """Where each of `rows` is among `all_rows`."""
        return np.flatnonzero(self.all_rows.is_scored)

    @functools.cached_property
    def blanks(self) -> dict[Slice, Rows]:
        """By slice, the rows that abstained or went unanswered, and have no score."""
        rows = self.all_rows[np.flatnonzero(self.all_rows.keys.is_blank)]
        return {where: rows[members] for where, members in slices_of(rows.keys, self.plan.slicings)}

    @functools.cached_property
    def graded(self) -> dict[Slice, Rows]:
        """By slice, the rows that a judge has graded, with a true label or without."""
        rows = self.all_rows[np.flatnonzero(self.all_rows.is_valid)]
        return {where: rows[members] for where, members in slices_of(rows.keys, self.plan.slicings)}

    @functools.cached_property
    def strata(self) -> dict[str, "SummaryView"]:
        """Under data.judge, a view of each stratum that has rows."""
        return {
            name: SummaryView(self.plan, part, self.account, self.fitted, None)
            for name, part in self.summary.strata.items()
        }

    def rows_of(self, where: Slice) -> Rows:
        size = len(self.plan.slicings[where.slicing])
        if size == 1:
            return self.rows
        if where.slicing not in self._orders:
            codes = self.rows.keys.slice_codes(where.slicing)
            self._orders[where.slicing] = order_by_code(codes, size)
        order, bounds = self._orders[where.slicing]
        return self.rows[order[bounds[where.code] : bounds[where.code + 1]]]

    def of(self, where: Slice | Sequence[Slice], bootstrap: Bootstrap | None = None) -> "SliceView":
        if bootstrap and bootstrap.resamples_periods and not self.plan.keeps.rows:
            return SliceView(self._in_buckets_of_periods, where, bootstrap)
        return SliceView(self, where, bootstrap or self.plan.bootstrap)

    @functools.cached_property
    def _in_buckets_of_periods(self) -> "SummaryView":
        assert self.plan.periods
        assert self.summary.periods
        summary = self.plan.periods.resampled_whole(self.summary.periods)
        return SummaryView(self.plan, summary, self.account, self.fitted, None)

    @functools.cached_property
    def by_period(self) -> "SummaryView":
        """View the slices of `plan.periods`, which have only sums."""
        periods, summary = self.plan.periods, self.summary.periods
        assert periods
        assert summary
        schemes = [scheme for scheme in self.plan.binning.scheme if scheme != "mass"]
        plan = dataclasses.replace(
            self.plan,
            slicings=periods.slicings,
            bootstrap=periods.bootstrap,
            binning=dataclasses.replace(self.plan.binning, scheme=schemes),
        )
        return SummaryView(plan, summary, self.account, self.fitted, None)

    def effective_periods(self, where: Slice) -> float:
        """Count the judged periods of a slice, with uneven ones as fewer: (ΣW)²/ΣW²."""
        assert self.plan.periods
        assert self.summary.periods
        weights = self.plan.periods.weights_in(self.summary.periods, where.slicing)
        own = weights[where.code if where.slicing else where.model]
        return float(own.sum() ** 2 / (own @ own)) if own.any() else 0


class SliceView:
    """One slice of a summary, or consecutive ones of a slicing that are measured at once."""

    def __init__(
        self,
        summary: SummaryView,
        where: Slice | Sequence[Slice],
        bootstrap: Bootstrap,
        rows: Rows | None = None,
    ) -> None:
        """View these slices. `rows`, if given, replace the slice's own."""
        self.summary, self.plan, self.bootstrap, self._rows = summary, summary.plan, bootstrap, rows
        self.where, self.slice = where, where if isinstance(where, Slice) else where[0]
        first = self.slice.code
        self._which: Which = first if isinstance(where, Slice) else slice(first, first + len(where))
        self.stored = summary.summary.slicings[self.slice.slicing]
        self.has_other_rows = rows is not None
        needs_rows = bootstrap.is_exact or (bootstrap.resamples_periods and self.plan.keeps.rows)
        self.is_summed = rows is None and summary.has_sums and not needs_rows
        # In a comparison, where an answer may face a blank: the rows that accuracy is of.
        self._attempted: SliceView | None = None
        self.cache: dict[object, Any] = {}  # for what several metrics and studies share

    @property
    def models(self) -> Indices:
        """Each slice's model, in the shape of its sample's sizes."""
        where = self.where
        return np.array(where.model if isinstance(where, Slice) else [one.model for one in where])

    def with_rows(self, rows: Rows) -> "SliceView":
        return SliceView(self.summary, self.slice, self.bootstrap, rows)

    def subset(self, chosen: Mask) -> "SliceView":
        """View the chosen ones of its `graded` rows."""
        return self if chosen.all() else self._with_graded(self.graded[chosen])

    def compared_on(self, chosen: Mask, attempted: Units) -> "SliceView":
        """View only the chosen rows as graded, and these units' rows and blanks as attempts."""
        part, graded = self._with_graded(self.graded[chosen]), self.graded
        part._attempted = self._with_graded(graded[np.isin(graded.keys.unit, attempted)])
        part._attempted.blanks = self.blanks[np.isin(self.blanks.keys.unit, attempted)]
        return part

    def _with_graded(self, graded: Rows) -> "SliceView":
        part = self.with_rows(graded[graded.is_scored] if self.plan.has_judge else graded)
        part.graded = graded
        return part

    @functools.cached_property
    def graded(self) -> Rows:
        """Its rows with an outcome, even if that is only a judge's verdict."""
        has_more = self.plan.has_judge and not self.has_other_rows
        return self.summary.graded[self.slice] if has_more else self.rows

    @property
    def attempted(self) -> "SliceView":
        return self._attempted or self

    @functools.cached_property
    def blanks(self) -> Rows:
        """Its rows with no score. Their `index` is among the summary's `all_rows`."""
        blanks = self.summary.blanks.get(self.slice)
        return self.summary.all_rows[:0] if blanks is None else blanks

    @functools.cached_property
    def rows(self) -> Rows:
        return self.summary.rows_of(self.slice) if self._rows is None else self._rows

    def scored(self, calibrator: Calibrator) -> Scored:
        return self.rows.scores[calibrator.scored_as]

    @functools.cached_property
    def row_sample(self) -> RowSample:
        sample = RowSample(
            self.bootstrap, self.bootstrap.units_of(self.rows.keys), self.rows.keys.weight
        )
        if self.bootstrap.guards_rows:
            columns, _ = self._declared("means", self.plan.calibrators[0])
            sample.is_mixed = _has_both_outcomes(sample.sum(columns))
        return sample

    @functools.cached_property
    def sample(self) -> Sample:
        if not self.is_summed:
            return self.row_sample
        sample = self.summary.sizes[self.slice.slicing].sample(self._which, self.bootstrap)
        if self.bootstrap.guards_rows:
            means = self.sums("means", self.plan.calibrators[0])
            sample.is_mixed = _has_both_outcomes(sample.tally_of(means, self._which, None, 1))
        return sample

    def sums(self, name: str, calibrator: Calibrator | None) -> Sums:
        return self.stored.sums[name, calibrator and calibrator.scored_as]

    def tally(
        self,
        name: str,
        calibrator: Calibrator | None,
        cells: int = 1,
        merge: Callable[[Any], Any] | None = None,
    ) -> Tally:
        """Tally the sums of a statistic, in this many cells. `merge` renumbers its cells."""
        if self.is_summed:
            return self.sample.tally_of(self.sums(name, calibrator), self._which, merge, cells)
        columns, codes = self._declared(name, calibrator)
        return self.row_sample.sum(columns, merge(codes) if merge else codes, cells)

    def weights_by_cell(self, name: str) -> tuple[Indices, Floats]:
        """Return the cells of some declared sums that hold rows, and their weights."""
        if self.is_summed:
            group = range(self.slice.code, self.slice.code + 1)
            _, codes, _, terms = self.sums(name, None).entries(group)
            weights: Floats | None = terms[0]
        else:
            codes, weights = self._declared(name, None)[1], self.rows.keys.weight
        cells, places = np.unique(codes, return_inverse=True)
        return cells, np.bincount(places, weights).astype(float)

    def _declared(self, name: str, calibrator: Calibrator | None) -> tuple[list[Any], Any]:
        """Take a statistic's columns and cells from the rows themselves."""
        keeps, keys, columns = self.plan.keeps, self.rows.keys, []
        for column in keeps.statistic(name).columns(self.plan):
            if column != "weight":
                columns.append(self.scored(calibrator or NONE).column(column))
            elif keys.weight is not None:
                columns.append(keys.weight)
        return columns, keeps.cells[name, calibrator and calibrator.scored_as].of(keys, columns)

    def worst_nll(self, calibrator: Calibrator) -> Any:
        if self.is_summed:
            return self.stored.worst_nll[calibrator.scored_as].values[self._which]
        return self.scored(calibrator).nll.max()


def _has_both_outcomes(means: Tally) -> Any:
    weight, _, outcome, correct = means.by_bucket[:4, ..., 0, :]
    return is_mixed(weight, outcome) & is_mixed(weight, correct)
