"""The further sums of a job with the study `monitor`: the means and bins of each period."""

from __future__ import annotations

import functools

import numpy as np

from calsweep.calibrate.score import Scorer
from calsweep.core.arrays import Indices
from calsweep.core.errors import InvalidRowError
from calsweep.core.lazy import Tensor
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.keys.counts import Largest
from calsweep.engine.score_sums import empty_tables, sizes_of, terms_of
from calsweep.kernels.rows import RowKeys
from calsweep.kernels.tables import Faults, Layout, ScoreTables, Table
from calsweep.stats.metrics.means import Means
from calsweep.stats.pass_tables import PassTables, layout_of
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Sizes, SlicingSummary, Summary
from calsweep.stats.summary.sums import Entries, Sums


class PeriodSums:
    """Sums rows by period, slice, bin and bucket. Its methods are those of `ScoreSums`.

    A batch of a log spans few periods, so on the CPU its tables have only those.
    """

    def __init__(self, plan: Plan, scorer: Scorer) -> None:
        assert plan.periods
        self._plan, self._scorer, self._periods = plan, scorer, plan.periods
        # The whole models' sums follow from those of any other slicing.
        self._slicings = plan.slicings[1:] or plan.slicings
        self._rows = int(plan.evaluated.census.rows[[Role.EVALUATED, Role.SHOWN]].sum())
        self._of_all = self._tables(len(plan.periods))
        self.is_beside_the_rows = self._of_all.is_beside_the_rows

    def _tables(self, periods: int) -> PassTables[ScoreTables]:
        plan = self._plan
        sizes = plan.models.size, *(len(slicing) * periods for slicing in self._slicings)
        layout = layout_of(plan, plan.evaluated, [])
        layout = layout._replace(slices=sizes, buckets=self._periods.bootstrap.buckets)
        return PassTables(plan.device, self._rows, empty_tables(plan, self._scorer, layout))

    def of_predictions(self, batch: Batch) -> Summary | None:
        tables, keys, span = self._for(batch)
        given = batch.predictions, keys, self._scorer.betas
        return self._read(tables.add(tables.kernels.sum_scores, batch.size, *given), span)

    def of_scores(
        self, batch: Batch, stacked: Tensor, invalid: Tensor, chosen: Tensor | None
    ) -> Summary | None:
        tables, keys, span = self._for(batch)
        given = stacked, invalid, keys._replace(chosen=chosen)
        return self._read(tables.add(tables.kernels.add_scores, batch.size, *given), span)

    def rest(self) -> Summary | None:
        return self._read(self._of_all.rest(), range(len(self._periods)))

    def _for(self, batch: Batch) -> tuple[PassTables[ScoreTables], RowKeys, range]:
        """Give a batch's tables, its keys with their slices, and the periods that they span."""
        places = self._periods.places(batch.compact)
        tables, span = self._of_all, range(len(self._periods))
        if self._plan.device.type == "cpu":
            span = range(int(places.min()), int(places.max()) + 1)
            tables = self._tables(len(span))
        codes = np.stack([batch.compact.slice_codes(one.number) for one in self._slicings])
        codes = codes.astype(np.int32, copy=False)
        codes *= len(span)
        codes += places - span.start
        return tables, batch.row_keys._replace(slices=batch.send(codes)), span

    def _read(self, tables: ScoreTables | None, span: range) -> Summary | None:
        if tables is None:
            return None
        layout, faults = tables.layout, Faults(*tables.faults.tolist())
        if faults.invalid and not self._plan.drops_invalid:
            raise InvalidRowError(faults.first_invalid)
        means, bins, count = tables.means.read(), tables.bins.read(), len(layout.slices)
        worst = np.split(tables.worst_nll.numpy(), np.cumsum(layout.slices[:-1]), axis=1)
        of_means = terms_of(Means.columns(self._plan), layout)
        summary = Summary(dropped=faults.invalid)
        for at, slicing in enumerate(self._slicings, 1):
            size = len(slicing) * len(self._periods)
            codes = np.add.outer(np.arange(0, size, len(self._periods)), span).ravel()
            spread = functools.partial(_spread, codes, size)
            among_all = functools.partial(_among_all, codes, size, layout)
            own = sizes_of(means[at], bins[at], len(codes), layout)
            sizes = Sizes(spread(own.rows), spread(own.weight), spread(own.squares), None)
            part = SlicingSummary(sizes)
            for which, calibrator in enumerate(self._scorer.calibrators):
                if calibrator not in self._plan.scored_calibrators:
                    continue
                part.sums["means", calibrator] = among_all(means[which * count + at].of(of_means))
                part.sums["bins", calibrator] = among_all(bins[which * count + at])
                part.worst_nll[calibrator] = Largest(spread(worst[at][which], -np.inf))
            summary.slicings[slicing.number] = part
        return Summary(periods=summary)


def _spread(codes: Indices, size: int, values: np.ndarray, absent: float = 0) -> np.ndarray:
    every = np.full(size, absent, values.dtype)
    every[codes] = values
    return every


def _among_all(codes: Indices, size: int, layout: Layout, table: Table) -> Sums:
    """Take the sums of a table whose slice i is slice codes[i] of `size`."""
    if len(codes) == size:
        return Sums.of(table, size, layout)
    slots, terms = table
    if slots is None:
        slots = np.flatnonzero(terms[:, 0])
        terms = terms[slots]
    rest, bucket = np.divmod(slots, layout.buckets)
    cell, group = np.divmod(rest, len(codes))
    return Sums.of_entries(Entries(codes[group], cell, bucket, terms.T), size, layout.buckets)
