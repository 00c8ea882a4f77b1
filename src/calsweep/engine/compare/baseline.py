"""The baseline's side of each comparison.

A unit has the same bootstrap weight wherever it occurs, so replicates that are computed apart, even
from different files, are already paired.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Units
from calsweep.core.errors import InputError, counted, listing, suggestion
from calsweep.core.monitor import Monitor
from calsweep.data.keys.slices import Slice, SliceName, Slicing, joined
from calsweep.data.kinds import InputKind
from calsweep.engine.compare import pairs
from calsweep.engine.compare.find import partners_within
from calsweep.io.read.columns import text_of
from calsweep.io.read.names import spelling
from calsweep.stats.metrics.estimate import MetricValues
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import Sample
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator

# All the values of a slice, or those of one metric.
Values = Callable[[SliceView, Calibrator, str | None], MetricValues]

_KEPT_REPLICATES = 1 << 23


class Baseline:
    """Models that others are compared with. Their values are kept, as far as there is room."""

    def __init__(self, summary: SummaryView, values: Values) -> None:
        self.summary, self.compute = summary, values
        self.slices = {where.name: where for where in summary.slices()}
        self._room = _KEPT_REPLICATES // max(100, summary.plan.bootstrap.resamples)  # in figures
        self._kept: dict[tuple[SliceName, Calibrator], MetricValues] = {}

    def values(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        if part.has_other_rows:
            return self.compute(part, calibrator, None)
        name = part.slice.name
        values = self._kept.get((name, calibrator)) or self.compute(part, calibrator, None)
        self.keep(name, calibrator, values)
        return values

    def keep(self, name: SliceName, calibrator: Calibrator, values: MetricValues) -> None:
        if (name, calibrator) not in self._kept and len(values) <= self._room:
            self._room -= len(values)
            self._kept[name, calibrator] = values


class Comparison(NamedTuple):
    baseline: str
    sample: Sample  # of our rows that are compared
    ours: MetricValues
    theirs: MetricValues
    lacking: Callable[[str], pairs.Lacking]  # by metric


class _Partner(NamedTuple):
    model: int
    name: str
    shared: Units | None


class Comparer:
    """Pairs each model with its baseline: `other`, or else one of the summary's own models."""

    def __init__(
        self, summary: SummaryView, values: Values, other: Baseline | None, monitor: Monitor
    ) -> None:
        self._compute, self._monitor = values, monitor
        self._baseline = other or Baseline(summary, values)
        ours, theirs = summary.plan, self._baseline.summary.plan
        by_id, names = bool(ours.ids), theirs.models.names()
        if other is None:
            partners = partners_within(ours)
        else:
            _check_alike(ours.kind, theirs.kind)
            numbers = {name: number for number, name in enumerate(names)}
            partners = [numbers.get(name) for name in ours.models.names()]

        self.baseline_models = set() if other else set(partners)
        self._partners: dict[int, _Partner] = {}
        for whole in filter(summary.rows_in, ours.slicings[0].slices):
            partner, whose = partners[whole.model], ours.models.describe(whole.model)
            opposite = None if partner is None else self._baseline.slices.get(Slice(partner).name)
            if partner is None or not opposite:
                monitor.warn(f"The rows{whose} have no baseline to be compared with.")
            elif other or partner != whole.model:
                name = _name_of_other(ours, theirs) if other else str(joined(names[partner]))
                sides = summary.of(whole), self._baseline.summary.of(opposite)
                shared, uneven = pairs.pair_units(*sides, by_id, repr(name))
                self._partners[whole.model] = _Partner(partner, name, shared)
                has_blanks = any(len(side.blanks) for side in sides)
                if uneven and not has_blanks:
                    monitor.warn(
                        f"In the comparison{whose} with {name}, the sides have other rows or "
                        f"weights in {counted(uneven, 'unit')}. That alone can make a difference."
                    )
                if shared is not None and not has_blanks:
                    monitor.warn(
                        f"The comparison{whose} with {name} is on the "
                        f"{counted(len(shared), 'unit')} that both have."
                    )

    def pair(
        self, ours: SliceView, calibrator: Calibrator, values: MetricValues
    ) -> Comparison | None:
        """Give the values of a slice and of the baseline's, on the units that the models share."""
        where, baseline = ours.slice, self._baseline
        if where.model in self.baseline_models:
            baseline.keep(where.name, calibrator, values)
        if (sides := self._sides(ours, calibrator)) is None:
            return None
        whole = ours, baseline.summary.of(sides[1].slice, ours.bootstrap)
        by_fates = functools.cache(functools.partial(pairs.lacking, *whole))

        def lacking(metric: str) -> pairs.Lacking:
            return by_fates(baseline.summary.plan.traits_of(metric).counts)

        ours, theirs = sides
        values = self._compute(ours, calibrator, None) if ours.has_other_rows else values
        name = self._partners[where.model].name
        return Comparison(name, ours.sample, values, baseline.values(theirs, calibrator), lacking)

    def pair_again(
        self, ours: SliceView, calibrator: Calibrator, metric: str
    ) -> tuple[MetricValues, MetricValues]:
        """Compute one metric of a pair, under the bootstrap of `ours`."""
        sides = self._sides(ours, calibrator)
        assert sides
        theirs = self._baseline.compute(sides[1], calibrator, metric)
        return self._compute(sides[0], calibrator, metric), theirs

    def absent_slices(self, present: Iterable[Slice]) -> Iterator[Slice]:
        """Yield the slices that only a model's baseline has."""
        names, models = {where.name for where in present}, collections.defaultdict(list)
        for model, partner in self._partners.items():
            models[partner.model].append(model)
        for theirs in self._baseline.slices.values():
            for model in models[theirs.model]:
                where = Slice(model, theirs.by, theirs.value)
                if where.name not in names:
                    yield where

    def _sides(self, ours: SliceView, calibrator: Calibrator) -> tuple[SliceView, SliceView] | None:
        where, baseline = ours.slice, self._baseline
        if (partner := self._partners.get(where.model)) is None:
            return None
        opposite = baseline.slices.get((partner.model, where.by, where.value))
        if opposite is None or calibrator not in baseline.summary.calibrators_of(partner.model):
            return None
        theirs = baseline.summary.of(opposite, ours.bootstrap)
        here, there = ours.graded.keys.unit, theirs.graded.keys.unit
        has_blanks = len(ours.blanks) or len(theirs.blanks)
        is_alike = (where.is_whole and partner.shared is None) or np.array_equal(here, there)
        if is_alike and not has_blanks:
            return ours, theirs
        shared = np.isin(here, there), np.isin(there, here)
        alone = np.concatenate([here[~shared[0]], there[~shared[1]]])
        is_unlike = len(alone) if partner.shared is None else np.isin(alone, partner.shared).any()
        if is_unlike:
            self._monitor.warn(
                f"Models put the same unit in different slices of {where.by}. Each slice is "
                "compared on the units that both put in it."
            )
        sides = zip((ours, theirs), shared, strict=True)
        if not all(side.graded.is_scored[chosen].any() for side, chosen in sides):
            return None
        if not has_blanks:
            return ours.subset(shared[0]), theirs.subset(shared[1])
        our_attempts = np.append(here, ours.blanks.keys.unit)
        attempted = np.intersect1d(our_attempts, np.append(there, theirs.blanks.keys.unit))
        return ours.compared_on(shared[0], attempted), theirs.compared_on(shared[1], attempted)


