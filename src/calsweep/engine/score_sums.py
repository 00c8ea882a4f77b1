"""The tables of the scoring pass, and the summary that they give."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from calsweep.calibrate.score import Scorer
from calsweep.core import limits
from calsweep.core.arrays import Mask, send
from calsweep.core.errors import InvalidRowError
from calsweep.core.fold import added
from calsweep.core.lazy import Tensor, cpu, torch
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.keys.counts import Largest
from calsweep.io.read.source import pooled_bytes
from calsweep.kernels.rows import SCORES
from calsweep.kernels.tables import MEANS, ColumnTables, Faults, Layout, ScoreTables, Table
from calsweep.stats.pass_tables import PassTables, layout_of
from calsweep.stats.plan import Plan
from calsweep.stats.summary import ConfidentErrors, FarLabels, Sizes, SlicingSummary, Summary
from calsweep.stats.summary.rows import NONE, ScoredBatch, SumsKey
from calsweep.stats.summary.sums import Cells, Sums

_SQUARES = 3  # the place of w² among the terms of weighted bins


def empty_tables(plan: Plan, scorer: Scorer, layout: Layout) -> Callable[..., ScoreTables]:
    """Give the function that makes the score kernel's tables, as `PassTables` takes it."""
    declared = plan.keeps.cells if plan.periods or not plan.bootstrap.is_exact else {}
    bins = (declared.get(("bins", calibrator)) for calibrator in scorer.calibrators)
    cuts = [np.empty(0) if cells is None else np.asarray(cells.cuts) for cells in bins]
    most_nll = -math.log(plan.kind.data.clip) if plan.kind.data.clip else np.inf
    return functools.partial(ScoreTables.empty, layout, cuts=cuts, most_nll=most_nll)


class ScoreSums:
    """Sums evaluated rows by slice, bin and bucket. Each method gives a part of the summary, which
    is None for what stays on the card until `rest`."""

    def __init__(self, plan: Plan, scorer: Scorer, rows: int, errors: int = 0) -> None:
        """Prepare for this many rows, and keep each model's `errors` most confident errors."""
        self._plan, self._scorer = plan, scorer
        self._layout = layout_of(plan, plan.evaluated, plan.slicings)
        self._declared = {} if plan.bootstrap.is_exact else plan.keeps.cells
        empty = empty_tables(plan, scorer, self._layout)
        empty = functools.partial(
            empty, errors=errors, is_of_class_1=plan.kind.target == "positive"
        )
        self._scores = PassTables(plan.device, rows, empty)
        self._columns = {
            name: plan.keeps.statistic(name).columns(plan) for name, _ in self._declared
        }
        self._others = {
            key: _ColumnSums(plan, self._layout, key, self._columns[key[0]])
            for key, cells in self._declared.items()
            if key[0] != "bins" and not _is_among_means(cells, self._columns[key[0]])
        }

    @property
    def is_fused(self) -> bool:
        """Whether one kernel does it all, with no score of a single row in memory."""
        drops = self._plan.drops_invalid
        need_rows = any(drops or other.columns for other in self._others.values())
        return self._scorer.is_fused and self._scores.is_beside_the_rows and not need_rows

    def of_predictions(self, batch: Batch) -> Summary | None:
        given = batch.predictions, batch.sliced_keys, self._scorer.betas
        summary = self._read(self._scores.add(self._scores.kernels.sum_scores, batch.size, *given))
        for other in self._others.values():
            summary = added(summary, other.add(batch, None, batch.chosen, []))
        return summary

    def stacked(self, batch: Batch, scored: ScoredBatch) -> Tensor:
        """Lay out the scores as kernels take them: [calibrators, SCORES, n]."""
        every = [scored.scores[calibrator] for calibrator in self._scorer.calibrators]
        columns = [getattr(scores, name) for scores in every for name in SCORES]
        return _stacked(columns, batch).view(len(every), len(SCORES), -1)

    def of_scores(
        self, batch: Batch, scored: ScoredBatch, chosen: Mask | None, stacked: Tensor | None = None
    ) -> Summary | None:
        stacked = self.stacked(batch, scored) if stacked is None else stacked
        among = None if chosen is None or chosen.all() else chosen
        keys = batch.sliced_keys._replace(chosen=batch.send(among))
        given = stacked, scored.invalid, keys
        summary = self._read(self._scores.add(self._scores.kernels.add_scores, batch.size, *given))
        for (_, calibrator), other in self._others.items():
            columns = [scored.scores[calibrator or NONE].column(n) for n in other.columns]
            summary = added(summary, other.add(batch, scored.invalid, among, columns))
        return summary

    def rest(self) -> Summary | None:
        parts = (other.rest() for other in self._others.values())
        return functools.reduce(added, parts, self._read(self._scores.rest()))

    def _read(self, tables: ScoreTables | None) -> Summary | None:
        if tables is None:
            return None
        plan, layout, calibrators = self._plan, self._layout, self._scorer.calibrators
        faults = Faults(*tables.faults.tolist())
        if faults.invalid and not plan.drops_invalid:
            raise InvalidRowError(faults.first_invalid)
        errors = ConfidentErrors(tables.errors.numpy()) if tables.errors.numel() else None
        summary = Summary(dropped=faults.invalid, errors=errors)
        means, bins, count = tables.means.read(), tables.bins.read(), len(layout.slices)
        for number, slices in enumerate(layout.slices):
            sizes = sizes_of(means[number], bins[number], slices, layout)
            summary.slicings[number] = SlicingSummary(sizes)
        for name, calibrator in self._declared:
            if (name, calibrator) in self._others:
                continue
            assert calibrator
            first, terms = (
                calibrators.index(calibrator) * count,
                terms_of(self._columns[name], layout),
            )
            for number, slices in enumerate(layout.slices[plan.keeps.slicings_of(name)]):
                table = bins[first + number] if name == "bins" else means[first + number].of(terms)
                summary.slicings[number].sums[name, calibrator] = Sums.of(table, slices, layout)
        if "nll" in plan.metrics:
            summary.far = FarLabels.of(faults)
            summary.infinite_nll = dict(zip(calibrators, tables.infinite_nll.tolist(), strict=True))
            by_slicing = np.split(tables.worst_nll.numpy(), np.cumsum(layout.slices[:-1]), axis=1)
            for part, worst in zip(summary.slicings.values(), by_slicing, strict=True):
                part.worst_nll = dict(zip(calibrators, map(Largest, worst), strict=True))
        return summary


