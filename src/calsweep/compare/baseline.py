"""The baseline's side of each comparison.

A unit has the same bootstrap weight wherever it occurs, so replicates that are computed apart, even
from different files, are already paired.
"""

from typing import NamedTuple

import numpy as np

from calsweep.compare import pairs
from calsweep.compare.find import partners_within
from calsweep.config.schema import Config
from calsweep.errors import InputError, counted
from calsweep.grouping.slices import Slice, SliceName, each_slice, joined
from calsweep.metrics.estimate import MetricValues
from calsweep.metrics.gauge import Gauge
from calsweep.monitor import Monitor
from calsweep.read.units import Units
from calsweep.results.schema import WHOLE
from calsweep.score import Calibrator, Rows

_KEPT_REPLICATES = 1 << 23


class Baseline:
    """Models that others are compared with. Their readings are kept, as far as there is room."""

    def __init__(self, gauge: Gauge, config: Config) -> None:
        self.gauge, self.rows = gauge, gauge.rows
        slices = each_slice(self.rows.keys, self.rows.models.size, config.slices)
        self.slices = {each.name: each for each in slices}
        self._room = _KEPT_REPLICATES // max(100, config.bootstrap.resamples)  # in figures
        self._kept: dict[tuple[SliceName, Calibrator], MetricValues] = {}

    def read(self, name: SliceName, calibrator: Calibrator) -> MetricValues:
        found = self._kept.get((name, calibrator)) or self.gauge.read(self.slices[name], calibrator)
        self.keep(name, calibrator, found)
        return found

    def keep(self, name: SliceName, calibrator: Calibrator, readings: MetricValues) -> None:
        if (name, calibrator) not in self._kept and len(readings) <= self._room:
            self._room -= len(readings)
            self._kept[name, calibrator] = readings


class Paired(NamedTuple):
    baseline: str
    rows: int
    ours: MetricValues
    theirs: MetricValues


class _Partner(NamedTuple):
    model: int
    name: str
    shared: Units | None


class Comparer:
    def __init__(
        self, gauge: Gauge, other: Baseline | None, config: Config, monitor: Monitor
    ) -> None:
        """Without `other`, the baseline is among the gauge's own models."""
        self._gauge, self._baseline = gauge, other or Baseline(gauge, config)
        self._monitor, self._unlike_slicings = monitor, set[str]()
        rows, theirs = gauge.rows, self._baseline.rows
        if other is None:
            partners = partners_within(
                rows.models, config.compare.baseline, config.data.by, rows.source
            )
        else:
            _check_alike(rows, theirs)
            numbers = {name: number for number, name in enumerate(theirs.models.names())}
            partners = [numbers.get(name) for name in rows.models.names()]

        self._own_baselines = set() if other else set(partners)
        self._partners: dict[int, _Partner] = {}
        by_id, names = bool(config.data.id), theirs.models.names()
        for whole in each_slice(rows.keys, rows.models.size, []):
            partner, whose = partners[whole.model], rows.models.describe(whole.model)
            if partner is None or (partner, WHOLE, WHOLE) not in self._baseline.slices:
                monitor.warn(f"The rows{whose} have no baseline to be compared with.")
            elif other or partner != whole.model:
                name = theirs.source if other else str(joined(names[partner]))
                sides = (rows, whole), (theirs, self._baseline.slices[partner, WHOLE, WHOLE])
                shared, uneven = pairs.pair_units(*sides, by_id, repr(name))
                self._partners[whole.model] = _Partner(partner, name, shared)
                if uneven:
                    monitor.warn(
                        f"In the comparison{whose} with {name}, the sides have other rows or "
                        f"weights in {counted(uneven, 'unit')}. That alone can make a difference."
                    )
                if shared is not None:
                    monitor.warn(
                        f"The comparison{whose} with {name} is on the "
                        f"{counted(len(shared), 'unit')} that both have."
                    )
        if (
            self._partners
            and not by_id
            and not (pairs.has_labels(rows) and pairs.has_labels(theirs))
        ):
            monitor.warn(
                "Rows are paired by position, with no labels to check that by. Set data.id."
            )

    def pair(self, each: Slice, calibrator: Calibrator, readings: MetricValues) -> Paired | None:
        """The readings of a slice and of the baseline's, on the units that the models share."""
        if each.model in self._own_baselines:
            self._baseline.keep(each.name, calibrator, readings)
        if (partner := self._partners.get(each.model)) is None:
            return None
        baseline, rows = self._baseline, self._gauge.rows
        theirs = baseline.slices.get((partner.model, each.by, each.value))
        if theirs is None or calibrator not in baseline.rows.calibrators_of(partner.model):
            return None
        own, other = rows.keys.unit[each.members], baseline.rows.keys.unit[theirs.members]
        if (each.rows is not None or partner.shared is not None) and not np.array_equal(own, other):
            shared = np.isin(own, other), np.isin(other, own)
            alone = np.concatenate([own[~shared[0]], other[~shared[1]]])
            if len(alone) if partner.shared is None else np.isin(alone, partner.shared).any():
                self._warn_of_unlike_slices(each.by)
            if not shared[0].any():
                return None
            each, theirs = each.part(shared[0]), theirs.part(shared[1])
        size = each.size(rows.keys)
        if not (each.is_partial or theirs.is_partial):
            return Paired(partner.name, size, readings, baseline.read(theirs.name, calibrator))
        sides = self._gauge.read(each, calibrator), baseline.gauge.read(theirs, calibrator)
        return Paired(partner.name, size, *sides)

    def _warn_of_unlike_slices(self, by: str) -> None:
        if by not in self._unlike_slicings:
            self._unlike_slicings.add(by)
            self._monitor.warn(
                f"Models put the same unit in different slices of {by}. Each slice is compared on "
                "the units that both put in it."
            )


def _check_alike(ours: Rows, theirs: Rows) -> None:
    """Logits and probabilities may be compared. Other kinds give the metrics other meanings."""
    kinds = [
        (r.layout.is_vector, r.layout.target, r.layout.role == "confidence") for r in (ours, theirs)
    ]
    if kinds[0] != kinds[1]:
        raise InputError(
            f"{ours.source}: its predictions ({ours.layout.kind}) and those of the baseline "
            f"{theirs.source} ({theirs.layout.kind}) are scored differently. Store them alike."
        )
