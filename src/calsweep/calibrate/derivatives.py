"""Passes that sum the fit rows' NLL and its derivatives in β, by model and fold."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from calsweep.calibrate.fractional import mixed_derivatives
from calsweep.core.arrays import Floats, Mask, fetch, send, take
from calsweep.core.errors import InvalidRowError
from calsweep.core.fold import added
from calsweep.core.lazy import Tensor
from calsweep.data.batch import Batch
from calsweep.data.keys import Keys, Role
from calsweep.data.keys.census import Counts
from calsweep.data.keys.counts import Largest
from calsweep.data.passes import Passes
from calsweep.kernels.rows import ORDERS, Derivatives
from calsweep.kernels.tables import DerivativeTables, Faults
from calsweep.stats.pass_tables import PassTables, layout_of
from calsweep.stats.plan import Plan
from calsweep.stats.summary import FarLabels
from calsweep.stats.summary.sums import Sums

RowSlopes = tuple[Keys, Floats, Floats]


@dataclass
class DerivativeSums:
    """Sums over the valid rows whose label is not impossible. A group is a model's fold."""

    by_beta: dict[int, Sums] = field(default_factory=dict)  # see DerivativeTables.groups
    impossible: Counts | None = None  # [groups]
    far: FarLabels | None = None
    slopes: Sums | None = None  # by model and bucket, at the first β
    steepest: Largest | None = None  # [2, models]: minus the least slope, and the greatest
    rows: list[RowSlopes] = field(default_factory=list)  # for the exact bootstrap alone

    @functools.cached_property
    def totals(self) -> Floats:
        """All sums [groups, M, terms]. Nothing can be added once this has been asked for."""
        return np.stack([sums.totals() for sums in self.by_beta.values()], axis=1)

    @property
    def orders(self) -> Floats:
        """The NLL and its derivatives [groups, M, ORDERS]."""
        return self.totals[..., 1 : 1 + ORDERS]

    @property
    def weight(self) -> Floats:
        return self.totals[:, 0, 0]

    @property
    def squares(self) -> Floats:
        """The sums of the squared weights [groups]."""
        return self.totals[:, 0, -2]

    @property
    def used(self) -> Counts:
        return self.totals[:, 0, -1].astype(np.int64)


class Differentiator:
    """Sums the derivatives in one pass, at betas [models, M]."""

    def __init__(self, plan: Plan, passes: Passes, betas: Floats, has_interval: bool) -> None:
        assert plan.fitted
        self._plan, self._passes = plan, passes
        self._keeps_rows = has_interval and plan.bootstrap.is_exact
        self._betas = send(betas.repeat(plan.fold_count, axis=0), plan.device)
        layout = layout_of(plan, plan.fitted, plan.slicings[:1])
        self._layout = layout if has_interval else layout._replace(buckets=1)
        groups, count = self._betas.shape
        empty = functools.partial(DerivativeTables.empty, self._layout, groups=groups, betas=count)
        rows = int(passes.census.rows[plan.fit_role])
        self._summing = PassTables(plan.device, rows, empty)
        is_fused = passes.kind.is_fused and self._summing.is_beside_the_rows
        self._is_fused = is_fused and not (plan.is_fractional or self._keeps_rows)
        self._refuses = not plan.drops_invalid

    def over_all(self, task: str, again: bool | Role) -> DerivativeSums:
        """Sum over all fit rows. `again` is as for `Passes.fold`."""
        roles, rest = [self._plan.fit_role], self._rest
        total = self._passes.fold(roles, self._add, task, again=again, in_place=True, rest=rest)
        assert total
        return total

    def over_a_sample(self, rows: int) -> DerivativeSums | None:
        """Sum over about `rows` rows. Invalid ones are skipped, for a whole pass to name."""
        self._refuses = False
        return self._passes.fold_sample(self._plan.fit_role, rows, self._add, self._rest)

    def _add(self, batch: Batch) -> DerivativeSums | None:
        keys, betas, summing = batch.row_keys, self._betas, self._summing
        if self._is_fused:
            given = batch.predictions, keys, betas
            return self._read(summing.add(summing.kernels.sum_derivatives, batch.size, *given))
        derivatives = _differentiate(batch, betas)
        tables = summing.add(summing.kernels.add_derivatives, batch.size, derivatives, keys, betas)
        part = self._read(tables)
        if not self._keeps_rows:
            return part
        terms, used = (each.numpy() for each in fetch(derivatives)[:2])
        used = used if batch.chosen is None else used & batch.chosen
        rows = take((batch.keys, terms[0, 1], terms[0, 2]), used)
        return added(part, DerivativeSums(rows=[rows]))

    def _rest(self) -> DerivativeSums | None:
        return self._read(self._summing.rest())

    def _read(self, tables: DerivativeTables | None) -> DerivativeSums | None:
        if tables is None:
            return None
        faults, layout = Faults(*tables.faults.tolist()), self._layout
        if faults.invalid and self._refuses:
            raise InvalidRowError(faults.first_invalid)
        by_group = layout._replace(buckets=1)
        by_beta = (Sums.of(table, len(self._betas), by_group) for table in tables.groups.read())
        impossible, far = tables.impossible.numpy(), FarLabels.of(faults)
        slopes = Sums.of(tables.slopes.read()[0], layout.slices[0], layout)
        steepest = Largest(tables.steepest.numpy())
        return DerivativeSums(dict(enumerate(by_beta)), impossible, far, slopes, steepest)


def used_rows(plan: Plan, batch: Batch) -> Mask:
    """Mark the rows [n] that a fit learns from."""
    groups = plan.models.size * plan.fold_count
    return _differentiate(batch, batch.send(np.ones((groups, 1)))).used.cpu().numpy()


def _differentiate(batch: Batch, betas: Tensor) -> Derivatives:
    if batch.compact.observed is not None:
        return mixed_derivatives(batch, betas)
    return batch.kind.differentiate(batch.predictions, batch.row_keys, betas)