class _ColumnSums:
    """Declared sums that the score kernel does not make."""

    def __init__(self, plan: Plan, layout: Layout, key: SumsKey, columns: Sequence[str]) -> None:
        self.columns, self._key = columns, key
        cuts, self._codes, count = plan.keeps.cells[key]
        self._cuts = None if cuts is None else send(cuts, plan.device)
        self._layout = layout._replace(slices=layout.slices[plan.keeps.slicings_of(key[0])])
        cells = (count or limits.CLASSES) if self._codes else 1 if cuts is None else len(cuts) + 1
        empty = functools.partial(
            ColumnTables.empty, self._layout, cells=cells, columns=len(columns)
        )
        rows = int(plan.evaluated.census.rows[Role.EVALUATED])
        self._tables = PassTables(plan.device, rows, empty)

    def add(
        self, batch: Batch, invalid: Tensor | None, chosen: Mask | None, columns: Sequence[Tensor]
    ) -> Summary | None:
        keys = batch.sliced_keys if self._layout.slices[1:] else batch.row_keys
        keys = keys if chosen is batch.chosen else keys._replace(chosen=batch.send(chosen))
        cells = self._codes and batch.send(self._codes(batch.compact)).int()
        stacked = _stacked(columns, batch)
        if self._cuts is not None:
            cells = _cells_of(stacked[0], self._cuts)
        given = stacked, cells, invalid, keys
        return self._read(self._tables.add(self._tables.kernels.add_columns, batch.size, *given))

    def rest(self) -> Summary | None:
        return self._read(self._tables.rest())

    def _read(self, tables: ColumnTables | None) -> Summary | None:
        if tables is None:
            return None
        summary = Summary()
        for number, table in enumerate(tables.sums.read()):
            slices = self._layout.slices[number]
            sums = Sums.of(table, slices, self._layout)
            summary.slicings[number] = SlicingSummary(Sizes.empty(slices), {self._key: sums})
        return summary


def _cells_of(values: Tensor, cuts: Tensor) -> Tensor:
    if values.device.type == "cpu":  # several times as fast
        return torch.from_numpy(cpu.find_cells(values.numpy(), cuts.numpy())).int()
    return torch.bucketize(values, cuts, out_int32=True)


def _stacked(columns: Sequence[Tensor], batch: Batch) -> Tensor:
    """Stack the columns as float64, [columns, rows]."""
    shape, device = (len(columns), len(batch.compact)), batch.row_keys.labels.device
    if device.type == "cpu" and columns:
        stacked = pooled_bytes(8 * math.prod(shape)).view(torch.float64).view(shape)
    else:
        stacked = torch.empty(shape, dtype=torch.float64, device=device)
    for row, column in zip(stacked, columns, strict=True):
        row.copy_(column)
    return stacked


def _is_among_means(cells: Cells, columns: Sequence[str]) -> bool:
    return cells.cuts is None and not cells.codes and set(columns) <= set(MEANS)


def terms_of(columns: Sequence[str], layout: Layout) -> list[int]:
    """The places of declared sums among the kernel's means."""
    names = ["weight", *columns, *(["rows"] if layout.weights else [])]
    return [MEANS.index(name) for name in names]


def sizes_of(means: Table, bins: Table, slices: int, layout: Layout) -> Sizes:
    rows = means.totals(MEANS.index("rows"), slices, layout.buckets)
    if not layout.weights:
        return Sizes(rows.astype(np.int64), rows, rows.copy(), None)
    weight = bins.totals(0, slices, layout.buckets)
    squares = bins.totals(_SQUARES, slices, layout.buckets)
    return Sizes(rows.astype(np.int64), weight, squares, None)