def _name_of_other(ours: Plan, theirs: Plan) -> str:
    """Name a baseline by its source, or by its way if it has our own rows."""
    return (
        str(ours.compare.baseline) if ours.source.name == theirs.source.name else theirs.source.name
    )


def _check_alike(ours: InputKind, theirs: InputKind) -> None:
    """Refuse kinds that give the metrics other meanings. Logits and probabilities are alike."""
    if ours.levels and theirs.levels and ours.levels != theirs.levels:
        raise InputError(
            f"{ours.source_name}: its forecasts are judged at other levels than those of the "
            f"baseline {theirs.source_name}, which changes their scores. Give both the same."
        )
    if len({(kind.worst_brier, kind.target, kind.has_classes) for kind in (ours, theirs)}) > 1:
        raise InputError(
            f"{ours.source_name}: its predictions ({ours.name}) and those of the baseline "
            f"{theirs.source_name} ({theirs.name}) are scored differently. Store them alike."
        )


class References:
    """Pairs each slice with its reference. A unit in both has one bootstrap weight in both."""

    def __init__(self, summary: SummaryView, values: Values, monitor: Monitor) -> None:
        self._summary, self._kept = summary, Baseline(summary, values)
        self._partners: dict[Slice, list[Slice]] = {}
        for column, wanted in summary.plan.compare.reference.items():
            for slicing in (one for one in summary.plan.slicings if column in one.columns):
                if alone := self._pair(slicing, column, wanted):
                    monitor.warn(
                        f"Slices of {slicing.by} with no rows of {column}={wanted} to be compared "
                        f"with: {listing((where.value for where in alone), 5)}."
                    )

    def _pair(self, slicing: Slicing, column: str, given: object) -> list[Slice]:
        """Pair each slice with its reference. Returns those that have none."""
        place = list(slicing.columns).index(column)
        present = dict.fromkeys(name[place] for name in slicing.names)
        wanted = text_of(given)
        if (value := spelling(wanted, present)) is None:
            raise InputError(
                f"{self._summary.plan.source.name}: compare.reference has {wanted!r}, which is no "
                f"slice of {column!r}.{suggestion(wanted, filter(None, present))} The slices are "
                f"{listing(present)}."
            )
        filled = {
            (where.model, name): where
            for where, name in zip(slicing.slices, slicing.names, strict=True)
            if self._summary.rows_in(where)
        }
        alone = []
        for (model, name), where in filled.items():
            partner = filled.get((model, (*name[:place], value, *name[place + 1 :])))
            if partner is None:
                alone.append(where)
            elif partner != where:
                self._partners.setdefault(where, []).append(partner)
        return alone

    def of(self, ours: SliceView, calibrator: Calibrator) -> Iterator[tuple[Slice, MetricValues]]:
        for partner in self._partners.get(ours.slice, []):
            yield partner, self._kept.values(self._summary.of(partner), calibrator)
